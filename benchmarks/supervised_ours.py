"""Our side of sft and dpo: the public API with its defaults."""

import json
from pathlib import Path

import burnish
from benchmarks import child
from benchmarks.records import Job, Result


def measure(job: Job, folder: Path) -> Result:
    run = burnish.train(
        model=job.model,
        method=job.method,
        tasks=job.tasks,
        seed=job.seed,
        max_memory_gb=job.max_memory_gb,
        out=str(folder / "run"),
        rollout={"groups": job.groups},
        optim={"lr": job.lr},
    )
    steps = run.metrics()
    seconds = [step["seconds"] for step in steps]
    if job.method == "dpo":
        scored = (run.folder / "reference.jsonl").read_text().splitlines()
        seconds = [own + json.loads(line)["seconds"] for own, line in zip(seconds, scored, strict=True)]
    return Result(
        seconds=seconds,
        sampled_tokens=child.tokens_by_step(job),
        unique_tokens=[step["unique_tokens"] for step in steps],
        evals=[],
        peak_rss_bytes=child.peak_rss_bytes(),
        peak_cuda_bytes=child.peak_cuda_bytes() and int(max(step["memory/learning"] for step in steps)),
        versions=child.versions("burnish"),
    )


if __name__ == "__main__":
    child.answer(measure)
