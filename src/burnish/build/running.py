"""Taking any kind of run through the loop: the checks of a resume, checkpoints, signals and restarts."""

import contextlib
import itertools
import logging
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from burnish.build.kinds import Job
from burnish.build.rehearsal import Rehearsal
from burnish.cluster.remote import Died, LearnerDied, Spawn
from burnish.config.base import RunConfig
from burnish.config.stored import python_objects, stored_layer, task_sources, to_toml
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.figures import TRAINED_ON
from burnish.core.plain import survives_json
from burnish.core.protocols import Credit, Learner, Source
from burnish.core.records import Metrics
from burnish.core.threads import Compute, Stop
from burnish.display.display import Display, shown
from burnish.loop.loop import fit
from burnish.loop.recorder import Recorder, Subject
from burnish.loop.saver import Saver
from burnish.loop.sinks import Sinks
from burnish.store import durable
from burnish.store.chain import check_base, mark_weights
from burnish.store.checkpoints import Checkpoints
from burnish.store.writer import RunWriter, check_unused

log = logging.getLogger("burnish")
Groups = TypeVar("Groups")
Samples = TypeVar("Samples")
AnyConfig = TypeVar("AnyConfig", bound=RunConfig)


@dataclass(frozen=True)
class Identity:
    """What must be the same when a run goes on."""

    tasks: Mapping[str, str] = field(default_factory=dict)  # a fingerprint for each setting that names some
    model: str = ""  # of the tokenizer, the template and the stop tokens
    base: str | None = None  # the model, if the checkpoints leave out some of its weights
    listed: Mapping[str, list[Any]] = field(default_factory=dict)  # the rows that exist only in the user's process
    trained_on: int = 0  # how many of the evaluation's tasks are also trained on
    left_out: Mapping[str, int] = field(default_factory=dict)  # rows, by cause


@dataclass(frozen=True)
class Parts(Generic[Groups, Samples]):
    config: RunConfig  # as it is to be stored, with all that was chosen
    source: Source[Groups]
    credit: Credit[Groups, Samples]
    learner: Learner[Samples]
    subject: Subject[Groups]
    frozen: Mapping[str, str] = field(default_factory=dict)  # a fingerprint of each model that is in no checkpoint


def run(
    config: RunConfig, identity: Identity, job: Job, assemble: Callable[[Compute, Stop, ExitStack], Parts[Any, Any]]
) -> None:
    """Start or go on with a run. `assemble` loads its parts, once the folder is locked. The stack ends them."""
    display, compute, stop = job.display, Compute(), Stop()
    if job.dry:
        with ExitStack() as stack:
            parts = assemble(compute, stop, stack)
            rehearsal = Rehearsal(parts.subject, config.steps, display, job.on_step)
            with stop.on_signals():
                return compute.run(
                    fit(parts.source, parts.credit, parts.learner, rehearsal, range(1), stop), stop.check
                )
    checkpoints = Checkpoints(job.folder.checkpoints)
    with RunWriter(job.folder) as writer, ExitStack() as stack:
        start = _begin(config, identity, writer, checkpoints)
        with _ending(writer, checkpoints, display):
            display.say(f"{f'Resuming from step {start} in' if start else 'Training in'} {shown(job.folder.path)}")
            parts = assemble(compute, stop, stack)
            _note_frozen_models(writer, parts.frozen)
            writer.write_config(text := to_toml(parts.config, job.folder))
            sinks = Sinks(config.sinks, job.folder.path, start, settings := tomllib.loads(text))
            saver = Saver(checkpoints, config.checkpoint, parts.learner, source=parts.source, credit=parts.credit)
            saver.restore(start)
            checkpoints.set_aside_after(start)
            writer.rewind(start)
            subject = _marking_trained_tasks(parts.subject, identity.trained_on, writer)
            record = Recorder(subject, writer, saver, display, job.on_step, compute, stop, sinks, settings)
            loop = fit(parts.source, parts.credit, parts.learner, record, range(start, config.steps), stop)
            with stop.on_signals():  # until here there was nothing to save, so a signal took effect at once
                try:
                    compute.run(loop, record.rescue)
                except Died:
                    stop.check()  # the signal may be what ended it, and must not lead to a restart
                    raise


