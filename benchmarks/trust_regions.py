"""Train `arithmetic` on stale samples under each trust region, and print the held-out scores."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import burnish
from burnish.recipes.arithmetic import test_tasks

REGIONS = {
    "none": {"objective": "ratio"},
    "clipping": {"objective": "clip"},
    "kl_mask_threshold": {"objective": "ratio", "kl_mask_threshold": 0.1},
    "IPO": {"objective": "ipo"},
    "DPPO": {"objective": "dppo_tv"},
}


def train(region: str, seed: int, arguments: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as out:
        run = burnish.train(
            "arithmetic",
            loss=REGIONS[region],
            seed=seed,
            steps=arguments.steps,
            rollout={"max_lag": arguments.lag, "groups": arguments.groups},
            optim={"decay_steps": arguments.steps},
            eval={"tasks": None},  # the untrained model is the same for all
            checkpoint={"every": 0},
            threads=arguments.threads,
            out=out,
            quiet=True,
        )
        after = burnish.evaluate(run, eval={"tasks": test_tasks}, quiet=True)["reward"]
        return {"region": region, "seed": seed, "after": after, "metrics": run.metrics()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trust_regions", description=__doc__)
    parser.add_argument("record", type=Path, help="a JSONL file for the runs; those that it holds are not repeated")
    for name, default in {"lag": 4, "seeds": 3, "steps": 24, "groups": 4, "threads": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    arguments.record.touch()

    def runs() -> list[dict]:
        return [json.loads(line) for line in arguments.record.read_text().splitlines()]

    for seed in range(arguments.seeds):
        for region in REGIONS:
            if not any((run["region"], run["seed"]) == (region, seed) for run in runs()):
                result = train(region, seed, arguments)
                with arguments.record.open("a") as file:
                    print(json.dumps(result), file=file)
    for region in REGIONS:
        own = [run for run in runs() if run["region"] == region]
        steps = [row for run in own for row in run["metrics"]]
        held = fmean(row.get("clipped", 0) + sum(v for k, v in row.items() if k.startswith("masked/")) for row in steps)
        scores = ", ".join(f"{run['after']:.1%}" for run in own)
        print(f"{region:18} {scores}  mean {fmean(run['after'] for run in own):.1%}  held back {held:.1%}")


if __name__ == "__main__":
    main()
