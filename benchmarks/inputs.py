"""How fast tasks load and the math reward grades: `python -m benchmarks.inputs rows | math FILE`."""

import argparse
import asyncio
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.prompts import word_problem

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Ends itself at its first reply, with the memory that it held before the model loaded.
START = """
import os, resource, sys, burnish, burnish.language.commands
from burnish.language.inputs import load_inputs
def loaded(*arguments, **keywords):
    inputs = load_inputs(*arguments, **keywords)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000, flush=True)
    return inputs
burnish.language.commands.load_inputs = loaded
burnish.train(model=sys.argv[1], tasks=sys.argv[2], out=sys.argv[3], quiet=True, rollout={"groups": 1, "max_tokens": 1},
              reward=["math", lambda reply, task: os._exit(0)])
"""


def write(path: Path, count: int) -> None:
    texts = [word_problem(index) for index in range(100)]

    def rows(numbers: range) -> Iterator[dict[str, str]]:
        return ({"question": f"{number}. {texts[number % 100]}", "answer": str(number)} for number in numbers)

    if path.suffix == ".parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(path, pyarrow.Table.from_pylist(list(rows(range(1)))).schema) as file:
            for start in range(0, count, 10_000):
                file.write(pyarrow.Table.from_pylist(list(rows(range(start, start + 10_000)))))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            (writer := csv.DictWriter(file, ["question", "answer"])).writeheader()
            writer.writerows(rows(range(count)))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(range(count)))


def time_loading() -> None:
    print("file        rows  seconds to the first reply  MB before the model loads")
    for suffix in ("jsonl", "csv", "parquet"):
        for count in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"tasks.{suffix}")
                maker = f"from benchmarks.inputs import *; write(Path({str(path)!r}), {count})"
                subprocess.run([sys.executable, "-c", maker], check=True)  # a child inherits its parent's peak
                began = time.perf_counter()
                memory = subprocess.check_output([sys.executable, "-c", START, MODEL, path, f"{folder}/run"], text=True)
                print(f"{suffix:8}{count:9,}{time.perf_counter() - began:27.1f}{memory.strip():>27}", flush=True)


def time_grading(solutions: Path) -> None:
    import math_verify

    from burnish import rewards

    rows = map(json.loads, solutions.read_text(encoding="utf-8").splitlines())
    cases = [(row["ground_truth"], each) for row in rows for each in row.values() if isinstance(each, dict)]

    async def ours() -> list[float]:
        return await asyncio.gather(*(rewards.math(each["solution"], {"answer": answer}) for answer, each in cases))

    def theirs() -> list[bool]:  # given only the answer's last word, which suits it best
        parse = math_verify.parse
        return [math_verify.verify(parse(answer.split()[-1]), parse(each["solution"])) for answer, each in cases]

    for name, grade in (("burnish", lambda: asyncio.run(ours())), ("math-verify", theirs)):
        began, scores = time.perf_counter(), grade()
        agreed = sum(score == each["is_correct"] for score, (_, each) in zip(scores, cases, strict=True))
        print(f"{name:12}{agreed} of {len(cases)} labels, {len(cases) / (time.perf_counter() - began):,.0f} a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="what", required=True)
    commands.add_parser("rows")
    commands.add_parser("math").add_argument("solutions", type=Path, help="GSM8K's file of model solutions")
    given = parser.parse_args()
    time_loading() if given.what == "rows" else time_grading(given.solutions)
