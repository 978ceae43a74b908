"""This module checks that an engine reports the log-probabilities of the distribution that it was asked for."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import numpy as np

from burnish.core.errors import BurnishError
from burnish.core.protocols import Sampler
from burnish.core.records import Call, Episode, Request, Sampling
from burnish.core.targets import Array, Targets, sampled_targets
from burnish.core.tree import with_routes
from burnish.samplers.server import Server

LogpOf = Callable[[Targets[Array]], Awaitable[Array]]
REPLIES, TOKENS = 8, 16
TOLERANCE, FP8_TOLERANCE = 0.1, 0.4  # These bound the mean difference. bf16 alone makes it a few hundredths.
ROUNDING = 1e-3


async def probe(sampler: Sampler, context_ids: list[int], sampling: Sampling, group: int = 0) -> list[Call]:
    """Sample a few short replies from the engine that serves this group number."""
    short = replace(sampling, max_tokens=TOKENS, stop=())
    return await asyncio.gather(*(sampler.sample(Request(context_ids, short, seed, group)) for seed in range(REPLIES)))


async def difference(calls: Sequence[Call], logp_of: LogpOf) -> float:
    targets = with_routes(sampled_targets([Episode({}, 0, calls=[call]) for call in calls]))
    return float(np.abs(await logp_of(targets) - targets.sampler_logp).mean())


async def check_against(calls: Sequence[Call], logp_of: LogpOf, server: type[Server], tolerance: float) -> float:
    """Return the mean difference from `logp_of`, or raise if it is too large. Both must use the same weights."""
    found, sampling = await difference(calls, logp_of), calls[0].sampling
    about = f"{server.name}'s log-probabilities differ from the model's by {found:.3g} on average"
    if found > ROUNDING and (sampling.temperature != 1 or sampling.top_k is not None):
        # Near temperature 1 the mistake is within the tolerance, but the wrong distribution still fits better.
        raw = [replace(call, sampling=Sampling(TOKENS), kept_ids=None) for call in calls]
        if await difference(raw, logp_of) < found / 2:
            raise BurnishError(f"{about}: they leave out the temperature, or top-k. {server.logp_fix}")
    if not found <= tolerance:
        raise BurnishError(
            f"{about}, where {tolerance:g} is allowed. Check that it was started for this model, with no quantisation "
            "but that of sampler.fp8, and that it sees the run folder. `burnish check-engine` looks more closely."
        )
    return found
