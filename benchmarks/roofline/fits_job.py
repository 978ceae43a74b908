"""The runs that must fit, through the wiring of `burnish train`. Weights' values and replies' ends are stood in for."""

import gc
import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks import qwen3
from benchmarks.roofline.job import HollowFiles, KnownEnds, Refusal
from benchmarks.roofline.meter import Meter
from burnish.cli.check_memory import HOST_RUNTIME_BYTES, estimate_on
from burnish.config.validate import validate
from burnish.core.records import Call, Episode, Request, Sampling
from burnish.core.targets import sampled_targets
from burnish.kernels.cards import find_card
from burnish.kernels.device import CONTEXT_BYTES
from burnish.kernels.plan import choose_plan, using_plan
from burnish.language.config import TrainerConfig
from burnish.language.memory import MOMENTS, Estimate, Workload
from burnish.language.plan import fit_to_memory
from burnish.language.roofline import HOST_BANDWIDTH, step_seconds
from burnish.language.workers import learner_setup, sampler_setup
from burnish.learner.microbatch import Models
from burnish.models.yarn import with_yarn
from burnish.runtime.threads import Compute, Stop
from burnish.samplers.embedded import EmbeddedEngine
from strict_cuda import card, memory

BRIEF_TOKENS = 16  # of the replies beyond the first group, which are there to make the cache as large as it gets
REPLIES = {"groups": 8, "group_size": 8, "max_tokens": 2048}
# The episode is read as a prompt, which takes more memory than decoding it.
ONE_EPISODE = {"groups": 1, "group_size": 1, "max_tokens": 48, "max_episode_tokens": 128_000}
HEADING = """\
Traced, with the planner's figure in brackets. Sizes are in GB. Seconds are an H100's least, for one group.
| Run | Card | Saving | Decoded together | Sampling | Learning | Host | Sampling, s | Learning, s |
|---|---|---|---|---|---|---|---|---|"""


class Case(NamedTuple):
    size: str
    base: str | None
    card_gb: int
    host_gb: int
    rollout: dict[str, int]
    yarn_factor: float | None = None


CASES = {
    "8B-nf4": Case("8B-lora", "nf4", 12, 32, REPLIES),
    "8B-bf16": Case("8B-lora", None, 24, 32, REPLIES),
    "1.7B-whole": Case("1.7B", None, 24, 32, REPLIES),
    "8B-nf4-long": Case("8B-lora", "nf4", 80, 128, ONE_EPISODE, 4.0),
}


@dataclass(frozen=True)
class Fitted:
    """Each pair is a traced figure and the planner's."""

    savings: dict[str, object]
    decoded_together: tuple[float, float]  # of the first group, to their end
    sampling_gb: tuple[float, float]
    learning_gb: tuple[float, float]
    host_gb: tuple[float, float]
    sampling_seconds: tuple[float, float]
    learning_seconds: tuple[float, float]


def planned(case: Case) -> Estimate:
    """Return what `burnish check --gpu` calculates for a case."""
    size = qwen3.SIZES[case.size]
    with tempfile.TemporaryDirectory() as folder:
        qwen3.describe(size, Path(folder), tokenizer_size=16)
        files = with_yarn(replace(HollowFiles.open(folder), quantises=case.base == "nf4"), case.yarn_factor)
    lora = {"lora": {"rank": size.lora_rank, "base": case.base}} if size.lora_rank else {}
    config = validate(TrainerConfig, {"model": folder, "rollout": case.rollout, **lora})
    return estimate_on(find_card(f"{case.card_gb}GB"), case.host_gb, config, files, {})


