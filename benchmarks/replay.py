"""The tokens that a bf16 mixture's learner routes unlike its sampler, and the drift, with and without replay."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import burnish
from burnish.core.records import Episode
from burnish.core.targets import sampled_targets
from burnish.core.tree import pack, with_routes

TOPICS = ("tides", "prime numbers", "bread", "volcanoes", "chess", "vaccines", "rainbows", "inflation")


@torch.no_grad()
def compare(policy: Any, episodes: Sequence[Episode], replays: bool) -> dict[str, float]:
    """Run a fast-tier policy over some episodes, and compare what its experts receive with each call's own report."""
    targets, received = with_routes(sampled_targets(episodes)), []
    batch = pack(targets if replays else replace(targets, routes=None))
    experts = [module for module in policy.network.modules() if type(module).__name__.endswith("Experts")]
    hooks = [module.register_forward_pre_hook(lambda _, args: received.append(args[1])) for module in experts]
    drift = np.abs(policy(batch).logp.cpu().numpy() - targets.sampler_logp)
    for hook in hooks:
        hook.remove()
    used = torch.stack(received, 1).cpu().numpy()[np.concatenate(batch.tree.paths)]
    reported = np.concatenate([piece for call in targets.calls if call.routes for piece in call.routes.pieces])
    differs = (np.sort(used) != np.sort(reported)).any(-1)  # [tokens, layers]
    shares = {"tokens": len(differs), "tokens_rerouted": differs.any(1).mean(), "choices_rerouted": differs.mean()}
    return shares | {"drift": drift.mean(), "largest_drift": drift.max()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompts", type=int, default=2, choices=range(1, len(TOPICS) + 1))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--fp8", default="off", choices=["off", "tensor", "block"], help="sample from rounded weights")
    parser.add_argument("--time", action="store_true", help="also time a rollout and a backward pass, on and off")
    arguments = parser.parse_args()
    tasks = [{"prompt": f"Tell me a story about {topic}."} for topic in TOPICS[: arguments.prompts]]
    settings: dict[str, Any] = {
        "precision": "bf16",
        "lora": {"rank": 1, "experts": False},  # so that the weights are held once, with no optimiser to speak of
        "sampler": {"fp8": arguments.fp8},
        "rollout": {"group_size": 4, "max_tokens": arguments.tokens},
    }
    for replay in (True, False) if arguments.time else (True,):
        with burnish.Trainer(arguments.model, experts={"replay": replay}, **settings) as trainer:
            began = time.perf_counter()
            groups = trainer.rollout(tasks, reward=lambda reply, task: len(reply) % 7)
            sampled = time.perf_counter()
            if arguments.time:
                trainer.forward_backward(groups)
                print(
                    f"replay={replay}: rollout {sampled - began:.1f} s, gradient {time.perf_counter() - sampled:.1f} s"
                )
            for replays in (True, False) if replay else ():
                found = compare(trainer.policy, [each for group in groups for each in group.episodes], replays)
                print("with replay:" if replays else "without:", ", ".join(f"{k} {v:.3g}" for k, v in found.items()))


if __name__ == "__main__":
    main()
