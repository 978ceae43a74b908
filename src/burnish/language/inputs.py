"""Loading the user's tasks and functions. They are checked before torch is imported, so a mistake shows at once."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from burnish.core.errors import BadTask, BurnishError
from burnish.core.protocols import Sampler
from burnish.core.records import ReadPrompt, ReadTask, Task
from burnish.core.references import BuiltIn, bind, check_signature, is_built_in, resolve
from burnish.data import format1, held_out
from burnish.data.columns import Shaper
from burnish.data.examples import ExampleShaper, reply_fields
from burnish.data.names import DOMAINS, column
from burnish.data.sources import EVALUATION, TRAINING, placed_rows, rows_from_function
from burnish.data.tasks import BadRows, Order, Tasks
from burnish.language.config import LanguageConfig
from burnish.language.functions import Scoring, build_scoring, env_specs_of, prepare
from burnish.rollout.episode import BatchCheck, EnvSpec
from burnish.rollout.runner import Runner
from burnish.rollout.settings import DomainSettings
from burnish.rollout.source import Curriculum, RolloutSource


@dataclass(frozen=True)
class Inputs:
    """Inputs holds the tasks of a run, and how they are scored. Each set of tasks belongs to one domain."""

    scoring: dict[str, Scoring]  # by domain; a run with none has one, called ""
    train: list[Tasks]
    held_out: list[Tasks]
    listed: dict[str, list[Any]]  # by setting, the rows that exist only in the user's process
    curriculum: Callable[..., Any] | None = None
    left_out: Counter[str] = field(default_factory=Counter)  # rows that cannot be used, by cause
    ahead: int = 0  # how many more tasks a resumed run's earlier steps took than its rollout.groups would have

    @property
    def env_specs(self) -> dict[str, EnvSpec]:
        return env_specs_of(self.scoring)

    @cached_property
    def check_batch(self) -> BatchCheck:
        return BatchCheck({domain: env_spec.weights for domain, env_spec in self.env_specs.items()})


def load_inputs(config: LanguageConfig, training: bool, sees: Callable[[], bool] = lambda: True) -> Inputs:
    """Read the tasks, and load the functions. `sees` is asked whether the model takes images, if a row has any."""
    inputs = read_inputs(config, training, sees)
    if training:
        check_own_functions(config)
    curriculum = bind("curriculum", config.curriculum, "progress, count") if training and config.curriculum else None
    prepare(inputs.scoring)
    return replace(inputs, curriculum=curriculum)


def read_inputs(config: LanguageConfig, training: bool, sees: Callable[[], bool]) -> Inputs:
    """Read the tasks and split them, but start nothing that a reward or a tool needs."""
    domains = config.whole_domains()
    scoring = {name: build_scoring(name, domain) for name, domain in domains.items()}
    reader = _Reader(config, domains, scoring, sees)
    train: list[Tasks] = []
    evaluated: list[Tasks] = []
    for name, domain in domains.items():
        own = reader.read(name, evaluation=True)
        holds_out = own is None and config.eval.hold_out is not None
        rest = reader.read(name, evaluation=False) if training or holds_out or not config.evaluates else None
        if rest is not None and holds_out:
            rest, own = held_out.hold_out(rest, config.eval.hold_out or 0, config.tasks_format)
        if to_evaluate := own if training or config.evaluates else rest:
            evaluated.append(to_evaluate)
        if rest is not None and training and domain.share:
            train.append(rest)
    train = held_out.keep_apart(train, evaluated, config.tasks_format)
    return Inputs(scoring, train, evaluated, reader.listed, left_out=reader.left_out)


def read_given(config: LanguageConfig, scoring: dict[str, Scoring], setting: str, sees: Callable[[], bool]) -> Inputs:
    """Read all of `config.tasks` to train on, for one call of a Trainer. Errors call those tasks `setting`."""
    reader = _Reader(config, config.whole_domains(), scoring, sees)
    source, tags = rows_from_function(setting, config.tasks), _domain_tags(config)
    sets = [reader.read_source(name, setting, source, tags, evaluation=False, may_be_empty=True) for name in scoring]
    return Inputs(scoring, [tasks for tasks in sets if tasks], [], {}, left_out=reader.left_out)


def count_steps(config: LanguageConfig, inputs: Inputs) -> int:
    """Return the number of steps in a run, which may have been given in epochs."""
    if config.epochs is None:
        return config.steps
    return math.ceil(round((config.epochs * sum(map(len, inputs.train)) - inputs.ahead) / config.rollout.groups, 9))


def build_order(config: LanguageConfig, inputs: Inputs) -> Order:
    return Order(inputs.train, config.seed, {name: domain.share for name, domain in config.domains.items()})


def build_source(config: LanguageConfig, inputs: Inputs, runner: Runner, sampler: Sampler) -> RolloutSource:
    curriculum = Curriculum(build_order(config, inputs), config.seed, inputs.curriculum)
    return RolloutSource(runner, sampler, inputs.check_batch, curriculum, config.rollout, config.seed, config.steps)


def check_own_functions(config: LanguageConfig) -> None:
    """Refuse a user's objective or advantage estimator that cannot be called as it will be."""
    if config.loss.custom:
        check_signature("loss.objective", resolve("loss.objective", config.loss.objective), "tokens", config.loss.args)
    if config.advantage.custom:
        function = resolve("advantage.estimator", config.advantage.estimator)
        check_signature("advantage.estimator", function, "rewards", config.advantage.args, optional="episodes")