def trace(case: Case) -> Fitted:
    logging.getLogger("burnish").handlers = [Refusal(logging.WARNING)]
    gc.collect()
    card.meter = meter = card.meter or Meter()
    memory.capacity.value = case.card_gb * 10**9 - CONTEXT_BYTES
    estimate, compute = planned(case), Compute()
    config, files, step = estimate.config, estimate.files, estimate.step
    host = SimpleNamespace(available=estimate.memory.host)
    with (
        patch("psutil.virtual_memory", lambda: host),
        patch("burnish.kernels.device.group_limit", lambda *_: None),
        patch("burnish.learner.optimiser.update_in_pieces_", lambda *_: None),  # It would touch the host's moments.
        using_plan(plan := fit_to_memory(config, choose_plan(), files, {})),
    ):
        config = config.model_copy(update={"optim": config.optim.model_copy(update=plan.savings)})
        samplers = sampler_setup(config, plan, files)
        policy = samplers.loader.load(files)
        sampler = samplers.embed(policy, compute, takes_turns=True)
        learner = learner_setup(config, plan).build(Models(policy), compute, Stop())
        samplers.bound_cache(sampler)
        _begin(meter)
        calls = _sample(sampler.engine, step)
        sampling, sampling_seconds = memory.peak.value, meter.seconds.total()
        _begin(meter)
        compute.run(learner.step(_targets(calls, step)))
    # The update was left out, so its piece of the moments on the card is counted, and so is the time of its copies.
    piece = estimate.needs.optimiser[MOMENTS] if plan.offloads_moments else 0
    copying = 2 * estimate.needs.host[MOMENTS] / HOST_BANDWIDTH
    on_host = HOST_RUNTIME_BYTES + estimate.needs.host[MOMENTS] + memory.pinned_peak.value
    calculated = {phase: sum(parts.values()) / 1e9 for phase, parts in estimate.phases.items()}
    seconds = step_seconds(replace(estimate, workload=step._replace(groups=1)), find_card("H100"))
    return Fitted(
        plan.savings,
        (step.reply / max(call.decode_stats.passes for call in calls), min(estimate.decoded_together, len(calls))),
        ((CONTEXT_BYTES + sampling) / 1e9, calculated["sampling"]),
        ((CONTEXT_BYTES + memory.peak.value + piece) / 1e9, calculated["learning"]),
        (on_host / 1e9, (HOST_RUNTIME_BYTES + sum(estimate.host_phases["learning"].values())) / 1e9),
        (sampling_seconds, seconds.sampling),
        (meter.seconds.total() + copying, seconds.learning),
    )


def line(name: str, fitted: Fitted) -> str:
    pairs = (f"{pair[0]:.1f} ({pair[1]:.1f})" for pair in vars(fitted).values() if isinstance(pair, tuple))
    return f"| {name} | {CASES[name].card_gb} | {', '.join(fitted.savings) or 'none'} | {' | '.join(pairs)} |"


def _begin(meter: Meter) -> None:
    meter.reset()
    memory.peak.value, memory.pinned_peak.value = memory.used.value, memory.pinned.value


def _sample(engine: EmbeddedEngine, step: Workload) -> list[Call]:
    """Sample a step in which only the first group's replies reach their limit, and return those."""
    requests = [
        Request([1 + seed // step.group_size] * step.prompt, Sampling(step.reply), seed) for seed in range(step.replies)
    ]
    lengths = {id(each.sampling): step.reply if each.seed < step.group_size else BRIEF_TOKENS for each in requests}
    engine.stops = KnownEnds((), str, lengths)
    ended = engine.step(requests)
    while len(ended) < len(requests):
        ended |= engine.step([])
    engine.sleep()
    return [ended[request] for request in requests[: step.group_size]]


def _targets(calls: list[Call], step: Workload) -> Any:
    """Return the targets of some replies. Of a lone episode every token is one, which is the most for the head."""
    if len(calls) == 1:
        count = step.episode - 1
        calls = [Call([7], Sampling(count), [8] * count, [0.0] * count, [0] * count)]
    for number, call in enumerate(calls):  # Every id was drawn as 0, and equal replies would share their rows.
        call.sampled_ids = [100 + number] * len(call.sampled_ids)
    targets = sampled_targets([Episode({}, 0, calls=[call], reward=0.0) for call in calls])
    return replace(targets, advantage=np.ones(len(targets.episode)))
