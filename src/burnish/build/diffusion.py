"""The wiring of a diffusion run."""

import math
import re
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.build.kinds import Job
from burnish.build.resuming import Identity, ModelMark
from burnish.build.running import Parts, restarting, run
from burnish.build.video_learner import find_reward, load_learner, machines
from burnish.cluster.remote import Spawn
from burnish.config.diffusion import DiffusionConfig
from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.records import Metrics
from burnish.core.references import is_reference
from burnish.data.held_out import count_trained_on, hold_out, keep_apart
from burnish.data.sources import EVALUATION, TRAINING, called, placed_rows
from burnish.data.tasks import Tasks, fingerprint
from burnish.diffusion import source
from burnish.diffusion.files import PipelineFiles
from burnish.diffusion.model import adapt
from burnish.diffusion.tasks import make_tasks, wanted
from burnish.kernels.device import Trace, measuring
from burnish.loop.recorder import RunHooks
from burnish.report.display import Display, describe_scores, shown
from burnish.report.findings import Watch
from burnish.runtime.threads import Compute, Stop
from burnish.store import durable
from burnish.store.checkpoints import Checkpoints
from burnish.store.folder import RunFolder, check_base, mark_weights

CLIPS = "clips"
TINY_MODEL = "burnish.diffusion.tiny:model"  # the one function that an export calls for a model, since it is our own
_CLIP = re.compile(r"step-(\d{6,})/task-\d+\.mp4")


def train(config: DiffusionConfig, job: Job) -> None:
    files, listed = PipelineFiles.open(config.model, config.video, config.commits), dict[str, list[Any]]()
    _check_grad_steps(config, files)
    tasks, held_out = _split(config, files, listed)
    assert tasks is not None
    marks = {"tasks": fingerprint([tasks]), "eval.tasks": fingerprint([held_out] if held_out else [])}
    trained_on = count_trained_on([tasks], [held_out] if held_out else [])
    config = config.model_copy(update={"commits": {files.name: files.commit} if files.commit else {}})

    def train_on(chosen: DiffusionConfig, spawn: Spawn | None) -> None:
        def assemble(compute: Compute, stop: Stop, stack: ExitStack) -> Parts[source.Videos, Any]:
            learner = load_learner(chosen, True, spawn, job.folder.path, compute, stop, stack)
            drawn = source.VideoSource(tasks, chosen.batch, chosen.seed)
            return Parts(chosen, drawn, source.NoCredit(), learner, _hooks(chosen, files, learner, held_out, job))

        base = str(files.folder())
        models = {"model": ModelMark(files.configs, mark_weights(base), in_use=True)}
        run(chosen, Identity(marks, base=base, listed=listed, trained_on=trained_on, models=models), job, assemble)

    restarting(config, config.cluster.restarts, partial(machines, training=True), train_on)
    if held_out and config.eval.clips and not job.dry:
        job.display.say(f"\nEach evaluation's clips, from the same noise, are in {shown(job.folder.path / CLIPS)}.")


def evaluate(config: DiffusionConfig, display: Display) -> Metrics:
    """Clips are written only where `out` names a folder for them, as it does for a run."""
    files, compute, stop = PipelineFiles.open(config.model, config.video, config.commits), Compute(), Stop()
    rest, held_out = _split(config, files, {}, training=False)
    tasks, clips = held_out or rest, config.eval.clips if config.out else 0
    assert tasks is not None
    folder = Path(config.out or ".", CLIPS, "eval")
    with machines(config, training=False) as (config, spawn), ExitStack() as stack:
        # Other machines are likelier to see this folder than the system's own temporary one.
        meeting = tempfile.TemporaryDirectory(prefix=".ranks", dir="." if config.cluster.address else None)
        learner = load_learner(config, False, spawn, Path(stack.enter_context(meeting)), compute, stop, stack)
        with stop.on_signals():
            work = stop.race(source.evaluate(learner, tasks, config.seed, clips, folder))
            scores, _ = compute.run(work, when_stalled=stop.check)
    display.say(f"reward {describe_scores(scores)}")
    display.say(f"The clips are in {shown(folder)}." if clips else "To see the clips, set out and eval.clips.")
    return scores