class _Reader:
    """A _Reader reads the sets of tasks of one run, and numbers the tasks on through them."""

    def __init__(
        self,
        config: LanguageConfig,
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
        """Read a domain's own tasks, or else its part of the run's. Return None if it has none and needs none."""
        domain, field = self._domains[name], "eval_tasks" if evaluation else "tasks"
        setting, source, tags = f"domains.{name}.{field}", getattr(domain, field), {}
        if source is None:
            setting, source = ("eval.tasks", self._config.eval.tasks) if evaluation else ("tasks", self._config.tasks)
            tags = _domain_tags(self._config)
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
        return self.read_source(name, setting, source, tags, evaluation, may_be_empty=evaluation or not domain.share)

    def read_source(
        self, name: str, setting: str, source: Any, tags: Mapping[str, str], evaluation: bool, may_be_empty: bool
    ) -> Tasks | None:
        """Read one source for a domain. With `tags`, the domain gets only the rows that have one of its own."""
        domain = self._domains[name]
        where = source if isinstance(source, str) else setting
        if isinstance(source, tuple):
            where = ", ".join(source)
        shaper, tasks_format = self._shaper(name), self._config.tasks_format
        wanted = shaper.wanted | {*(DOMAINS if tags else ())}
        rows = placed_rows(source, setting, EVALUATION if evaluation else TRAINING, wanted, tasks_format)
        shape = _of_domain(shaper, name, tags, domain.data.columns.get("domain")) if tags else shaper
        if isinstance(source, list):
            shape = partial(_unless_read, shape, self._config.traits.rows, name if tags else None)
        bad, first_id = BadRows(where, domain.data.skip_bad_rows), self._next_id[evaluation]
        in_memory, identify = isinstance(source, list), self._identify(name)
        tasks = Tasks(rows, shape, bad, in_memory=in_memory, identify=identify, first_id=first_id, domain=name)
        tasks = _checked(tasks, self._scoring[name].built_in, bad, tasks_format)
        bad.settle(usable=len(tasks))
        self.left_out += bad.causes
        self._next_id[evaluation] = tasks.next_id
        if len(tasks) or (tags and may_be_empty):
            return tasks if len(tasks) else None
        if tags:
            raise BurnishError(f"No row of {where} belongs to the domain {name}. Set its tags, or its own tasks.")
        raise BurnishError(f'{where} is empty. Give it at least one task, such as {{"prompt": "..."}}.')

    def _shaper(self, name: str) -> Any:
        config, domain, asks_prompt = self._config, self._domains[name], self._scoring[name].asks_prompt
        if config.supervised:
            if config.tasks_format == 1 and config.traits.rows != "labelled":
                return format1.ExampleShaper(domain.data, config.traits.rows == "pair", self._sees)
            return ExampleShaper(domain.data, config.traits.rows, self._sees, margins=config.traits.classifier)
        if config.tasks_format == 1:
            return format1.Shaper(domain.data, asks_prompt, self._sees)
        return Shaper(domain.data, asks_prompt, self._sees, has_tools=bool(self._scoring[name].env_spec.tools))

    def _identify(self, name: str) -> Callable[[Task], list[Hashable]]:
        """Return the function whose keys tell whether two of a domain's tasks show the model the same thing."""
        if self._config.supervised:
            return partial(held_out.shown_by_example, reply=reply_fields(self._config.traits.rows)[0])
        if self._scoring[name].asks_prompt:
            return held_out.shown_by_prompt
        env = repr(self._domains[name].env)  # Equal rows are other tasks in another environment.
        return lambda task: [(env, held_out.whole_row(task))]

    def _source(self, setting: str, source: Any) -> Any:
        if setting not in self._made:
            made = self._made[setting] = rows_from_function(setting, source)
            if isinstance(made, list) and not isinstance(source, str):
                self.listed[setting] = made
        return self._made[setting]


def _checked(tasks: Tasks, built_in: Sequence[BuiltIn], bad: BadRows, tasks_format: int) -> Tasks:
    """Have the built-in parts survey the tasks, and return those that they can do something with."""
    notes: dict[str, Any] = {}
    if tasks_format == 1:  # An older run's rows were checked by the rules of their day.
        built_in = ()
    for each in built_in:
        notes |= each.survey(task for _, task, _ in tasks.all_read())
    tasks.finish = partial(_finished, notes, tasks_format)
    checks = [each.check for each in built_in if type(each).check is not BuiltIn.check]
    if not checks:
        return tasks
    refused: list[int] = []
    for number, (id_, task, place) in enumerate(tasks.all_read()):
        try:
            for check in checks:
                check(task)
        except BadTask as error:
            bad.add(place, error, usable=number - len(refused))
            refused.append(id_)
    return tasks.without(refused)


def _finished(notes: Mapping[str, Any], tasks_format: int, task: Task) -> Task:
    task = format1.as_prompted(task) if tasks_format == 1 else task
    if notes and isinstance(task, ReadTask) and task.origin is None:  # A task that was read before keeps its notes.
        task.notes = notes
    return task


def _domain_tags(config: LanguageConfig) -> dict[str, str]:
    """Return the domain of each tag."""
    return {tag: name for name, domain in config.domains.items() for tag in domain.tags or (name,)}


def _unless_read(
    shape: Callable[[Any, str], Task | None], reading: str, domain: str | None, row: Any, place: str
) -> Any:
    """Shape a row, unless a Trainer has done so before. Shaping it again would apply data.template twice."""
    read = row
    if not isinstance(row, ReadTask) and isinstance(row, Mapping) and isinstance(row.get("prompt"), ReadPrompt):
        read = copy.copy(row["prompt"].emptied)
        read.update(row)
    if not isinstance(read, ReadTask) or read.origin is None or read.origin.reading != reading:
        return shape(row, place)
    return read if domain in (None, read.origin.domain) else None


def _of_domain(
    shaper: Callable[[Any, str], Task], name: str, tags: Mapping[str, str], tag_column: str | None
) -> Callable[[Any, str], Task | None]:
    """Return a shaper that takes only the rows whose tag belongs to the domain `name`."""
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
