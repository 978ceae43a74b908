"""Wiring an evaluation with no training."""

from burnish.build.actor import acting, open_model
from burnish.build.hardware import check_memory, choose_hardware, using_hardware
from burnish.build.inputs import Inputs
from burnish.config.schema import Config
from burnish.core.records import Metrics
from burnish.core.threads import Compute, Stop
from burnish.display.display import Display, describe_scores


def run_evaluation(config: Config, inputs: Inputs, display: Display) -> Metrics:
    files, codec = open_model(config, inputs)
    config, compute, stop = choose_hardware(config, display), Compute(), Stop()
    check_memory(config, files)
    with using_hardware(config), acting(config, inputs, files, codec, compute, display) as actor, stop.on_signals():
        assert actor.evaluation is not None
        scores, _ = compute.run(stop.race(actor.evaluation()), when_stalled=stop.check)
    display.say(f"reward {describe_scores(scores)}")
    display.by_domain(scores)
    for name, value in scores.items():
        if value and (name in ("truncated", "failed") or "/" in name) and not name.startswith("domain/"):
            display.say(f"{name} {value:.3g}")
    return scores
