"""Our side: the public API with its defaults, as a user would call it."""

from pathlib import Path
from typing import Any

import burnish
from benchmarks import child
from benchmarks.records import Job, Result
from benchmarks.rewards import load_function
from burnish.models import policy
from burnish.models.general import GeneralTier

PHASES = ("sampling", "credit", "learning")  # each restarts the GPU's own count


def general_tier(network: Any, dtype: Any) -> tuple[GeneralTier, str]:
    """Stand in for the parity check, with what it chooses for a hybrid that the fast tier does not know."""
    return GeneralTier(network), "the benchmark asks for it"


def measure(job: Job, folder: Path) -> Result:
    if job.general:
        policy.choose_tier = general_tier
    evaluation: dict[str, Any] = {"eval": {"tasks": job.held_out, "every": job.eval_every}} if job.held_out else {}
    run = burnish.train(
        model=job.model,
        tasks=job.tasks,
        reward=load_function(job.reward),
        steps=job.steps,
        seed=job.seed,
        out=str(folder / "run"),
        rollout={"groups": job.groups, "group_size": job.group_size, "max_tokens": job.max_tokens},
        optim={"lr": job.lr},
        max_memory_gb=job.max_memory_gb,
        on_step=lambda metrics: metrics.get("eval_reward", 0.0) >= job.target,
        **evaluation,
    )
    steps = run.metrics()
    return Result(
        seconds=[step["seconds"] for step in steps],
        sampled_tokens=[step["sampled_tokens"] for step in steps],
        unique_tokens=[step["unique_tokens"] for step in steps],
        evals=[(row["step"], row["reward"]) for row in run.evals()],
        peak_rss_bytes=child.peak_rss_bytes(),
        peak_cuda_bytes=child.peak_cuda_bytes()
        and int(max(step[f"memory/{phase}"] for step in steps for phase in PHASES)),
        versions=child.versions("burnish"),
    )


if __name__ == "__main__":
    child.answer(measure)
