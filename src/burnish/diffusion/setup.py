"""Planning a diffusion run's machines and memory, and building its learner, in this process or on ranks."""

import contextlib
import inspect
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
from burnish.core.errors import BurnishError, suggestion
from burnish.core.references import FORMS, bind, is_reference
from burnish.core.settings import ClusterSettings, RankSettings
from burnish.diffusion.config import DiffusionConfig
from burnish.diffusion.files import PipelineFiles
from burnish.diffusion.learner import VideoLearner
from burnish.diffusion.model import VideoModel, adapt
from burnish.diffusion.rewards import BUILT_IN
from burnish.kernels.device import device_of, free_memory
from burnish.kernels.plan import Plan, choose_plan, using_threads
from burnish.models.settings import LoraSettings
from burnish.parallel.mesh import SINGLE_PROCESS, Mesh
from burnish.runtime.jobs import cores
from burnish.runtime.threads import Compute, Stop


@contextlib.contextmanager
def machines(config: DiffusionConfig, training: bool) -> Iterator[tuple[Plan, Spawn | None]]:
    """Yield a checked plan, with the function that starts its ranks if it has any."""
    layout, choose = config.cluster.layout, partial(_plan, config.without_tasks(), training)
    if not layout.has_ranks:
        yield choose(layout), None
        return
    with open_cluster(
        layout, config.device, choose, config.cluster.stall_minutes, lambda _: (layout.learners, 0)
    ) as found:
        yield found


def load_learner(
    config: DiffusionConfig,
    plan: Plan,
    training: bool,
    spawn: Spawn | None,
    folder: Path,
    compute: Compute,
    stop: Stop,
    stack: ExitStack,
) -> VideoLearner | LearnerProxy:
    """Load the learner here, or start its ranks, which meet in `folder`."""
    if spawn is None:
        return _load(config, plan, training, SINGLE_PROCESS, compute, stop, stack)[0]
    load = partial(_load, config.without_tasks(), plan, training)
    return LearnerProxy(
        spawn_ranks(spawn, plan.cluster, plan.device.type, folder, load), stop, config.cluster.stall_minutes
    )


def find_reward(config: DiffusionConfig) -> tuple[str | None, Any]:
    """Check the reward without loading it. Return a built-in's name and its maker, or None and the user's function."""
    arguments = dict(config.reward) if isinstance(config.reward, dict) else {"name": config.reward}
    name = arguments.pop("name")
    if not isinstance(name, str) or is_reference(name):
        return None, bind("reward", config.reward, "videos, tasks")
    if (make := BUILT_IN.get(name.lower().replace("-", "_"))) is None:
        raise BurnishError(
            f'reward: there is none for videos called "{name}".{suggestion(name, BUILT_IN)} '
            f"Choose from {', '.join(BUILT_IN)}, or name your own as {FORMS}."
        )
    signature = inspect.signature(make)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        offered = " and ".join(f"reward.{each}" for each in signature.parameters)
        raise BurnishError(
            f"reward: {name} {str(error).replace('missing', 'is missing')}. It takes {offered}."
        ) from None
    return name, partial(make, **arguments)


def _load(
    config: DiffusionConfig, plan: Plan, training: bool, mesh: Mesh, compute: Compute, stop: Stop, stack: ExitStack
) -> tuple[VideoLearner, None]:
    stack.enter_context(using_threads(plan.threads))
    built_in, reward = find_reward(config)
    reward = mesh.agreed(reward) if built_in else reward
    model = VideoModel(
        PipelineFiles.open(config.model, config.video, config.commits),
        config.video,
        config.lora if training else LoraSettings(),
        anchored=training and config.loss.anchor > 0,
        recompute=config.learner.recompute,
        offload=config.cluster.offload,
        dtype=plan.dtype,
        device=plan.device,
        seed=config.seed,
        mesh=mesh,
    )
    optim, size = config.optim if training else None, config.learner.micro_batch
    return VideoLearner(
        model, reward, config.loss, optim, micro_batch=size, compute=compute, stop=stop, mesh=mesh
    ), None


def _plan(config: DiffusionConfig, training: bool, layout: ClusterSettings) -> Plan:
    """Return a plan for this machine, once it is known that the model fits. Diffusion uses none of our kernels."""
    plan = replace(choose_plan(config.device, config.precision, config.threads, "torch"), cluster=layout)
    if config.threads is None and layout.address is None:  # The ranks share this machine's cores.
        plan = replace(plan, threads=max(min(cores(), plan.threads) // layout.learners, 1))
    files = PipelineFiles.open(config.model, config.video, config.commits)
    lora = config.lora if training else LoraSettings()
    sizes = needs(files, lora, plan.dtype, training, training and config.loss.anchor > 0)
    on_host = plan.traits.in_host_memory or layout.offload
    if not (layout.address and on_host):  # On a running cluster, it is not yet known how many ranks share a host.
        check_memory(files.name, *sizes, layout, str(plan.device))
    return plan


def needs(
    files: PipelineFiles, lora: LoraSettings, dtype: torch.dtype, training: bool, anchored: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the bytes needed before any activation: those that the ranks share out, and those that each holds."""
    networks = files.skeletons()
    counts = {name: network.num_parameters() for name, network in networks.items()}
    sharded = {name: dtype.itemsize * counts.pop(name) for name in files.family.transformers}
    trained = networks[files.trained].num_parameters()
    if lora.rank:
        adapt(networks[files.trained], lora)
        sharded["the adapters and their optimiser"] = 16 * (networks[files.trained].num_parameters() - trained)
    else:
        sharded[files.trained] = 4 * trained
        sharded |= {"its gradient and Adam's moments": 12 * trained} if training else {}
        sharded |= {"the anchor's copy": 4 * trained} if anchored else {}
    return sharded, {name: dtype.itemsize * count for name, count in counts.items()}


def check_memory(name: str, sharded: dict[str, int], copied: dict[str, int], ranks: RankSettings, device: str) -> None:
    """Refuse a run that cannot fit in this machine's host memory, if all is kept there, or else in one GPU's."""
    on_host = device_of(device).in_host_memory or ranks.offload
    sizes = {what: size / (1 if on_host else ranks.learners) for what, size in sharded.items()}
    sizes |= {what: size * (ranks.learners if on_host else 1) for what, size in copied.items()}
    free = free_memory(torch.device("cpu" if on_host else device))
    if (total := sum(sizes.values())) > free:
        terms = " + ".join(f"{size / 1e9:.1f} for {what}" for what, size in sizes.items())
        ways = "use a larger machine" if on_host else "raise cluster.learners, set cluster.offload"
        raise BurnishError(
            f"{name} needs {total / 1e9:.1f} GB before any activation ({terms}), but {free / 1e9:.1f} GB are free on "
            f"{'the host' if on_host else 'each GPU'}. Choose a smaller model, {ways}, or use lora.rank and bf16."
        )
