"""Wiring the gateway with no training."""

import asyncio
import itertools

from burnish.build.actor import describe
from burnish.build.hardware import check_memory, choose_hardware, using_hardware
from burnish.build.playing import open_renderer
from burnish.build.sampling import bound_cache, embed, load_policy, open_files
from burnish.chat.context import EpisodeContext, RolloutContext
from burnish.chat.messages import Answer, Turn
from burnish.config.schema import Config
from burnish.core.protocols import Sampler
from burnish.core.records import Episode
from burnish.core.seeds import derive_seed
from burnish.gateway.server import Gateway
from burnish.report.display import Display
from burnish.runtime.threads import Compute, Stop


class Forgetful:
    """A speaker that keeps no record: each request is an episode of its own."""

    def __init__(self, rollout_context: RolloutContext, sampler: Sampler, seed: int) -> None:
        self._rollout_context, self._sampler, self._seed = rollout_context, sampler, seed
        self._numbers = itertools.count()
        self.max_tokens = rollout_context.rollout.max_tokens

    async def answer(self, turn: Turn) -> Answer:
        seed = derive_seed(self._seed, next(self._numbers))
        return await EpisodeContext(self._rollout_context, Episode({}, 0), self._sampler.sample, seed).answer(turn)


def run_server(config: Config, display: Display) -> None:
    """Until a signal."""
    files = open_files(config, learns=False)
    renderer = open_renderer(files, config.chat)
    config, compute, stop = choose_hardware(config, display), Compute(), Stop()
    check_memory(config, files)
    with Gateway(config.gateway, config.model) as gateway, using_hardware(config):
        policy = load_policy(files, config)
        display.say(describe(config, files, policy))
        sampler = embed(config, files, policy, compute, takes_turns=False)
        bound_cache(config, sampler)
        speaker = Forgetful(
            RolloutContext(renderer, config.rollout, config.chat, files.context_length), sampler, config.seed
        )

        async def serve() -> None:
            access = gateway.admit(speaker, asyncio.get_running_loop(), shared=gateway.shared)
            key = f"the value of {config.gateway.shared_key_env}" if gateway.shared else access.api_key
            display.say(f"Base URL: {access.base_url}\nAPI key:  {key}\nPress Ctrl-C to stop.")
            try:
                await asyncio.Event().wait()
            finally:
                gateway.dismiss(access)

        with stop.on_signals():
            compute.run(stop.race(serve()), when_stalled=stop.check)
