"""The long episode, through the wiring of `burnish train`. Only the weights' values are stood in for."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks import qwen3
from benchmarks.roofline.job import HollowFiles, KnownEnds, Refusal
from burnish.config.validate import validate
from burnish.core.records import Call, Episode, Request, Sampling
from burnish.core.targets import Array, Targets, sampled_targets
from burnish.core.tree import pack
from burnish.kernels.plan import choose_plan, using_plan
from burnish.language.config import TrainerConfig
from burnish.language.plan import check_memory
from burnish.language.workers import learner_setup, sampler_setup
from burnish.learner.microbatch import Models
from burnish.models.footprint import Footprint
from burnish.models.policy import Policy
from burnish.models.rungs import Rung
from burnish.models.yarn import with_yarn
from burnish.runtime.threads import Compute, Stop
from burnish.samplers.embedded import EmbeddedEngine
from strict_cuda import card, memory

YARN_FACTOR, REPLY_TOKENS = 4.0, 48


def trace(
    name: str, tokens: int, layers: int | None, host_bytes: int, each_rung: bool, base: str | None = None
) -> None:
    size, compute = qwen3.SIZES[name], Compute()
    logging.getLogger("burnish").handlers = [Refusal(logging.WARNING)]
    with tempfile.TemporaryDirectory() as folder:
        qwen3.describe(replace(size, layers=layers or size.layers), Path(folder))
        files = with_yarn(replace(HollowFiles.open(folder), quantises=base == "nf4"), YARN_FACTOR)
        config = validate(TrainerConfig, {"model": folder, "lora": {"rank": size.lora_rank, "base": base}})
    plan = choose_plan()
    check_memory(config, plan, files, {})
    free = SimpleNamespace(available=host_bytes - psutil.Process().memory_info().rss)
    with (
        using_plan(plan),
        patch("psutil.virtual_memory", lambda: free),
        patch("burnish.kernels.device.group_limit") as limit,
    ):
        limit.return_value = None
        samplers = sampler_setup(config, plan, files)
        policy = samplers.loader.load(files)
        sampler = samplers.embed(policy, compute, takes_turns=True)
        learner = learner_setup(config, plan).build(Models(policy), compute, Stop())
        samplers.bound_cache(sampler)
        if each_rung:
            footprint = Footprint.calculated(files.skeleton, plan.traits, plan.dtype, size.lora_rank)
            return _each_rung(policy, footprint, tokens)
        _sample(sampler.engine, tokens)
        _begin()
        compute.run(learner.step(_episode(tokens)))
        print(f"Learning: {memory.peak.value / 1e9:.1f} GB on the card, {memory.pinned_peak.value / 1e9:.1f} GB pinned")
        print(f"This process holds {psutil.Process().memory_info().rss / 1e9:.1f} GB of host memory besides")


def _begin() -> None:
    memory.peak.value, memory.pinned_peak.value = memory.used.value, memory.pinned.value


def _sample(engine: EmbeddedEngine, tokens: int) -> None:
    """Read all but the episode's end as a prompt, which takes more memory than decoding it, and decode the rest."""
    request = Request([7] * (tokens - REPLY_TOKENS), Sampling(REPLY_TOKENS), seed=0)
    engine.stops = KnownEnds((), str, {id(request.sampling): REPLY_TOKENS})
    _begin()
    card.counts.clear()
    ended = engine.step([request])
    while not ended:
        ended = engine.step([])
    engine.sleep()
    print(f"Sampling: {memory.peak.value / 1e9:.1f} GB on the card, and {card.counts['replays']} replays of a graph")


def _episode(tokens: int) -> Targets[Array]:
    """Return an episode in which every token is a target, which is the most that the head can be asked for."""
    call = Call([7], Sampling(tokens), [8] * tokens, [0.0] * tokens, [0] * tokens)
    return replace(sampled_targets([Episode({}, 0, calls=[call], reward=0.0)]), advantage=np.ones(tokens))


def _each_rung(policy: Policy, footprint: Footprint, tokens: int) -> None:
    batch = pack(_episode(tokens))
    print("| Rung | kB a token on the card | Calculated | On the host | Calculated |\n|---|---|---|---|---|")
    policy(pack(_episode(256))).logp.sum().backward()  # The gradient is no part of a pass's memory.
    for rung in Rung:
        _begin()
        before = memory.used.value
        policy.hidden_and_scores(batch, rung)[1].logp.sum().backward()
        calculated = footprint.bytes(tokens, rung)
        figures = memory.peak.value - before, calculated.device, memory.pinned_peak.value, calculated.host
        print(f"| {rung.name} |", *(f"{each / tokens / 1e3:,.0f} |" for each in figures))
