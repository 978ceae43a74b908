"""This module takes any kind of run through the loop, with the checks of a resume, checkpoints and signals."""

import contextlib
import logging
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from burnish.config.base import RunConfig
from burnish.config.private_text import private_texts
from burnish.config.stored import python_objects, stored_layer, task_sources, to_toml
from burnish.config.validate import AnyConfig, validate
from burnish.core.errors import BurnishError, Died, LearnerDied
from burnish.core.plain import lookup, survives_json
from burnish.core.records import Metrics
from burnish.loop.changes import changes, dropped, require_effect
from burnish.loop.disk import CheckingRoom
from burnish.loop.job import Job
from burnish.loop.loop import fit
from burnish.loop.recorder import DryRunRecorder, Groups, Parts, Recorder, RunHooks, Saver
from burnish.loop.resume import Identity, code_digests, require_same, require_same_frozen
from burnish.report.display import Display, shown
from burnish.report.findings import TRAINED_ON
from burnish.report.trackers import Sinks
from burnish.store import durable
from burnish.store.checkpoints import Checkpoints
from burnish.store.folder import RunFolder, describe_change, fingerprint_weights
from burnish.store.writer import RunWriter, check_unused

log = logging.getLogger("burnish")


@dataclass
class _Attempt:
    """An _Attempt is one start or resume of a run."""

    start: int = 0  # the step that it goes on from
    found: Mapping[str, Any] = field(default_factory=dict)  # the run.json of a run that goes on
    changes: list[dict[str, Any]] = field(default_factory=list)
    dropped: list[dict[str, Any]] = field(default_factory=list)
    under_way: bool = False  # whether it has begun to change the logs and the checkpoints
    copies: dict[Path, str] = field(default_factory=dict)  # what the copies of tasks that it replaced had held


def run(config: RunConfig, identity: Identity, job: Job, assemble: Callable[[ExitStack], Parts[Any, Any]]) -> None:
    """Start or resume a run, and take it through `fit`.

    `assemble` loads the parts, and is called once the run folder is locked. Closing its stack ends what it started.
    """
    display = job.display
    if job.dry:
        with ExitStack() as stack:
            parts = assemble(stack)
            recorder, stop = DryRunRecorder(parts, config.steps, job), parts.stop
            with stop.on_signals():
                loop = fit(parts.source, parts.credit, parts.learner, recorder, range(1), stop)
                return parts.compute.run(loop, stop.check)
    with RunWriter(job.folder, private_texts(config)) as writer, ExitStack() as stack:
        checkpoints = Checkpoints(lambda: writer.folder.checkpoints)  # The writer follows a renamed folder.
        asks_no_more = config.resume and job.folder.resumable and config.steps == job.folder.finished_step()
        if asks_no_more and any(step > config.steps and not checkpoints.damage(step) for step in checkpoints.steps()):
            return display.say(
                f"The run in {shown(job.folder.path)} is finished at step {config.steps}. An extension that failed "
                "saved later steps: raise steps to go on from them, or first delete their checkpoints to drop them."
            )
        attempt = _begin(config, identity, writer, checkpoints)
        with _ending(type(config), attempt, writer, checkpoints, display):
            start = attempt.start
            display.say(f"{f'Resuming from step {start} in' if start else 'Training in'} {shown(job.folder.path)}")
            parts = assemble(stack)
            compute, stop = parts.compute, parts.stop
            require_same_frozen(identity, parts.frozen, job.folder)
            writer.note(frozen=parts.frozen, context_length=parts.context_length)
            for change in attempt.changes:
                if change["step"] > start:
                    display.say(describe_change(change))
            credit = CheckingRoom(parts.credit, parts.disk_need(start), job.folder, may_stop=job.on_step is not None)
            writer.write_config(text := to_toml(parts.config, job.folder))
            sinks = Sinks(config.sinks, job.folder.path, start, settings := tomllib.loads(text))
            saver = Saver(checkpoints, parts, writer.folder)
            saver.restore(start)
            attempt.under_way = True
            checkpoints.set_aside_after(start)
            writer.rewind(start)
            hooks = _marking_trained_tasks(parts.hooks, identity.trained_on, writer)
            record = Recorder(replace(parts, hooks=hooks), writer, saver, job, sinks, settings)
            loop = fit(parts.source, credit, parts.learner, record, range(start, config.steps), stop)
            with stop.on_signals():  # until here there was nothing to save, so a signal took effect at once
                try:
                    compute.run(loop, record.rescue)
                except Died:
                    stop.check()  # the signal may be what ended it, and must not lead to a restart
                    raise
    for change in attempt.changes:  # They bear on the summary's scores.
        display.say(describe_change(change))


def restarted(config: AnyConfig, error: LearnerDied, restarts_left: int) -> AnyConfig:
    """Return the config with which a run whose learner died goes on from its last checkpoint, if it may."""
    if not restarts_left:
        raise error
    log.warning("%s The run begins again from its last checkpoint.", error)
    return config.model_copy(update={"resume": True})


def tasks_ahead(config: RunConfig, groups: int, folder: RunFolder) -> int:
    """Return how many more tasks a resumed run's steps so far took than they would have with `groups` in each."""
    if not (config.resume and folder.resumable):
        return 0
    history = [change for change in folder.about().get("changes", ()) if change["setting"] == "rollout.groups"]
    last = history[-1]["now"] if history else lookup(stored_layer(folder), "rollout.groups")
    if not history and last == groups:  # Then no checkpoint need be verified.
        return 0
    start = Checkpoints(folder.checkpoints).newest_whole()
    return (last - groups) * start + sum((each["was"] - each["now"]) * min(each["step"] - 1, start) for each in history)


