"""Time to a reward of 475 on CartPole-v1: `python -m benchmarks.control`. It needs stable-baselines3.

The `cartpole` recipe meets Stable-Baselines3's PPO with the RL Zoo's tuned settings. Each trial is a fresh process on
one thread, and the two take turns. The clock starts at the process's launch, so it counts imports and, for burnish, the
first evaluation and the run folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

WINDOW = 32  # no step of the recipe has fewer episodes
Note = Callable[[str, int], None]  # a rule was met, after so many steps of the environment


def train_burnish(seed: int, goal: float, note: Note) -> None:
    import burnish
    import burnish.control.commands  # so that its imports are not counted as training

    note("imported", 0)
    counts = []

    def on_step(metrics: dict[str, Any]) -> bool:
        counts.append(metrics["env_steps"])
        if metrics["reward"] >= goal:
            note("one batch", sum(counts))
            note(f"{WINDOW} episodes", sum(counts))
        return metrics["reward"] >= goal

    with tempfile.TemporaryDirectory() as folder:
        burnish.train("cartpole", seed=seed, out=folder, quiet=True, on_step=on_step)


def train_sb3(seed: int, goal: float, note: Note) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    note("imported", 0)
    returns: list[float] = []

    class StepWarnings(BaseCallback):
        first = 0  # of the episodes that ended in this batch

        def _on_step(self) -> bool:
            returns.extend(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
            if done := len(returns) >= WINDOW and fmean(returns[-WINDOW:]) >= goal:
                note("one batch", self.num_timesteps)
                note(f"{WINDOW} episodes", self.num_timesteps)
            return not done

        def _on_rollout_end(self) -> None:
            if returns[self.first :] and fmean(returns[self.first :]) >= goal:
                note("one batch", self.num_timesteps)
            self.first = len(returns)

    tuned = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20, "ent_coef": 0.0}
    falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    envs = make_vec_env("CartPole-v1", 8, seed=seed)
    PPO("MlpPolicy", envs, seed=seed, device="cpu", **tuned, **falling).learn(100_000, StepWarnings())


TRAINERS = {"burnish": train_burnish, "sb3": train_sb3}


def trial(name: str, seed: int, goal: float) -> dict[str, dict[str, float]]:
    """For each rule, when it was first met."""
    command = [sys.executable, "-m", "benchmarks.control", "--child", name, "--seeds", str(seed), "--goal", str(goal)]
    began = time.time()
    lines = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True).splitlines()
    return {row["rule"]: row | {"wall": row["clock"] - began} for row in map(json.loads, reversed(lines))}


def note(rule: str, steps: int) -> None:
    print(json.dumps({"rule": rule, "steps": steps, "clock": time.time(), "cpu": time.process_time()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--goal", type=float, default=475)
    parser.add_argument("--child", choices=TRAINERS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        return TRAINERS[given.child](given.seeds[0], given.goal, note)
    walls: dict[tuple[str, str], list[float]] = {}
    print("| Trainer | Seed | Mean over | Environment steps | Seconds | Less imports | Processor seconds |")
    print("|---" * 7 + "|")
    for seed in given.seeds:
        for name in TRAINERS:
            met = trial(name, seed, given.goal)
            for rule in ("one batch", f"{WINDOW} episodes"):
                row = met.get(rule) or dict.fromkeys(("steps", "wall", "cpu"), float("inf"))
                walls.setdefault((rule, name), []).append(row["wall"])
                times = row["wall"], row["wall"] - met["imported"]["wall"], row["cpu"]
                print(f"| {name} | {seed} | {rule} | {row['steps']:,} |", *(f"{x:.1f} |" for x in times), flush=True)
    for (rule, name), seconds in sorted(walls.items()):
        print(f"Median of {name}, by {rule}: {median(seconds):.1f} s")


if __name__ == "__main__":
    main()
