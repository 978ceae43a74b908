"""LoRA's memory by the budget's own sum, against what a run of `arithmetic` really holds; and its time for a step.

python -m benchmarks.lora HuggingFaceTB/SmolLM2-360M-Instruct --precision bf16
"""

import argparse
import statistics
import tempfile
import time

import peft  # noqa: F401 (imported before the first look at the memory)
import psutil
import torch

import burnish
import burnish.language.rl
from burnish.kernels.device import measuring
from burnish.kernels.plan import choose_plan, using_plan
from burnish.language.memory import WORKING_BYTES, memory_needs
from burnish.models.files import ModelFiles
from burnish.models.footprint import activation_bytes_per_token, cache_bytes_per_token
from burnish.models.setup import ModelLoader

TOKEN_BUDGET, CACHE_TOKENS = 256, 2048


def resident() -> int:
    """Less mapped files, which give way. A run's heap is never trimmed, so after a step this is its peak so far."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--rank", type=int, default=16, help="0 trains the whole model")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--groups", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options, held, cpu = parser.parse_args(), {}, torch.device("cpu")
    with measuring(cpu, "before", held):
        residents = [resident()]
        time.sleep(0.1)
    with tempfile.TemporaryDirectory() as folder, measuring(cpu, "run", held):
        run = burnish.train(
            model=options.model,
            tasks="burnish.recipes.arithmetic:train_tasks",
            reward=lambda reply, task: float(len(reply)),  # so that every group has a gradient
            steps=options.steps,
            precision=options.precision,
            device="cpu",
            threads=options.threads,
            lora={"rank": options.rank} if options.rank else {},
            loss={"kl": {"coef": 0.01}},
            rollout={"groups": options.groups, "group_size": 8, "max_tokens": 8},
            learner={"token_budget": TOKEN_BUDGET},
            sampler={"cache_tokens": CACHE_TOKENS},
            out=f"{folder}/run",
            quiet=True,
            on_step=lambda _: residents.append(resident()),
        )
        config, metrics = run.config, run.metrics()
    files = ModelFiles.open(options.model)
    plan = choose_plan(config.device, config.precision, config.threads, config.kernels)
    with using_plan(plan):
        policy = ModelLoader(plan, config.lora).load(files)
        budgets = max(TOKEN_BUDGET * activation_bytes_per_token(policy), CACHE_TOKENS * cache_bytes_per_token(policy))
    needs = memory_needs(config, plan, files, {"reference": files}).least
    in_steps = max(value for row in metrics for name, value in row.items() if name.startswith("memory/"))
    for what, size in {
        **needs,
        "the sum that is checked": sum(needs.values()),
        "the sum with the token budgets filled": sum(needs.values()) + max(budgets - WORKING_BYTES, 0),
        "measured: most allocated in a step": in_steps - held["memory/before"],
        "measured: most allocated, with loading and saving": held["memory/run"] - held["memory/before"],
        "measured: growth of the resident set, less mapped files": max(residents) - residents[0],
    }.items():
        print(f"{size / 1e9:6.2f} GB  {what}")
    for phase in sorted(name for name in metrics[0] if name.startswith("seconds")):
        print(f"{statistics.median(row.get(phase, 0) for row in metrics):6.2f} s   {phase}")


if __name__ == "__main__":
    main()
