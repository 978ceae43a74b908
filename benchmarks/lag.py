"""Steps a second with slow rewards, synchronous and at a lag. A reply is scored in 0.2 s, or one in five in 4 s."""

import argparse
import asyncio
import random
import tempfile

import burnish
from burnish.recipes.arithmetic import correct


def seconds(lag: int, arguments: argparse.Namespace) -> float:
    delays = random.Random(0)

    async def slowly(reply: str, task: dict) -> float:
        await asyncio.sleep(4 if delays.random() < 0.2 else 0.2)
        return correct(reply, task) + len(reply) / 1000  # so that no group is spared its backward pass

    rollout = {name: getattr(arguments, name) for name in ("groups", "group_size", "spares", "max_tokens")}
    with tempfile.TemporaryDirectory() as out:
        run = burnish.train(
            "arithmetic",
            model=arguments.model,
            reward=slowly,
            steps=arguments.steps,
            rollout=rollout | {"max_lag": lag},
            eval={"tasks": None},
            checkpoint={"every": 0},
            out=out,
            quiet=True,
        )
        steps = run.metrics()
    total, learning = (sum(row[name] for row in steps) for name in ("seconds", "seconds/learning"))
    oldest = max(row["lag"] for row in steps)
    print(
        f"lag {lag}: {total:.1f} s, of which learning {learning:.1f}; the oldest token's age was {oldest}", flush=True
    )
    return total


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lag", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"lag": 4, "steps": 20, "groups": 2, "group-size": 8, "spares": 0, "max-tokens": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    ratio = seconds(0, arguments) / seconds(arguments.lag, arguments)
    print(f"Lag {arguments.lag} is {ratio:.2f} times as fast as lag 0.")


if __name__ == "__main__":
    main()
