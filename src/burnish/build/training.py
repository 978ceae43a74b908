"""Wiring a training run."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from burnish.build.actor import Actor, Site, load_actor, open_model
from burnish.build.clustering import CHOSEN, has_ranks, machines, portable
from burnish.build.engines import check_engines
from burnish.build.hardware import check_memory
from burnish.build.inputs import Inputs, build_source
from burnish.build.learning import build_learner, build_ranks, load_companions, open_companions
from burnish.build.sampling import write_model
from burnish.cluster.remote import Died, LearnerDied
from burnish.cluster.settings import ClusterSettings
from burnish.config.schema import Config
from burnish.config.stored import python_objects, stored_layer, task_sources, to_toml
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.plain import survives_json
from burnish.core.protocols import Learner, Role
from burnish.core.records import Group, Metrics
from burnish.core.threads import Compute, Stop
from burnish.credit.rewards import RewardCredit
from burnish.data.tasks import fingerprint
from burnish.display.display import Display, shown
from burnish.kernels.meters import Trace, measuring
from burnish.loop.loop import fit
from burnish.loop.recorder import Recorder, Subject
from burnish.loop.saver import Saver
from burnish.loop.watch import Watch
from burnish.models.files import ModelFiles
from burnish.rollout.source import RolloutSource
from burnish.rollout.summary import summarise_step
from burnish.samplers.pool import Checked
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
    """A run whose learner dies begins again from its last checkpoint."""
    files, codec = open_model(config, inputs)
    companions = open_companions(config, files)
    check = partial(check_memory, files=files, companions=companions)
    for restarts in itertools.count():
        try:
            with ExitStack() as stack:
                chosen, spawn = stack.enter_context(machines(config, display, check, training=True))
                writer = stack.enter_context(RunWriter(folder))
                site = Site(files, codec, Compute(), display, stack, spawn, folder.handover)
                return _train(chosen, config.cluster, inputs, companions, site, writer, on_step)
        except LearnerDied as error:
            if restarts == config.cluster.restarts:
                raise
            log.warning("%s The run begins again from its last checkpoint.", error)
            kept = {name: getattr(chosen, name) for name in CHOSEN}
            config = config.model_copy(update=kept | {"resume": True})


def _train(
    config: Config,
    asked: ClusterSettings,
    inputs: Inputs,
    companions: Mapping[Role, ModelFiles],
    site: Site,
    writer: RunWriter,
    on_step: Callable[[Metrics], Any] | None,
) -> None:
    """The layout is stored as it was `asked` for, since what follows from it differs on other machines."""
    folder, display, compute, stop = writer.folder, site.display, site.compute, Stop()
    checkpoints = Checkpoints(folder.checkpoints)
    start = _begin(config.model_copy(update={"cluster": asked}), inputs, site.files, writer, checkpoints)
    with _ending(writer, checkpoints, display):
        display.say(f"{f'Resuming from step {start} in' if start else 'Training in'} {shown(folder.path)}")
        actor = load_actor(config, inputs, site, learns_here=not has_ranks(config))
        config, learner, frozen = _load_learner(actor, companions, site, stop)
        _note_frozen_models(writer, frozen)
        writer.write_config(to_toml(config.model_copy(update={"cluster": asked}), folder))
        sampler = Checked(actor.sampler, partial(check_engines, config, site.files, actor.sampler, learner.score))
        source = build_source(config, inputs, actor.players, sampler)
        credit = RewardCredit(config.advantage, config.loss)
        saver = Saver(checkpoints, config.checkpoint, learner, source=source, credit=credit)
        saver.restore(start)
        checkpoints.set_aside_after(start)
        writer.rewind(start)
        record = Recorder(_subject(actor, site.files, source, learner), writer, saver, display, on_step, compute, stop)
        with stop.on_signals():  # until here there was nothing to save, so a signal took effect at once
            try:
                compute.run(fit(source, credit, learner, record, range(start, config.steps), stop), record.rescue)
            except Died:
                stop.check()  # the signal may be what ended it, and must not lead to a restart
                raise


def _load_learner(
    actor: Actor, companions: Mapping[Role, ModelFiles], site: Site, stop: Stop
) -> tuple[Config, Learner[Any], Mapping[Any, str]]:
    """With the config that has its budget, and the fingerprints of the frozen models."""
    if site.spawn is not None and has_ranks(actor.config):
        chosen, ranks, frozen = build_ranks(portable(actor.config), site.spawn, site.compute, stop)
        return actor.config.model_copy(update={"learner": chosen.learner}), ranks, frozen
    models = load_companions(actor, companions)
    config, learner = build_learner(actor.config, models, site.compute, stop)
    return config, learner, {role: model.fingerprint() for role, model in models.frozen.items()}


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


def _subject(actor: Actor, files: ModelFiles, source: RolloutSource, learner: Learner[Any]) -> Subject[list[Group]]:
    config, policy = actor.config, None if has_ranks(actor.config) else actor.policy

    def summarise(groups: list[Group], version: int) -> Metrics:
        return summarise_step(groups, version) | ({"in_flight": source.in_flight} if config.rollout.max_lag else {})

    return Subject(
        summarise=summarise,
        encode=encode_groups,
        example=lambda groups: groups[0].episodes[0].reply,
        save_model=partial(files.save, policy.network)
        if policy
        else lambda to: write_model(files, learner.weights(), to),
        evaluate=actor.evaluation,
        evaluate_every=config.eval.every,
        watch=Watch(config.steps, MOST_DRIFT[config.precision] if config.sampler.fp8 == "off" else math.inf),
        measure=partial(measuring, policy.device if policy else torch.device("cpu")),
        trace=Trace() if config.profile else None,
    )
