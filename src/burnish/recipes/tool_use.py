"""These tasks are questions that a small model can answer only with a tool. Each opens with a worked example."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

Rows = Iterator[dict[str, Any]]
_SYLLABLES = ("bal", "dren", "fos", "grum", "kel", "mor", "nab", "plin", "quor", "sarn", "tev", "vul", "wex", "zim")
_ENDINGS = ("bury", "dale", "ford", "gate", "holm", "mere", "port", "wick")
_FACTS = {  # Each question maps to the sentence that answers it, and the range of the answer.
    "When was {} founded?": ("{} was founded in {}.", range(1100, 1900)),
    "How many houses does {} have?": ("{} has {} houses.", range(200, 1000)),
    "How tall is the tower of {}?": ("The tower of {} is {} metres tall.", range(20, 100)),
}
HELD_OUT_TOWNS = 40


def calculations() -> Rows:
    example = _example("What is 7315 * 482?", "python", {"code": "7315 * 482"}, "3525830", "The answer is 3525830.")
    for number in range(2000):
        if number % 2:
            a, b = _drawn(range(10**3, 10**4), "a", number), _drawn(range(10**2, 10**3), "b", number)
        else:
            a, b = (_drawn(range(10**6, 10**7), side, number) for side in "ab")
        sign, answer = ("*", a * b) if number % 2 else ("+", a + b)
        yield {"prompt": [*example, {"role": "user", "content": f"What is {a} {sign} {b}?"}], "answer": answer}


def towns() -> list[str]:
    """Return the corpus. Each fact is a document, so a query must name both the town and what is asked about it."""
    return [_document(town, question) for town, question in itertools.product(_names(), _FACTS)]


def train_questions() -> Rows:
    return _questions(_names()[1 + HELD_OUT_TOWNS :])


def test_questions() -> Rows:
    """Yield questions about towns that no training question mentions."""
    return _questions(_names()[1 : 1 + HELD_OUT_TOWNS])


def _questions(names: list[str]) -> Rows:
    town, asked = _names()[0], next(iter(_FACTS))
    found, said = f"[1] {_document(town, asked)}", f"The answer is {_fact(town, asked)}."
    example = _example(asked.format(town), "search", {"query": asked.format(town)}, found, said)
    for name, question in itertools.product(names, _FACTS):
        prompt = [*example, {"role": "user", "content": question.format(name)}]
        yield {"prompt": prompt, "answer": _fact(name, question)}


def _example(question: str, tool: str, arguments: dict[str, str], result: str, answer: str) -> list[dict[str, Any]]:
    """Return a worked example. It holds a real tool call, so that it is written in the model's own format."""
    call = {"id": "example00", "type": "function", "function": {"name": tool, "arguments": arguments}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": tool, "content": result},
        {"role": "assistant", "content": answer},
    ]


def _names() -> list[str]:
    pairs = itertools.permutations(_SYLLABLES, 2)
    names = [f"{a}{b}{ending}".title() for (a, b), ending in itertools.product(pairs, _ENDINGS)]
    return sorted(names, key=lambda name: _drawn(range(2**62), name))[:500]


def _document(town: str, question: str) -> str:
    return _FACTS[question][0].format(town, _fact(town, question))


def _fact(town: str, question: str) -> int:
    return _drawn(_FACTS[question][1], town, question)


def _drawn(choices: range, *key: object) -> int:
    """Choose a number by a hash of `key`, so that it is the same in every version of Python."""
    return choices[int.from_bytes(hashlib.sha256(repr(key).encode()).digest()) % len(choices)]
