"""The model and all that samples from it, which training and evaluation both need."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from burnish.build.clustering import has_ranks, spawn_replicas, spawn_workers
from burnish.build.engines import open_engines
from burnish.build.inputs import Inputs
from burnish.build.playing import open_renderer, open_runner
from burnish.build.sampling import bound_cache, embed, load_policy, open_files, open_weight_store
from burnish.chat.renderer import Renderer
from burnish.cluster.remote import Spawn
from burnish.cluster.rollouts import Replica
from burnish.config.schema import Config
from burnish.core.protocols import Sampler
from burnish.core.records import Group, Metrics
from burnish.models.files import ModelFiles
from burnish.models.policy import Policy
from burnish.report.display import Display
from burnish.rollout.evaluation import Evaluation
from burnish.rollout.runner import Runner
from burnish.runtime.threads import Compute
from burnish.samplers.embedded import EmbeddedSampler
from burnish.samplers.pool import Pool


@dataclass(frozen=True)
class Site:
    """What the parts of a run are made with."""

    files: ModelFiles
    renderer: Renderer
    compute: Compute
    display: Display
    stack: ExitStack  # ends what they start
    spawn: Spawn | None
    handover: Path  # a folder for weights on their way to a sampler


@dataclass(frozen=True)
class Actor:
    policy: Policy | None  # for a learner in this process
    sampler: Sampler
    runner: Runner
    evaluation: Callable[[], Awaitable[tuple[Metrics, list[Group]]]] | None

    def bound_cache(self, config: Config) -> Config:
        """Choose the budget of a sampler in this process, once all else is loaded, and return the config with it."""
        return bound_cache(config, self.sampler) if isinstance(self.sampler, EmbeddedSampler) else config


def open_model(config: Config, learns: bool = True) -> tuple[ModelFiles, Renderer]:
    """Everything that can be checked without the weights."""
    files = open_files(config, learns)
    return files, open_renderer(files, config.chat)


def load_actor(config: Config, inputs: Inputs, site: Site, learns_here: bool) -> Actor:
    files, settings, spawn = site.files, config.sampler, site.spawn
    replicas = spawn_replicas(config, spawn, site.handover) if spawn else []
    workers = spawn_workers(config, spawn, replicas) if spawn and config.cluster.env_workers else None
    make_runner = None if workers else open_runner(config, inputs.env_spec, files, site.renderer, site.stack)
    samples_here = settings.kind == "embedded" and not replicas
    policy = load_policy(files, config) if learns_here or samples_here else None
    site.display.say(describe(config, files, policy))
    forget: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)
    sampler: Sampler
    if policy is not None and samples_here:
        own = load_policy(files, config) if learns_here and settings.fp8 != "off" else policy
        sampler = embed(config, files, own, site.compute, learns_here or config.cluster.placement == "together")
        forget = sampler.forget
    else:
        sampler = _open_pool(config, site, replicas)
    runner = make_runner(sampler) if make_runner else workers
    assert runner is not None
    evaluation = Evaluation(runner, inputs.check_batch, inputs.held_out, config.eval, config.rollout, config.seed)

    async def evaluate() -> tuple[Metrics, list[Group]]:
        result = await evaluation()
        await forget()  # a resumed run would not have what the evaluation left in the cache
        return result

    return Actor(policy, sampler, runner, evaluate if inputs.held_out else None)


def describe(config: Config, files: ModelFiles, policy: Policy | None) -> str:
    count, cluster = files.count_parameters(), config.cluster
    parts = [f"{count / 1e6:,.{0 if count > 1e7 else 2}f}M parameters", f"{config.precision} on {config.device}"]
    parts[1:1] = [f"LoRA of rank {config.lora.rank}"] if config.lora.rank else []
    if policy is not None:
        parts.append(f"{policy.tier.name} tier" + (f" ({policy.tier_reason})" if policy.tier_reason else ""))
    roles = {"learners": cluster.learners * cluster.tensor_parallel * has_ranks(config), "samplers": cluster.samplers}
    roles["environment workers"] = cluster.env_workers
    parts += [f"{count} {role if count > 1 else role[:-1]}" for role, count in roles.items() if count]
    return f"{config.model}: {', '.join(parts)}"


def _open_pool(config: Config, site: Site, replicas: Sequence[Replica]) -> Pool:
    weight_store = open_weight_store(config, site.files, site.handover)
    weight_store.clear()
    site.stack.callback(weight_store.clear)
    members = replicas or open_engines(config, site.files, site.compute, weight_store, site.stack)
    by_disk = config.sampler.transfer == "disk"
    return Pool(members, partial(site.compute, weight_store.put) if by_disk else None, config.rollout.stall_minutes)
