"""Wiring an evaluation with no training."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from burnish.build.actor import Actor, Site, load_actor, open_model
from burnish.build.clustering import machines
from burnish.build.hardware import check_memory
from burnish.build.inputs import Inputs
from burnish.build.screening import screened, with_room_to_think
from burnish.build.supervised import evaluate_supervised
from burnish.config.schema import Config
from burnish.core.records import Metrics
from burnish.report.display import Display, describe_scores
from burnish.report.findings import TRAINED_ON
from burnish.runtime.threads import Compute, Stop


def run_evaluation(config: Config, inputs: Inputs, display: Display, trained_on: int) -> Metrics:
    """`trained_on` is how many of the tasks the model is known to have been trained on."""
    files, renderer = open_model(config, learns=False)
    config, inputs, stop = with_room_to_think(config, renderer), screened(config, inputs, files, renderer), Stop()
    with ExitStack() as stack:
        config, spawn = stack.enter_context(machines(config, display, partial(check_memory, files=files), False))
        # Other machines are likelier to see this folder than the system's own temporary one.
        elsewhere = config.sampler.kind != "embedded" or config.sampler.fp8 != "off"
        handover = stack.enter_context(tempfile.TemporaryDirectory(prefix=".handover", dir="." if elsewhere else None))
        site = Site(files, renderer, Compute(), display, stack, spawn, Path(handover).absolute())
        if config.supervised:
            scores = evaluate_supervised(config, inputs, site, stop)
        else:
            actor = load_actor(config, inputs, site, learns_here=False)
            actor.bound_cache(config)
            with stop.on_signals():
                scores = site.compute.run(stop.race(_evaluate(actor, site, elsewhere)), when_stalled=stop.check)
    scores |= {TRAINED_ON: trained_on} if trained_on else {}
    display.say("reward " * ("reward" in scores) + describe_scores(scores))
    display.by_domain(scores)
    for name, value in scores.items():
        if value and (name in ("margin", "truncated", "failed") or "/" in name) and not name.startswith("domain/"):
            display.say(f"{name} {value:.3g}")
    return scores


async def _evaluate(actor: Actor, site: Site, hand_over: bool) -> Metrics:
    if hand_over:
        network = await site.compute(site.files.load_network, torch.device("cpu"))
        await actor.sampler.update_weights({name: weight.detach() for name, weight in network.named_parameters()}, 0)
        del network
    assert actor.evaluation is not None
    return (await actor.evaluation())[0]
