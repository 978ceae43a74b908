"""These tasks are two-digit additions. They need only the standard library, so a benchmark's peer can load them."""

import hashlib
import re
from typing import Any

HELD_OUT = 200
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def train_tasks() -> list[dict[str, Any]]:
    """Return a task for every pair of numbers that is not held out in either order."""
    return [_task(a, b) for low, high in _pairs()[HELD_OUT:] for a, b in sorted({(low, high), (high, low)})]


def test_tasks() -> list[dict[str, Any]]:
    return [_task(*pair[:: 1 if index % 2 else -1]) for index, pair in enumerate(_pairs()[:HELD_OUT])]


def correct(reply: str, task: dict[str, Any]) -> float:
    """Return 1 if the last number in the reply is the task's answer, and otherwise 0."""
    numbers = _NUMBER.findall(reply)
    return float(bool(numbers) and float(numbers[-1].replace(",", "")) == float(task["answer"]))


def _pairs() -> list[tuple[int, int]]:
    """Return the unordered pairs, shuffled by a hash so that the order is the same in every version of Python."""
    pairs = [(low, high) for low in range(10, 100) for high in range(low, 100)]
    return sorted(pairs, key=lambda pair: hashlib.sha256(repr(pair).encode()).digest())


def _task(a: int, b: int) -> dict[str, Any]:
    return {"prompt": f"What is {a} + {b}?", "answer": a + b}
