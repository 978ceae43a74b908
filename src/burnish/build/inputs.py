"""The user's tasks and functions, loaded and checked before the policy is."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from burnish.build.functions import Scoring, bind, build_scoring, check_signature
from burnish.config.schema import Config
from burnish.core.errors import BadTask, BurnishError
from burnish.core.protocols import Sampler
from burnish.core.records import ReadTask, Task
from burnish.core.references import BuiltIn, is_built_in, resolve
from burnish.data import format1, held_out
from burnish.data.bad_rows import BadRows
from burnish.data.columns import Shaper
from burnish.data.examples import ExampleShaper
from burnish.data.names import DOMAINS, column
from burnish.data.sources import EVALUATION, TRAINING, called, placed_rows
from burnish.data.tasks import Order, Tasks
from burnish.rollout.episode import BatchCheck, EnvSpec
from burnish.rollout.runner import Runner
from burnish.rollout.settings import DomainSettings
from burnish.rollout.source import Curriculum, RolloutSource


@dataclass(frozen=True)
class Inputs:
    scoring: dict[str, Scoring]  # by domain; a run with none has one, called ""
    train: list[Tasks]
    held_out: list[Tasks]
    listed: dict[str, list[Any]]  # by setting, the rows that exist only in the user's process
    curriculum: Callable[..., Any] | None = None
    left_out: Counter[str] = field(default_factory=Counter)  # rows that cannot be used, by cause

    @property
    def env_spec(self) -> dict[str, EnvSpec]:
        return {domain: scoring.env_spec for domain, scoring in self.scoring.items()}

    @cached_property
    def check_batch(self) -> BatchCheck:
        return BatchCheck({domain: env_spec.weights for domain, env_spec in self.env_spec.items()})


def load_inputs(config: Config, training: bool, sees: Callable[[], bool] = lambda: True) -> Inputs:
    """`sees` is asked whether the model does, if a row has images."""
    inputs = read_inputs(config, training, sees)
    if training:
        _check_own_parts(config)
    curriculum = bind("curriculum", config.curriculum, "progress, count") if training and config.curriculum else None
    for built_in in (built_in for each in inputs.scoring.values() for built_in in each.built_in):
        built_in.prepare()
    return replace(inputs, curriculum=curriculum)


def read_inputs(config: Config, training: bool, sees: Callable[[], bool]) -> Inputs:
    """Read the tasks and split them, but start nothing that a reward or a tool needs."""
    domains = config.whole_domains()
    scoring = {name: build_scoring(name, domain) for name, domain in domains.items()}
    if config.supervised:  # whose rows are tried on the model as whole conversations
        scoring = {name: replace(each, asks_prompt=False) for name, each in scoring.items()}
    reader = _Reader(config, domains, scoring, sees)
    train: list[Tasks] = []
    evaluated: list[Tasks] = []
    for name, domain in domains.items():
        own = reader.read(name, evaluation=True)
        holds_out = own is None and config.eval.hold_out is not None
        rest = reader.read(name, evaluation=False) if training or holds_out or not config.evaluates else None
        if rest is not None and holds_out:
            rest, own = held_out.hold_out(rest, config.eval.hold_out or 0, config.tasks_format)
        evaluated += filter(None, [own if training or config.evaluates else rest])
        train += [rest] if rest is not None and training and domain.share else []
    train = held_out.keep_apart(train, evaluated, config.tasks_format)
    return Inputs(scoring, train, evaluated, reader.listed, left_out=reader.left_out)


def build_order(config: Config, inputs: Inputs) -> Order:
    return Order(inputs.train, config.seed, {name: domain.share for name, domain in config.domains.items()})


def build_source(config: Config, inputs: Inputs, runner: Runner, sampler: Sampler) -> RolloutSource:
    curriculum = Curriculum(build_order(config, inputs), config.seed, inputs.curriculum)
    return RolloutSource(runner, sampler, inputs.check_batch, curriculum, config.rollout, config.seed, config.steps)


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
        self.left_out: Counter[str] = Counter()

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
        where = ", ".join(source) if isinstance(source, tuple) else source if isinstance(source, str) else setting
        shaper, tasks_format = self._shaper(name), self._config.tasks_format
        wanted = shaper.wanted | {*(DOMAINS if tags else ())}
        rows = placed_rows(source, setting, EVALUATION if evaluation else TRAINING, wanted, tasks_format)
        shape = _of_domain(shaper, name, tags, domain.data.columns.get("domain")) if tags else shaper
        bad, first_id = BadRows(where, domain.data.skip_bad_rows), self._next_id[evaluation]
        in_memory, identify = isinstance(source, list), self._identify(name)
        tasks = Tasks(rows, shape, bad, in_memory=in_memory, identify=identify, first_id=first_id, domain=name)
        tasks = _checked(tasks, self._scoring[name].built_in, bad, tasks_format)
        bad.settle(usable=len(tasks))
        self.left_out += bad.causes
        self._next_id[evaluation] = tasks.next_id
        if len(tasks) or (tags and (evaluation or not domain.share)):
            return tasks if len(tasks) else None
        if tags:
            raise BurnishError(f"No row of {where} belongs to the domain {name}. Set its tags, or its own tasks.")
        raise BurnishError(f'{where} is empty. Give it at least one task, such as {{"prompt": "..."}}.')

    def _shaper(self, name: str) -> Any:
        config, domain, asks_prompt = self._config, self._domains[name], self._scoring[name].asks_prompt
        if config.supervised:
            kind = format1.ExampleShaper if config.tasks_format == 1 else ExampleShaper
            return kind(domain.data, config.method == "dpo", self._sees)
        if config.tasks_format == 1:
            return format1.Shaper(domain.data, asks_prompt, self._sees)
        return Shaper(domain.data, asks_prompt, self._sees, has_tools=bool(self._scoring[name].env_spec.tools))

    def _identify(self, name: str) -> Callable[[Task], list[Hashable]]:
        if self._config.supervised:
            return partial(held_out.shown_by_example, reply="chosen" if self._config.method == "dpo" else "completion")
        if self._scoring[name].asks_prompt:
            return held_out.shown_by_prompt
        env = repr(self._domains[name].env)  # Equal rows are other tasks in another environment.
        return lambda task: [(env, held_out.whole_row(task))]

    def _source(self, setting: str, source: Any) -> Any:
        if setting not in self._made:
            made = self._made[setting] = called(setting, source)
            if isinstance(made, list) and not isinstance(source, str):
                self.listed[setting] = made
        return self._made[setting]


def _checked(tasks: Tasks, built_in: Sequence[BuiltIn], bad: BadRows, tasks_format: int) -> Tasks:
    """Have the built-in parts survey the tasks, and return those that they can do something with."""
    notes: dict[str, Any] = {}
    for each in built_in if tasks_format > 1 else ():  # An older run's rows were checked by the rules of their day.
        notes |= each.survey(task for _, task, _ in tasks.all_read())
    tasks.finish = partial(_finished, notes, tasks_format)
    checks = [each.check for each in built_in if type(each).check is not BuiltIn.check and tasks_format > 1]
    refused: list[int] = []
    for number, (id_, task, place) in enumerate(tasks.all_read() if checks else ()):
        try:
            for check in checks:
                check(task)
        except BadTask as error:
            bad.add(place, error, usable=number - len(refused))
            refused.append(id_)
    return tasks.without(refused)


def _finished(notes: Mapping[str, Any], tasks_format: int, task: Task) -> Task:
    task = format1.as_played(task) if tasks_format == 1 else task
    if notes and isinstance(task, ReadTask):
        task.notes = notes
    return task


def _of_domain(
    shaper: Callable[[Any, str], Task], name: str, tags: Mapping[str, str], tag_column: str | None
) -> Callable[[Any, str], Task | None]:
    names: Sequence[str] = [tag_column] if tag_column else DOMAINS

    def shape(row: Any, place: str) -> Task | None:
        cells = row if isinstance(row, Mapping) else {}
        own = (str(column(cells, each)).strip() for each in names)
        if (tag := next((tag for tag in own if tag in tags), None)) is None:
            found = column(cells, *names)
            cause = "missing" if found is None else f"{str(found)!r:.60}, and no domain has that tag"
            fix = "Give it one" if found is None else "Add it to one's tags"
            raise BadTask(f"its {' or '.join(names)} is {cause}. {fix}, or name another column in data.columns.domain.")
        return shaper(row, place) if tags[tag] == name else None

    return shape
