"""Wiring the processes of a cluster. The functions that end in `_process` run in those, as their factories."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from burnish.build.functions import build_scoring
from burnish.build.hardware import choose_hardware, using_hardware
from burnish.build.playing import open_renderer, open_runner
from burnish.build.sampling import open_files, open_replica
from burnish.cluster.ray import Cluster
from burnish.cluster.remote import Spawn
from burnish.cluster.rollouts import Replica, Restored, Worker, Workers
from burnish.config.schema import Config
from burnish.core.errors import BurnishError
from burnish.kernels.device import device_of, refuse_named_gpu, wants_gpu
from burnish.report.display import Display
from burnish.runtime.jobs import cores
from burnish.runtime.threads import Compute
from burnish.samplers.pool import Pool

CHOSEN = ("device", "precision", "threads", "kernels")


@contextlib.contextmanager
def machines(
    config: Config, display: Display, check: Callable[[Config], None], training: bool
) -> Iterator[tuple[Config, Spawn | None]]:
    """The config with its hardware chosen and checked, and the way to start processes if it needs any."""
    settings = config.cluster
    if not (settings.used if training else settings.samplers or settings.env_workers or settings.address):
        config = choose_hardware(config, display)
        check(config)
        with using_hardware(config):
            yield config, None
        return
    refuse_named_gpu(config.device)
    with Cluster(settings) as cluster:
        patience = config.rollout.stall_minutes and 60 * config.rollout.stall_minutes
        if cluster.private:
            chosen = _choose(config, check, training)
        else:
            joined = {"cluster": settings.model_copy(update={"address": settings.address or "auto"})}
            gpu = wants_gpu(config.device, cluster.gpus)
            chosen = cluster.ask(
                partial(_choose, portable(config).model_copy(update=joined), check, training), gpu, patience
            )
        config = config.model_copy(update=chosen)
        settings, gpu = config.cluster, device_of(config.device).takes_gpu
        ranks = settings.learners * settings.tensor_parallel * (training and has_ranks(config))
        samplers = 0 if config.sampler.url else settings.samplers
        cluster.place(ranks, samplers, settings.placement == "together", gpu, patience)
        here = not settings.samplers or (training and not ranks)  # whether this process has a model
        with using_hardware(config) if here and not (gpu and ranks) else contextlib.nullcontext():
            yield config, cluster.spawn


def has_ranks(config: Config) -> bool:
    """On CUDA the learner always leaves the main process with the others, since Ray would not know of its GPU."""
    return config.cluster.has_ranks or (config.cluster.used and wants_gpu(config.device, 0))


def portable(config: Config) -> Config:
    """For another process, which needs no tasks."""
    domains = {
        name: each.model_copy(update={"tasks": None, "eval_tasks": None}) for name, each in config.domains.items()
    }
    bare = {"tasks": None, "curriculum": None, "eval": config.eval.model_copy(update={"tasks": None})}
    return config.model_copy(update=bare | {"domains": domains})


def spawn_replicas(config: Config, spawn: Spawn, folder: Path) -> list[Replica]:
    nobody: dict[str, Any] = {"reward": None, "env": None, "tools": None, "group_reward": None, "domains": {}}
    factory = partial(_sampler_process, portable(config).model_copy(update=nobody), folder)
    return [Replica(spawn("sampler", number, factory)) for number in range(config.cluster.samplers)]


def spawn_workers(config: Config, spawn: Spawn, replicas: list[Replica]) -> Workers:
    factory = partial(_worker_process, portable(config), replicas)
    return Workers([spawn("environment worker", number, factory) for number in range(config.cluster.env_workers)])


def _choose(config: Config, check: Callable[[Config], None], training: bool) -> dict[str, Any]:
    """What follows from the machines that will do the work."""
    settings, chosen = config.cluster, choose_hardware(config, Display(quiet=True))
    gpu = device_of(chosen.device).takes_gpu
    elsewhere = settings.env_workers or (not config.sampler.url and (gpu or not training))
    if not settings.samplers and elsewhere:
        if config.sampler.transfer == "broadcast":
            raise BurnishError(
                "A broadcast leaves from the main process, to engines at sampler.url. "
                "Set that, or unset sampler.transfer."
            )
        shares = training and gpu and not config.sampler.url
        sharing = {"placement": "together", "samplers": settings.learners * settings.tensor_parallel}
        settings = settings.model_copy(update=sharing if shares else {"samplers": 1})
    if config.threads is None and settings.address is None:
        learners, samplers = settings.learners * settings.tensor_parallel * training, max(settings.samplers, 1)
        at_once = config.rollout.max_lag and settings.placement == "apart"
        busy = learners + samplers if at_once else max(learners, samplers)
        chosen = chosen.model_copy(update={"threads": max(min(cores(), chosen.threads or 1) // busy, 1)})
    chosen = chosen.model_copy(update={"cluster": settings})
    check(chosen)
    return {name: getattr(chosen, name) for name in (*CHOSEN, "cluster")}


def _sampler_process(config: Config, folder: Path, compute: Compute, stack: ExitStack) -> Restored:
    stack.enter_context(using_hardware(config))
    sampler, weight_store = open_replica(config, folder, compute, stack)
    return Restored(sampler, weight_store.newest())


def _worker_process(config: Config, replicas: list[Replica], _: Compute, stack: ExitStack) -> Worker:
    scoring = {name: build_scoring(name, domain) for name, domain in config.whole_domains().items()}
    for built_in in (built_in for each in scoring.values() for built_in in each.built_in):
        built_in.prepare()
    files = open_files(config)
    env_spec = {name: each.env_spec for name, each in scoring.items()}
    return Worker(open_runner(config, env_spec, files, open_renderer(files, config.chat), stack)(Pool(replicas)))