def write_checkpoint(folder: RunFolder, step: int, destination: Path, adapter: bool = False) -> None:
    config = validate(stored_layer(folder))
    if is_reference(config.model) and config.model != TINY_MODEL:
        raise BurnishError(
            f"This export needs the starting model, which the run gets from the function {config.model}, and an export "
            f"runs no code that a run names. In {folder.config_file}, set model to what that function returns."
        )
    files = PipelineFiles.open(config.model, config.video, config.commits)
    check_base(folder, str(files.folder()))
    network = files.skeletons()[files.trained]
    if config.lora.rank:
        adapt(network.requires_grad_(False), config.lora)
    shapes = {name: weight.shape for name, weight in network.named_parameters() if weight.requires_grad}
    weights = Checkpoints(folder.checkpoints).weights(step, shapes, shapes)
    (files.write_adapter if adapter else files.write)(weights, config.lora, destination)


def _check_grad_steps(config: DiffusionConfig, files: PipelineFiles) -> None:
    sigmas = config.video.sigmas[: config.loss.stop_after or config.video.steps]
    if (own := sum(files.family.transformer_at(sigma) == files.trained for sigma in sigmas)) < config.loss.grad_steps:
        raise BurnishError(
            f"loss.grad_steps is {config.loss.grad_steps}, but {files.trained}, which is the one that trains, takes "
            f"only {own} of the {len(sigmas)} sampler steps. Lower it, or raise "
            f"{'loss.stop_after' if config.loss.stop_after else 'video.steps'}."
        )


def _split(
    config: DiffusionConfig, files: PipelineFiles, listed: dict[str, list[Any]], training: bool = True
) -> tuple[Tasks | None, Tasks | None]:
    """The tasks to train on, and those held out. Rows that exist only in this process are put in `listed`."""
    built_in, _ = find_reward(config)
    needy = "an image-to-video model" if files.family.needs_image else built_in and f"the reward {built_in}"

    def read(setting: str, named: Any, splits: tuple[str, ...]) -> Tasks:
        rows = called(setting, named)
        listed.update({setting: rows} if isinstance(rows, list) and not isinstance(named, str) else {})
        placed = placed_rows(rows, setting, splits, wanted(config.data), config.tasks_format)
        if not (tasks := make_tasks(placed, config.data, needy, isinstance(rows, list))):
            raise BurnishError(f"{named if isinstance(named, str) else setting} is empty. Give it at least one prompt.")
        return tasks

    own = None if config.eval.tasks is None else read("eval.tasks", config.eval.tasks, EVALUATION)
    tasks = read("tasks", config.tasks, TRAINING) if training or own is None else None
    if tasks and config.eval.hold_out:
        return hold_out(tasks, config.eval.hold_out, config.tasks_format)
    return keep_apart([tasks], [own], config.tasks_format)[0] if tasks and own else tasks, own


def _hooks(
    config: DiffusionConfig, files: PipelineFiles, learner: Any, held_out: Tasks | None, job: Job
) -> RunHooks[source.Videos]:
    async def evaluation() -> tuple[Metrics, source.Videos]:
        assert held_out is not None
        step, clips = learner.state_dict()["steps"], job.folder.path / CLIPS
        for name in durable.files_in(clips):
            if (clip := _CLIP.fullmatch(name.as_posix())) and int(clip[1]) >= step:  # of a step that is done again
                durable.delete_files(clips, [name])
        return await source.evaluate(learner, held_out, config.seed, config.eval.clips, clips / f"step-{step:06}")

    adapter = {"adapter": lambda to: files.write_adapter(learner.weights(), config.lora, to)}
    return RunHooks(
        summarise=lambda videos, _: videos.summary(),
        encode=source.Videos.rows,
        example=lambda _: None,
        save_model=lambda to: files.write(learner.weights(), config.lora, to),
        also_save=adapter if config.lora.rank else {},
        usage=lambda model: (
            f"from diffusers import DiffusionPipeline\npipe = DiffusionPipeline.from_pretrained({model!r})"
        ),
        evaluate=evaluation if held_out else None,
        evaluate_every=config.eval.every,
        watch=Watch(config.steps, math.inf),
        measure=partial(measuring, torch.device("cpu" if config.cluster.has_ranks else config.device)),
        trace=Trace() if config.profile else None,
    )
