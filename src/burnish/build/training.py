"""Wiring a training run."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from burnish.build.actor import Actor, acting, open_model
from burnish.build.hardware import check_memory, choose_hardware, using_hardware
from burnish.build.inputs import Inputs, build_source
from burnish.build.learning import build_learner, load_companions, open_companions
from burnish.config.schema import Config
from burnish.config.stored import python_objects, stored_layer, task_sources, to_toml
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.plain import survives_json
from burnish.core.records import Group, Metrics
from burnish.core.threads import Compute, Stop
from burnish.credit.rewards import RewardCredit
from burnish.data.tasks import fingerprint
from burnish.display.display import Display, shown
from burnish.kernels.meters import Trace, measuring
from burnish.learner.passes import Models
from burnish.loop.loop import fit
from burnish.loop.recorder import Recorder, Subject
from burnish.loop.saver import Saver
from burnish.loop.watch import Watch
from burnish.models.files import ModelFiles
from burnish.rollout.summary import summarise_step
from burnish.store import durable
from burnish.store.checkpoints import Checkpoints
from burnish.store.episodes import encode_groups
from burnish.store.folder import RunFolder
from burnish.store.writer import RunWriter, check_unused

log = logging.getLogger("burnish")
MOST_DRIFT = {"fp32": 1e-3, "bf16": 0.05}


def run_training(
    config: Config, inputs: Inputs, folder: RunFolder, display: Display, on_step: Callable[[Metrics], Any] | None
) -> None:
    files, codec = open_model(config, inputs)
    companions = open_companions(config, files)
    config = choose_hardware(config, display)
    check_memory(config, files, companions)
    compute, stop, checkpoints = Compute(), Stop(), Checkpoints(folder.checkpoints)
    with RunWriter(folder) as writer, using_hardware(config):
        start = _begin(config, inputs, files, writer, checkpoints)
        with _ending(writer, checkpoints, display), contextlib.ExitStack() as stack:
            display.say(f"{f'Resuming from step {start} in' if start else 'Training in'} {shown(folder.path)}")
            actor = stack.enter_context(acting(config, inputs, files, codec, compute, display))
            models = load_companions(actor, companions)
            _note_frozen_models(writer, models)
            config, learner = build_learner(actor.config, models, compute, stop)
            writer.write_config(to_toml(config, folder))
            source = build_source(config, inputs, actor.player, actor.sampler)
            credit = RewardCredit(config.advantage, config.loss)
            saver = Saver(checkpoints, config.checkpoint, learner, source=source, credit=credit)
            saver.restore(start)
            checkpoints.set_aside_after(start)
            writer.rewind(start)
            record = Recorder(_subject(actor, files), writer, saver, display, on_step, compute, stop)
            with stop.on_signals():  # until here there was nothing to save, so a signal took effect at once
                compute.run(fit(source, credit, learner, record, range(start, config.steps), stop), record.rescue)


def _begin(config: Config, inputs: Inputs, files: ModelFiles, writer: RunWriter, checkpoints: Checkpoints) -> int:
    """Check the folder now that it is locked, and make it a running run. Gives the step to go on from."""
    folder, start = writer.folder, 0
    fingerprints = {"tasks": fingerprint(inputs.train), "eval.tasks": fingerprint(inputs.held_out)}
    if config.resume and folder.resumable:
        if changed := [name for name, was in folder.about()["fingerprints"].items() if was != fingerprints[name]]:
            raise BurnishError(
                f"The {changed[0]} have changed since the run in {folder.path} began, so it cannot go on in their "
                "order. Put back the same tasks, or start a new run with another `out`."
            )
        if folder.about()["model"] != files.fingerprint():
            raise BurnishError(
                f"The tokenizer, chat template or stop tokens of {config.model} have changed since the run in "
                f"{folder.path} began. Put back the same model, or start a new run with another `out`."
            )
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
    writer.begin(to_toml(config, folder), fingerprints=fingerprints, model=files.fingerprint())
    for name, source in task_sources(config).items():
        tasks, copy = inputs.listed.get(name), folder.tasks_file(name)
        if tasks and survives_json(tasks):
            durable.replace_file(copy, durable.json_lines(tasks))
        elif source != str(copy):  # an altered or outdated copy is worse than none
            copy.unlink(missing_ok=True)
    return start


def _note_frozen_models(writer: RunWriter, models: Models) -> None:
    """They are in no checkpoint, so a resume can only say that they differ."""
    now = {role: model.fingerprint() for role, model in models.frozen.items()}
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


def _subject(actor: Actor, files: ModelFiles) -> Subject[list[Group]]:
    return Subject(
        summarise=summarise_step,
        encode=encode_groups,
        example=lambda groups: groups[0].episodes[0].reply,
        save_model=partial(files.save, actor.policy.network),
        evaluate=actor.evaluation,
        evaluate_every=actor.config.eval.every,
        watch=Watch(actor.config.steps, MOST_DRIFT[actor.config.precision]),
        measure=partial(measuring, actor.policy.device),
        trace=Trace() if actor.config.profile else None,
    )
