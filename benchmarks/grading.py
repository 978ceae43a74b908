"""How often the math reward agrees with MATH-500 and GSM8K: `python -m benchmarks.grading math500 | gsm8k FILE`."""

import argparse
import asyncio
import json
import time
from pathlib import Path
from typing import Any

import psutil

from burnish import rewards

Case = tuple[str, dict[str, Any], bool]  # a reply, its task, and whether it is right


def math500(rows: list[dict[str, Any]]) -> dict[str, list[Case]]:
    def task(row: dict[str, Any], answer: str) -> dict[str, Any]:
        return {"problem": row["problem"], "answer": answer}

    neighbours = zip(rows, rows[1:] + rows[:1], strict=True)
    return {
        "solutions against their answers": [(row["solution"], task(row, row["answer"]), True) for row in rows],
        "solutions against themselves": [(row["solution"], task(row, row["solution"]), True) for row in rows],
        "answers against their solutions": [
            (rf"\boxed{{{row['answer']}}}", task(row, row["solution"]), True) for row in rows
        ],
        "solutions against the next answer": [
            (row["solution"], task(row, other["answer"]), False)
            for row, other in neighbours
            if row["answer"] != other["answer"]
        ],
    }


def gsm8k(rows: list[dict[str, Any]]) -> dict[str, list[Case]]:
    return {
        "labelled solutions": [
            (each["solution"], {"question": row["question"], "answer": row["ground_truth"]}, each["is_correct"])
            for row in rows
            for each in row.values()
            if isinstance(each, dict)
        ]
    }


def processor_seconds() -> float:
    """Return the time that this process and the grader's own processes have used."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:4]) for child in children)


async def grade(sets: dict[str, list[Case]]) -> None:
    await rewards.math(r"\boxed{\sqrt{4}}", {"answer": 2})  # starts the process that compares formulas
    for name, cases in sets.items():
        began = processor_seconds()
        agreed = sum([await rewards.math(reply, task) == right for reply, task, right in cases])
        print(f"{name:36}{agreed} of {len(cases)} as due, in {processor_seconds() - began:.2f} s of processor time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["math500", "gsm8k"])
    parser.add_argument("file", type=Path, help="MATH-500's test.jsonl, or GSM8K's file of model solutions")
    given = parser.parse_args()
    rows = [json.loads(line) for line in given.file.read_text(encoding="utf-8").splitlines()]
    asyncio.run(grade(math500(rows) if given.set == "math500" else gsm8k(rows)))
