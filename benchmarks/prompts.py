"""Prompts for the throughput workloads. The generated ones are sized for SmolLM2's tokenizer and chat template."""

import json
import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.records import BenchmarkError

NAMES = ("Ada", "Ben", "Carla", "Dev", "Elena", "Farid", "Grace", "Hugo", "Iris", "Jonas", "Kim", "Leo")
GOODS = ("apples", "books", "candles", "eggs", "hats", "lamps", "maps", "pens", "plates", "shirts", "stamps", "toys")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
LEDGER_ENTRIES = 33


def read_rows(path: Path, count: int, fields: str, shape: Callable[[dict[str, Any]], Any]) -> list[Any]:
    """The first `count` rows of a JSONL file that `shape` makes something of."""
    try:
        lines = [line for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
        rows = list(islice(filter(None, (shape(json.loads(line)) for line in lines)), count))
    except OSError as error:
        raise BenchmarkError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise BenchmarkError(f"each line of {path} must be a JSON object with {fields} ({error!r})") from error
    if len(rows) < count:
        raise BenchmarkError(f"{path} has {len(rows)} questions, but these steps need {count}")
    return rows


def read_questions(path: Path, count: int) -> list[str]:
    return read_rows(path, count, 'a "question"', lambda row: row["question"])


def word_problem(index: int) -> str:
    """About 90 tokens once rendered, and easy enough that some replies end before the limit, as on GSM8K."""
    rng = random.Random(index)
    name, goods, (first, second) = NAMES[index % len(NAMES)], rng.choice(GOODS), rng.sample(DAYS, 2)
    return (
        f"{name} runs a stall at the market and starts the week with {rng.randint(60, 99)} {goods}. On {first} a "
        f"neighbour buys {rng.randint(10, 25)} of them, and on {second} a visitor from the next town buys another "
        f"{rng.randint(10, 25)}. How many {goods} does {name} have left at the end of the week?"
    )


def ledger_question(index: int) -> str:
    """About 512 tokens once rendered. The opening name varies, so prompts share little but the chat template."""
    rng = random.Random(index)
    entries = " ".join(
        f"On {rng.choice(DAYS)}, {rng.choice(NAMES)} bought {rng.randint(10, 99)} {rng.choice(GOODS)} "
        f"for ${rng.randint(10, 99)}."
        for _ in range(LEDGER_ENTRIES)
    )
    return f"{NAMES[index % len(NAMES)]} keeps a shop. {entries} Describe in detail what the customers bought."