def _begin(config: RunConfig, identity: Identity, writer: RunWriter, checkpoints: Checkpoints) -> _Attempt:
    """Check the folder now that it is locked, and make it a running run."""
    folder, attempt, code = writer.folder, _Attempt(), code_digests(config)
    if config.resume and folder.resumable:
        before = validate(type(config), stored_layer(folder))
        require_same(identity, config, before, folder)
        start = checkpoints.newest_whole()
        if not start and folder.about().get("model_step"):
            result = folder.adapter if folder.unmerged else folder.model
            raise BurnishError(
                f"The checkpoints of the run in {folder.path} were deleted, so it cannot go on. Restore them, "
                f"or start a new run with another `out` and model = {str(result)!r}."
            )
        if config.steps < start:
            raise BurnishError(f"steps is {config.steps}, but the run has taken {start}. steps is the total: raise it.")
        found = folder.about()
        attempt = _Attempt(start, found, changes(found, before, config, code, identity.tasks, start))
        attempt.dropped = dropped(found, before, config, start)
        require_effect(attempt.changes, before, config, start, folder)
    else:
        check_unused(folder)
    # A KL penalty may be turned on later, and its reference must then be the model that the run began with.
    first = {name: mark for name, mark in attempt.found.get("models", {}).items() if name == "model"}
    base = identity.base and fingerprint_weights(identity.base)
    writer.begin(
        to_toml(config, folder),
        model=identity.model,
        base=base,
        fingerprints=dict(identity.tasks),
        tasks_format=config.tasks_format,
        left_out=identity.left_out,
        usable=identity.usable,
        length=identity.epochs and {"epochs": identity.epochs, "steps": config.steps},
        models=identity.stored_models() | first,
        commits=config.commits,
        began=config.began and str(config.began),
        code=code,
        changes=attempt.changes,
        dropped=attempt.dropped,
        undone=[],
    )
    evaluates_others = attempt.found and attempt.found["fingerprints"] != identity.tasks
    for name, source in task_sources(config).items():
        tasks, copy = identity.listed.get(name), folder.tasks_file(name)
        if outdated := evaluates_others and tasks and copy.is_file():
            attempt.copies[copy] = copy.read_text(encoding="utf-8")
        if tasks and survives_json(tasks):
            durable.replace_file(copy, durable.json_lines(tasks))
        elif source != str(copy) and (outdated or not attempt.found):  # an altered or old copy is worse than none
            copy.unlink(missing_ok=True)
    writer.forget("awaits")  # A new branch has now stored its own settings.
    return attempt


def _marking_trained_tasks(hooks: RunHooks[Groups], count: int, writer: RunWriter) -> RunHooks[Groups]:
    """Have every evaluation say how many of its tasks are trained on, if any are. Those of a resumed run say so too."""
    if not count or (evaluate := hooks.evaluate) is None:
        return hooks
    writer.add_to_evaluations({TRAINED_ON: count})

    async def marked() -> tuple[Metrics, Groups]:
        scores, groups = await evaluate()
        return scores | {TRAINED_ON: count}, groups

    return replace(hooks, evaluate=marked)


@contextlib.contextmanager
def _ending(
    kind: type[RunConfig], attempt: _Attempt, writer: RunWriter, checkpoints: Checkpoints, display: Display
) -> Iterator[None]:
    """Record an early end of the run in its folder, and tell the user how to go on."""
    try:
        yield
    except BaseException as error:
        if not writer.running:  # a signal came too late to stop it
            raise
        asked = isinstance(error, KeyboardInterrupt | SystemExit)
        with contextlib.suppress(BurnishError):  # the disk may be full; a run with no writer reads as interrupted
            step = max(checkpoints.steps(), default=0)
            if asked or not _put_back(attempt, writer, step, display):
                if asked:
                    writer.note(status="interrupted")
                else:
                    writer.fail(error)
                if step or asked:
                    by_script = bool(python_objects(validate(kind, stored_layer(writer.folder))))
                    display.saved(step, writer.folder.path, by_script)
        raise


def _put_back(attempt: _Attempt, writer: RunWriter, saved: int, display: Display) -> bool:
    """Give a run that had ended its status and its settings again after a failure. Return whether it had ended.

    Any other run has its settings again if they could not even be loaded. `saved` is the newest checkpoint's step.
    """
    status, model_step = attempt.found.get("status"), attempt.found.get("model_step")
    ended = status in ("finished", "stopped") and model_step == writer.folder.about().get("model_step")
    if attempt.found and (not attempt.under_way or (ended and saved == attempt.start)):
        if attempt.under_way:
            writer.rewind(attempt.start)
        writer.put_back()
        _put_back_copies(attempt)
        if ended:
            display.say(f"The run in {shown(writer.folder.path)} is {status}, as it was.")
        return ended or "awaits" in attempt.found  # A branch that could not start has nothing to go on with.
    if not (ended and status == "finished"):
        return False
    writer.rewind(saved)
    # The settings that this attempt changed are put back, so the next attempt changes them again.
    writer.note(undone=[change["setting"] for change in attempt.changes if change["step"] > attempt.start])
    writer.put_back(keep_notes=True)
    _put_back_copies(attempt)
    display.say(
        f"The run in {shown(writer.folder.path)} is finished at step {model_step}, as it was. The extension is saved "
        f"at step {saved}, and goes on from there when you extend the run again."
    )
    return True


def _put_back_copies(attempt: _Attempt) -> None:
    for path, text in attempt.copies.items():
        durable.replace_file(path, text)