def restarting(
    config: AnyConfig,
    restarts: int,
    machines: Callable[[AnyConfig], AbstractContextManager[tuple[AnyConfig, Spawn | None]]],
    train: Callable[[AnyConfig, Spawn | None], None],
) -> None:
    """A run whose learner dies begins again from its last checkpoint."""
    for restarted in itertools.count():
        try:
            with machines(config) as (chosen, spawn):
                return train(chosen, spawn)
        except LearnerDied as error:
            if restarted == restarts:
                raise
            log.warning("%s The run begins again from its last checkpoint.", error)
            kept = {name: getattr(chosen, name) for name in config.CHOSEN if "." not in name}
            config = config.model_copy(update=kept | {"resume": True})


def _begin(config: RunConfig, identity: Identity, writer: RunWriter, checkpoints: Checkpoints) -> int:
    """Check the folder now that it is locked, and make it a running run. Gives the step to go on from."""
    folder, start = writer.folder, 0
    if config.resume and folder.resumable:
        if changed := [name for name, was in folder.about()["fingerprints"].items() if was != identity.tasks[name]]:
            raise BurnishError(
                f"The {changed[0]} have changed since the run in {folder.path} began, so it cannot go on in their "
                "order. Put back the same tasks, or start a new run with another `out`."
            )
        if folder.about()["model"] != identity.model:
            raise BurnishError(
                f"The tokenizer, chat template or stop tokens of {getattr(config, 'model', 'the model')} have changed "
                f"since the run in {folder.path} began. Put back the same model, or start a new run with another `out`."
            )
        if identity.base is not None:
            check_base(folder, identity.base)
        start = checkpoints.newest_whole()
        if not start and folder.about().get("model_step"):
            raise BurnishError(
                f"The checkpoints of the run in {folder.path} were deleted, so it cannot go on. Restore them, "
                f"or start a new run with another `out` and model = {str(folder.model)!r}."
            )
        if config.steps < start:
            raise BurnishError(
                f"steps is {config.steps}, but the run has taken {start}. steps is the total, so raise it."
            )
    else:
        check_unused(folder)
    base = identity.base and mark_weights(identity.base)
    about = {"fingerprints": dict(identity.tasks), "tasks_format": config.tasks_format, "left_out": identity.left_out}
    writer.begin(to_toml(config, folder), model=identity.model, base=base, **about)
    for name, source in task_sources(config).items():
        tasks, copy = identity.listed.get(name), folder.tasks_file(name)
        if tasks and survives_json(tasks):
            durable.replace_file(copy, durable.json_lines(tasks))
        elif source != str(copy):  # an altered or outdated copy is worse than none
            copy.unlink(missing_ok=True)
    return start


def _marking_trained_tasks(subject: Subject[Groups], count: int, writer: RunWriter) -> Subject[Groups]:
    """Have every evaluation say how many of its tasks are trained on, if any are. Those of a resumed run say so too."""
    if not count or (evaluate := subject.evaluate) is None:
        return subject
    writer.add_to_evaluations({TRAINED_ON: count})

    async def marked() -> tuple[Metrics, Groups]:
        scores, groups = await evaluate()
        return scores | {TRAINED_ON: count}, groups

    return replace(subject, evaluate=marked)


def _note_frozen_models(writer: RunWriter, now: Mapping[str, str]) -> None:
    """They are in no checkpoint, so a resume can only say that they differ."""
    for role, was in writer.folder.about().get("frozen", {}).items():
        if now.get(role, was) != was:
            log.warning("The weights of the %s have changed since this run began.", role)
    writer.note(frozen=now)


@contextlib.contextmanager
def _ending(writer: RunWriter, checkpoints: Checkpoints, display: Display) -> Iterator[None]:
    """Note a run's early end, and say how to go on."""
    try:
        yield
    except BaseException as error:
        if not writer.running:  # a signal came too late to stop it
            raise
        asked = isinstance(error, KeyboardInterrupt | SystemExit)
        with contextlib.suppress(BurnishError):  # the disk may be full; a run with no writer reads as interrupted
            writer.note(status="interrupted" if asked else "failed")
            if (step := max(checkpoints.steps(), default=0)) or asked:
                display.saved(step, writer.folder.path, bool(python_objects(validate(stored_layer(writer.folder)))))
        raise
