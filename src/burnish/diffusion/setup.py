"""This module plans a diffusion run's machines and memory, and builds its learner in this process or on ranks."""

import contextlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from burnish.cluster.learners import LearnerProxy, spawn_ranks
from burnish.cluster.remote import Spawn
from burnish.cluster.setup import open_cluster
from burnish.core.errors import BurnishError
from burnish.core.settings import ClusterSettings
from burnish.diffusion.config import DiffusionConfig
from burnish.diffusion.files import PipelineFiles
from burnish.diffusion.learner import VideoLearner
from burnish.diffusion.model import adapt
from burnish.kernels.device import free_memory
from burnish.kernels.plan import Plan, choose_plan, using_threads
from burnish.parallel.mesh import SINGLE_PROCESS, Mesh
from burnish.runtime.jobs import cores
from burnish.runtime.threads import Compute, Stop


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
    config: DiffusionConfig,
    plan: Plan,
    training: bool,
    spawn: Spawn | None,
    folder: Path,
    compute: Compute,
    stop: Stop,
    stack: ExitStack,
) -> VideoLearner | LearnerProxy:
    """Load the learner in this process, or start its ranks, which find each other through a file in `folder`."""
    load = partial(_load, config.without_tasks(), plan, training)
    if spawn is None:
        return load(SINGLE_PROCESS, compute, stop, stack)[0]
    ranks = spawn_ranks(spawn, plan.cluster, plan.device.type, folder, load)
    return LearnerProxy(ranks, stop, config.cluster.stall_minutes)


def _load(
    config: DiffusionConfig, plan: Plan, training: bool, mesh: Mesh, compute: Compute, stop: Stop, stack: ExitStack
) -> tuple[VideoLearner, None]:
    stack.enter_context(using_threads(plan.threads))
    return VideoLearner(config, plan, training, mesh, compute, stop), None


def _plan(config: DiffusionConfig, training: bool, layout: ClusterSettings) -> Plan:
    """Return a plan for this machine, after checking that the model fits. Diffusion uses none of burnish's kernels."""
    plan = replace(choose_plan(config.device, config.precision, config.threads, "torch"), cluster=layout)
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
        sharded |= {"its gradient and Adam's moments": 12 * trained} if training else {}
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
