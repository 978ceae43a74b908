"""Wiring the learner of a diffusion run, in this process or on ranks."""

import contextlib
import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.build.functions import bind
from burnish.build.hardware import DTYPES
from burnish.cluster.learners import LearnerProxy, spawn_ranks
from burnish.cluster.ray import Cluster
from burnish.cluster.remote import Spawn
from burnish.cluster.settings import ClusterSettings
from burnish.config.diffusion import DiffusionConfig
from burnish.core.errors import BurnishError, suggestion
from burnish.core.references import FORMS, is_reference
from burnish.diffusion.files import PipelineFiles
from burnish.diffusion.learner import VideoLearner
from burnish.diffusion.memory import check_memory, needs
from burnish.diffusion.model import VideoModel
from burnish.diffusion.rewards import BUILT_IN
from burnish.kernels.device import choose_device, device_of, has_native_bf16, refuse_named_gpu, wants_gpu
from burnish.models.settings import LoraSettings
from burnish.parallel.mesh import SINGLE_PROCESS, Mesh
from burnish.runtime.jobs import cores
from burnish.runtime.threads import Compute, Stop


@contextlib.contextmanager
def machines(config: DiffusionConfig, training: bool) -> Iterator[tuple[DiffusionConfig, Spawn | None]]:
    """The config with its hardware chosen and checked, and the way to start ranks if it has any."""
    ranks = config.cluster
    if not ranks.has_ranks:
        yield config.model_copy(update=_choose(config, training)), None
        return
    refuse_named_gpu(config.device)
    patience = ranks.stall_minutes and 60 * ranks.stall_minutes
    chosen = None if ranks.address else _choose(config, training)
    with Cluster(_layout(config)) as cluster:
        gpu = wants_gpu(config.device, cluster.gpus)
        chosen = chosen or cluster.ask(partial(_choose, _portable(config), training), gpu, patience)
        cluster.place(ranks.learners, 0, False, wants_gpu(chosen["device"], cluster.gpus), patience)
        yield config.model_copy(update=chosen), cluster.spawn


def load_learner(
    config: DiffusionConfig,
    training: bool,
    spawn: Spawn | None,
    folder: Path,
    compute: Compute,
    stop: Stop,
    stack: ExitStack,
) -> VideoLearner | LearnerProxy:
    if spawn is None:
        return _load(config, training, SINGLE_PROCESS, compute, stop, stack)[0]
    ranks = spawn_ranks(spawn, _layout(config), config.device, folder, partial(_load, _portable(config), training))
    return LearnerProxy(ranks, stop, config.cluster.stall_minutes)


def find_reward(config: DiffusionConfig) -> tuple[str | None, Any]:
    """Checked, with nothing loaded: a built-in's name and what makes it, or else None and the user's function."""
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
    config: DiffusionConfig, training: bool, mesh: Mesh, compute: Compute, stop: Stop, stack: ExitStack
) -> tuple[VideoLearner, None]:
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(config.threads or torch.get_num_threads())
    built_in, reward = find_reward(config)
    reward = mesh.agreed(reward) if built_in else reward
    model = VideoModel(
        PipelineFiles.open(config.model, config.video, config.commits),
        config.video,
        config.lora if training else LoraSettings(),
        anchored=training and config.loss.anchor > 0,
        recompute=config.learner.recompute,
        offload=config.cluster.offload,
        dtype=DTYPES[config.precision],
        device=torch.device(config.device),
        seed=config.seed,
        mesh=mesh,
    )
    optim, size = config.optim if training else None, config.learner.micro_batch
    return VideoLearner(
        model, reward, config.loss, optim, micro_batch=size, compute=compute, stop=stop, mesh=mesh
    ), None


def _choose(config: DiffusionConfig, training: bool) -> dict[str, Any]:
    """What follows from the machine that will do the work."""
    ranks, device = config.cluster, choose_device(config.device)
    precision = config.precision
    precision = precision if precision != "auto" else "bf16" if has_native_bf16(torch.device(device)) else "fp32"
    threads = torch.get_num_threads()
    threads = threads if ranks.address else max(min(cores(), threads) // ranks.learners, 1)
    files, lora = (
        PipelineFiles.open(config.model, config.video, config.commits),
        config.lora if training else LoraSettings(),
    )
    sizes = needs(files, lora, DTYPES[precision], training, training and config.loss.anchor > 0)
    on_host = device_of(device).in_host_memory or ranks.offload
    if not (ranks.address and on_host):  # how many ranks share a host is not known yet
        check_memory(files.name, *sizes, ranks, device)
    return {"device": device, "precision": precision, "threads": config.threads or threads}


def _layout(config: DiffusionConfig) -> ClusterSettings:
    return ClusterSettings(**config.cluster.model_dump(exclude={"stall_minutes"}))


def _portable(config: DiffusionConfig) -> DiffusionConfig:
    """For another process, which needs no tasks."""
    return config.model_copy(update={"tasks": None, "eval": config.eval.model_copy(update={"tasks": None})})
