"""This module trains, evaluates and exports a video diffusion model, and plans the machines and memory for that."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.cluster.learners import LearnerProxy, spawn_ranks
from burnish.cluster.remote import Spawn
from burnish.cluster.setup import open_cluster
from burnish.core.errors import BurnishError, LearnerDied
from burnish.core.records import Metrics
from burnish.core.references import is_reference
from burnish.core.settings import ClusterSettings
from burnish.data.held_out import count_trained_on, hold_out, keep_apart
from burnish.data.sources import EVALUATION, TRAINING, placed_rows, rows_from_function
from burnish.data.tasks import Tasks, fingerprint
from burnish.diffusion import source
from burnish.diffusion.config import BackpropSettings, DiffusionConfig
from burnish.diffusion.files import PipelineFiles
from burnish.diffusion.learner import VideoLearner
from burnish.diffusion.model import adapt
from burnish.diffusion.rewards import find_reward
from burnish.diffusion.tasks import make_tasks, wanted
from burnish.kernels.device import Trace, free_memory, measuring
from burnish.kernels.plan import Plan, choose_plan, using_threads
from burnish.learner.moments import moment_bytes
from burnish.loop.job import Job, RunStep
from burnish.loop.recorder import Parts, RunHooks
from burnish.loop.resume import Identity, ModelMark
from burnish.loop.run import restarted, run
from burnish.models.settings import LoraSettings
from burnish.parallel.mesh import SINGLE_PROCESS, Mesh
from burnish.report.display import Display, describe_scores, shown
from burnish.runtime.jobs import cores
from burnish.runtime.threads import Compute, Stop
from burnish.store import durable
from burnish.store.checkpoints import Checkpoints
from burnish.store.folder import RunFolder, check_base, fingerprint_weights

CLIPS = "clips"
TINY_MODEL = "burnish.diffusion.tiny:model"  # An export may call this model function alone, since it is burnish's.
_CLIP = re.compile(r"step-(\d{6,})/task-\d+\.mp4")
USAGE = "from diffusers import DiffusionPipeline\npipe = DiffusionPipeline.from_pretrained({!r})"


def train(config: DiffusionConfig, job: Job) -> None:
    """Start or resume a diffusion run and train it to its last step, restarting it if one of its ranks dies."""
    files = PipelineFiles.open(config.model, config.video, config.commits)
    listed: dict[str, list[Any]] = {}
    _check_grad_steps(config, files)
    tasks, held_out = _split(config, files, listed)
    assert tasks is not None
    eval_sets = [held_out] if held_out else []
    fingerprints = {"tasks": fingerprint([tasks]), "eval.tasks": fingerprint(eval_sets)}
    trained_on = count_trained_on([tasks], eval_sets)
    config = config.model_copy(update={"commits": {files.name: files.commit} if files.commit else {}})

    base = str(files.folder())
    models = {"model": ModelMark(files.configs, fingerprint_weights(base), in_use=True)}
    identity = Identity(fingerprints, base=base, listed=listed, trained_on=trained_on, models=models)

    def assemble(config: DiffusionConfig, plan: Plan, spawn: Spawn | None, stack: ExitStack) -> Parts[Any, Any]:
        learner, compute, stop = load_learner(config, plan, True, spawn, job.folder.path, stack)
        video_source = source.VideoSource(tasks, config.batch, config.seed)
        hooks = _hooks(config, files, learner, held_out, job)
        return Parts(config, video_source, source.NoCredit(), learner, hooks, compute, stop)

    for restarts_left in range(config.cluster.restarts, -1, -1):
        try:
            with machines(config, training=True) as (plan, spawn):
                config = config.model_copy(update={name: plan.as_settings()[name] for name in config.CHOSEN})
                run(config, identity, job, partial(assemble, config, plan, spawn))
            break
        except LearnerDied as error:
            config = restarted(config, error, restarts_left)
    if held_out and config.eval.clips and not job.dry:
        job.display.say(f"\nEach evaluation's clips, from the same noise, are in {shown(job.folder.path / CLIPS)}.")


def evaluate(config: DiffusionConfig, display: Display, at: RunStep | None, rows: Path | None) -> Metrics:
    """Score a model with no training. Clips are written only if `out` names a folder for them, as it does for a run."""
    files = PipelineFiles.open(config.model, config.video, config.commits)
    config = config.model_copy(update={"lora": LoraSettings(), "loss": BackpropSettings()})  # Only training uses these.
    training_tasks, held_out = _split(config, files, {}, training=False)
    tasks, clips = held_out or training_tasks, config.eval.clips if config.out else 0
    assert tasks is not None
    folder = Path(config.out or ".", CLIPS, "eval")
    with machines(config, training=False) as (plan, spawn), ExitStack() as stack:
        # Other machines are likelier to see the current folder than the system's temporary folder.
        temporary = tempfile.TemporaryDirectory(prefix=".ranks", dir="." if config.cluster.address else None)
        learner, compute, stop = load_learner(config, plan, False, spawn, Path(stack.enter_context(temporary)), stack)
        with stop.on_signals():
            work = stop.race(source.evaluate(learner, tasks, config.seed, clips, folder))
            scores, _ = compute.run(work, when_stalled=stop.check)
    display.say(f"reward {describe_scores(scores)}")
    display.say(f"The clips are in {shown(folder)}." if clips else "To see the clips, set out and eval.clips.")
    return scores


def write_checkpoint(
    config: DiffusionConfig, folder: RunFolder, step: int, to: Path, adapter: bool, dtype: str
) -> None:
    """Write a checkpoint as a whole pipeline, or with `adapter`, as a LoRA adapter."""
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
    (files.write_adapter if adapter else files.write)(weights, config.lora, to)


def _check_grad_steps(config: DiffusionConfig, files: PipelineFiles) -> None:
    """Refuse a loss.grad_steps that reaches back past the sampler steps that the trained transformer takes."""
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
    """Return the tasks to train on, and those held out. Rows that exist only in this process are put in `listed`."""
    built_in, _ = find_reward(config.reward)
    needs_media = "an image-to-video model" if files.family.needs_image else built_in and f"the reward {built_in}"

    def read(setting: str, named: Any, splits: tuple[str, ...]) -> Tasks:
        rows = rows_from_function(setting, named)
        if isinstance(rows, list) and not isinstance(named, str):
            listed[setting] = rows
        placed = placed_rows(rows, setting, splits, wanted(config.data), config.tasks_format)
        if not (tasks := make_tasks(placed, config.data, needs_media, isinstance(rows, list))):
            raise BurnishError(f"{named if isinstance(named, str) else setting} is empty. Give it at least one prompt.")
        return tasks

    held_out = None if config.eval.tasks is None else read("eval.tasks", config.eval.tasks, EVALUATION)
    tasks = read("tasks", config.tasks, TRAINING) if training or held_out is None else None
    if tasks and config.eval.hold_out:
        return hold_out(tasks, config.eval.hold_out, config.tasks_format)
    if tasks and held_out:
        tasks = keep_apart([tasks], [held_out], config.tasks_format)[0]
    return tasks, held_out


def _hooks(
    config: DiffusionConfig, files: PipelineFiles, learner: Any, held_out: Tasks | None, job: Job
) -> RunHooks[source.Videos]:
    async def evaluation() -> tuple[Metrics, source.Videos]:
        assert held_out is not None
        step, clips = learner.state_dict()["steps"], job.folder.path / CLIPS
        for name in durable.files_in(clips):
            if (clip := _CLIP.fullmatch(name.as_posix())) and int(clip[1]) >= step:  # Its step is being run again.
                durable.delete_files(clips, [name])
        return await source.evaluate(learner, held_out, config.seed, config.eval.clips, clips / f"step-{step:06}")

    adapter = {"adapter": lambda to: files.write_adapter(learner.weights(), config.lora, to)}
    return RunHooks(
        summarise=lambda videos, _: videos.summary(),
        encode=source.Videos.rows,
        save_model=lambda to: files.write(learner.weights(), config.lora, to),
        also_save=adapter if config.lora.rank else {},
        usage=USAGE.format,
        evaluate=evaluation if held_out else None,
        evaluate_every=config.eval.every,
        measure=partial(measuring, torch.device("cpu" if config.cluster.layout.has_ranks else config.device)),
        trace=Trace() if config.profile else None,
    )


@contextlib.contextmanager
def machines(config: DiffusionConfig, training: bool) -> Iterator[tuple[Plan, Spawn | None]]:
    """Yield a plan that is known to fit in memory, and the function that starts its ranks, or None if it has none."""
    layout, choose = config.cluster.layout, partial(_plan, config.without_tasks(), training)
    if not layout.has_ranks:
        yield choose(layout), None
        return
    devices = layout.learners, 0  # A diffusion run has no samplers.
    with open_cluster(layout, config.device, choose, config.cluster.stall_minutes, lambda _: devices) as found:
        yield found


def load_learner(
    config: DiffusionConfig, plan: Plan, training: bool, spawn: Spawn | None, folder: Path, stack: ExitStack
) -> tuple[VideoLearner | LearnerProxy, Compute, Stop]:
    """Load the learner in this process, or start its ranks, which find each other through a file in `folder`."""
    compute, stop = Compute(), Stop()
    load = partial(_load, config.without_tasks(), plan, training)
    if spawn is None:
        return load(SINGLE_PROCESS, compute, stop, stack)[0], compute, stop
    ranks = spawn_ranks(spawn, plan.cluster, plan.device.type, folder, load)
    return LearnerProxy(ranks, stop, config.cluster.stall_minutes), compute, stop


def _load(
    config: DiffusionConfig, plan: Plan, training: bool, mesh: Mesh, compute: Compute, stop: Stop, stack: ExitStack
) -> tuple[VideoLearner, None, None]:
    stack.enter_context(using_threads(plan.threads))
    return VideoLearner(config, plan, training, mesh, compute, stop), None, None


def _plan(config: DiffusionConfig, training: bool, layout: ClusterSettings) -> Plan:
    """Return a plan for this machine, after checking that the model fits. Diffusion uses none of burnish's kernels."""
    plan = choose_plan(config.device, config.precision, config.threads, "torch", scales_loss=False)
    plan = replace(plan, cluster=layout)
    if config.threads is None and layout.address is None:  # The ranks share this machine's cores.
        plan = replace(plan, threads=max(min(cores(), plan.threads) // layout.learners, 1))
    files = PipelineFiles.open(config.model, config.video, config.commits)
    _check_memory(files.name, *_bytes_needed(files, config, plan.dtype, training), plan)
    return plan


def _bytes_needed(
    files: PipelineFiles, config: DiffusionConfig, dtype: torch.dtype, training: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the bytes needed before any activation: those sharded over the ranks, and those that each rank holds."""
    networks = files.skeletons()
    counts = {name: network.num_parameters() for name, network in networks.items()}
    sharded = {name: dtype.itemsize * counts.pop(name) for name in files.family.transformers}
    trained = networks[files.trained].num_parameters()
    if config.lora.rank:
        adapt(networks[files.trained], config.lora)
        sharded["the adapters and their optimiser"] = 16 * (networks[files.trained].num_parameters() - trained)
    else:
        sharded[files.trained] = 4 * trained
        moments = moment_bytes(networks[files.trained].requires_grad_().parameters(), config.optim).device
        sharded |= {"its gradient and Adam's moments": 4 * trained + moments} if training else {}
        sharded |= {"the anchor's copy": 4 * trained} if config.loss.anchor else {}
    return sharded, {name: dtype.itemsize * count for name, count in counts.items()}


def _check_memory(name: str, sharded: dict[str, int], copied: dict[str, int], plan: Plan) -> None:
    """Refuse a run that cannot fit in this machine's host memory, if all is kept there, or else in one GPU's."""
    on_host, ranks = plan.traits.in_host_memory or plan.cluster.offload, plan.cluster.learners
    if on_host and plan.cluster.address:  # On a running cluster, it is not yet known how many ranks share a host.
        return
    sizes = {what: size / (1 if on_host else ranks) for what, size in sharded.items()}
    sizes |= {what: size * (ranks if on_host else 1) for what, size in copied.items()}
    free = free_memory(torch.device("cpu") if on_host else plan.device)
    if (total := sum(sizes.values())) > free:
        terms = " + ".join(f"{size / 1e9:.1f} for {what}" for what, size in sizes.items())
        ways = "use a larger machine" if on_host else "raise cluster.learners, set cluster.offload"
        raise BurnishError(
            f"{name} needs {total / 1e9:.1f} GB before any activation ({terms}), but {free / 1e9:.1f} GB are free on "
            f"{'the host' if on_host else 'each GPU'}. Choose a smaller model, {ways}, or use lora.rank and bf16."
        )
