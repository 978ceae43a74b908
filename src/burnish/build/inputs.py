"""The user's tasks and functions, loaded and checked before the policy is."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from burnish.build.functions import Scoring, bind, build_scoring, check_signature
from burnish.config.schema import Config
from burnish.core.built_in import is_built_in
from burnish.core.errors import BadTask, BurnishError
from burnish.core.protocols import Sampler
from burnish.core.records import Task
from burnish.core.references import resolve
from burnish.data.columns import Shaper
from burnish.data.examples import ExampleShaper
from burnish.data.names import DOMAINS, column
from burnish.data.order import Order
from burnish.data.sources import EVALUATION, TRAINING, called, read_rows
from burnish.data.tasks import Tasks, count_shared
from burnish.rollout.curriculum import Curriculum
from burnish.rollout.episode import Rules
from burnish.rollout.faults import BatchCheck
from burnish.rollout.players import Players
from burnish.rollout.settings import DomainSettings
from burnish.rollout.source import RolloutSource

log = logging.getLogger("burnish")


@dataclass(frozen=True)
class Inputs:
    scoring: dict[str, Scoring]  # by domain; a run with none has one, called ""
    train: list[Tasks]
    held_out: list[Tasks]
    listed: dict[str, list[Any]]  # by setting, the rows that exist only in the user's process
    curriculum: Callable[..., Any] | None = None

    @property
    def rules(self) -> dict[str, Rules]:
        return {domain: scoring.rules for domain, scoring in self.scoring.items()}

    @cached_property
    def check_batch(self) -> BatchCheck:
        return BatchCheck({domain: rules.weights for domain, rules in self.rules.items()})


def load_inputs(config: Config, training: bool, sees: Callable[[], bool] = lambda: True) -> Inputs:
    domains = config.whole_domains()
    scoring = {name: build_scoring(name, domain) for name, domain in domains.items()}
    if config.supervised:  # whose rows are tried on the model as whole conversations
        scoring = {name: replace(each, asks_prompt=False) for name, each in scoring.items()}
    if training:
        _check_own_parts(config)
    curriculum = bind("curriculum", config.curriculum, "progress, count") if training and config.curriculum else None
    reader = _Reader(config, domains, scoring, sees)
    train: list[Tasks] = []
    held_out: list[Tasks] = []
    for name, domain in domains.items():
        own = reader.read(name, evaluation=True)
        holds_out = own is None and config.eval.hold_out is not None
        rest = reader.read(name, evaluation=False) if training or holds_out or not config.evaluates else None
        if rest is not None and holds_out:
            rest, own = rest.hold_out(config.eval.hold_out or 0)
        held_out += filter(None, [own if training or config.evaluates else rest])
        train += [rest] if rest is not None and training and domain.share else []
    if shared := count_shared(train, held_out):
        total = sum(map(len, held_out))
        log.warning("%d of the %d evaluation tasks are also trained on, which flatters the score.", shared, total)
    for built_in in (built_in for each in scoring.values() for built_in in each.built_in):
        built_in.prepare()
    return Inputs(scoring, train, held_out, reader.listed, curriculum)


def build_order(config: Config, inputs: Inputs) -> Order:
    return Order(inputs.train, config.seed, {name: domain.share for name, domain in config.domains.items()})


def build_source(config: Config, inputs: Inputs, players: Players, sampler: Sampler) -> RolloutSource:
    curriculum = Curriculum(build_order(config, inputs), config.seed, inputs.curriculum)
    return RolloutSource(players, sampler, inputs.check_batch, curriculum, config.rollout, config.seed, config.steps)


def _check_own_parts(config: Config) -> None:
    if config.loss.custom:
        check_signature("loss.objective", resolve("loss.objective", config.loss.objective), "tokens", config.loss.args)
    if config.advantage.custom:
        function = resolve("advantage.estimator", config.advantage.estimator)
        check_signature("advantage.estimator", function, "rewards", config.advantage.args, optional="episodes")


class _Reader:
    def __init__(
        self,
        config: Config,
        domains: Mapping[str, DomainSettings],
        scoring: Mapping[str, Scoring],
        sees: Callable[[], bool],
    ) -> None:
        self._config, self._domains, self._scoring, self._sees = config, domains, scoring, sees
        self._next_id = {False: 0, True: 0}
        self._made: dict[str, Any] = {}  # a function that gives tasks is called once
        self.listed: dict[str, list[Any]] = {}

    def read(self, name: str, evaluation: bool) -> Tasks | None:
        """A domain's own tasks, or its part of the run's."""
        domain, field = self._domains[name], "eval_tasks" if evaluation else "tasks"
        setting, source, tags = f"domains.{name}.{field}", getattr(domain, field), {}
        if source is None:
            setting, source = ("eval.tasks", self._config.eval.tasks) if evaluation else ("tasks", self._config.tasks)
            tags = {tag: other for other, each in self._config.domains.items() for tag in each.tags or (other,)}
        if source is None and (evaluation or not is_built_in(domain.env)):
            return None
        if source is None:
            setting, tags = f"domains.{name}.tasks" if name else "tasks", {}
            if (source := self._scoring[name].own_tasks()) is None:
                raise BurnishError(
                    f"{setting} is not set, and this env makes none. Name a file with a task in each row."
                )
        else:
            source = self._source(setting, source)
        shaper: Shaper | ExampleShaper = Shaper(domain.data, self._scoring[name].asks_prompt, self._sees)
        if self._config.supervised:
            shaper = ExampleShaper(domain.data, pairs=self._config.method == "dpo")
        wanted = shaper.wanted | {*(DOMAINS if tags else ())}
        rows = read_rows(source, setting, EVALUATION if evaluation else TRAINING, wanted)
        shape = _checked(shaper, self._scoring[name], name, tags, domain.data.columns.get("domain"))
        tasks = Tasks(rows, shape, in_memory=isinstance(source, list), first_id=self._next_id[evaluation], domain=name)
        self._next_id[evaluation] = tasks.next_id
        if len(tasks) or (tags and (evaluation or not domain.share)):
            return tasks if len(tasks) else None
        where = ", ".join(source) if isinstance(source, tuple) else source if isinstance(source, str) else setting
        if tags:
            raise BurnishError(f"No row of {where} belongs to the domain {name}. Set its tags, or its own tasks.")
        raise BurnishError(f'{where} is empty. Give it at least one task, such as {{"prompt": "..."}}.')

    def _source(self, setting: str, source: Any) -> Any:
        if setting not in self._made:
            made = self._made[setting] = called(setting, source)
            if isinstance(made, list) and not isinstance(source, str):
                self.listed[setting] = made
        return self._made[setting]


def _checked(
    shaper: Callable[[Any, str], Task],
    scoring: Scoring,
    name: str,
    tags: Mapping[str, str] | None,
    tag_column: str | None,
) -> Callable[[Any, str], Task | None]:
    names: Sequence[str] = [tag_column] if tag_column else DOMAINS

    def shape(row: Any, place: str) -> Task | None:
        if tags:
            cells = row if isinstance(row, Mapping) else {}
            own = (str(column(cells, each)).strip() for each in names)
            if (tag := next((tag for tag in own if tag in tags), None)) is None:
                found = column(cells, *names)
                cause = "missing" if found is None else f"{str(found)!r:.60}, and no domain has that tag"
                fix = "Give it one" if found is None else "Add it to one's tags"
                raise BadTask(
                    f"its {' or '.join(names)} is {cause}. {fix}, or name another column in data.columns.domain."
                )
            if tags[tag] != name:
                return None
        task = shaper(row, place)
        for built_in in scoring.built_in:
            built_in.check(task)
        return task

    return shape
