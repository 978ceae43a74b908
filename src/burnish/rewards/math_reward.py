"""The `math` reward compares plain numbers itself, and sends all other answers to math-verify in `math_worker`."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from burnish.chat.messages import Reply
from burnish.core.errors import BadTask, BurnishError
from burnish.core.records import Task
from burnish.rewards import keys, notation
from burnish.rewards.base import Reward, answer_of, question_of
from burnish.rewards.final_answer import final_answer
from burnish.rewards.marks import boxed, tail
from burnish.rewards.text import says
from burnish.runtime import system
from burnish.runtime.jobs import Workers, cores

_ARITHMETIC = re.compile(r"(?:[-+*/^(){}\d., ]|\\(?:times|cdot|div|[dt]?frac))+")
_UNWORKED = re.compile(r"[\d)}] ?(?:[-+*]|\\times|\\cdot|\\div)|\d \d")
_METRIC = re.compile(r"[kcm]?[mgl](?:\^\{[23]\})?")
_BOUNDS = {  # A bound is an answer only to a question that asks for it.
    "at least ": re.compile(r"(?i)\b(?:minim|smallest|fewest|(?<!at )least)"),
    "at most ": re.compile(r"(?i)\b(?:maxim|largest|greatest|the most)"),
}
_BASE = re.compile(r"(?<![\w\\])\d[\dA-F]*+_\{")
_workers, _per_thread = Workers(min(cores(), 8)), threading.local()


class GraderFailed(BurnishError):
    """GraderFailed means that the math-verify process itself failed, through no fault of an answer."""


class Math(Reward):
    """Give 1 if the reply's final answer is mathematically equal to the task's answer."""

    name = "math"
    timeout: float = Field(default=5.0, gt=0)

    def survey(self, tasks: Iterable[Task]) -> Mapping[str, Any]:
        return keys.survey_keys(tasks)

    def check(self, task: Task) -> None:
        if keys.is_plain_number(answer_of(task, self.name)):
            return
        for key in keys.keys_of(task):
            if key.doubt:
                raise BadTask(key.doubt)
            if key.number is None and _verdict(rf"\boxed{{{key.text}}}", key, {}) is not True:
                raise BadTask(
                    f"no reply could earn 1, since even the answer itself, {key.text!r:.60}, earns 0 in a box. "
                    "Make it a number, a formula or a few words."
                )

    async def score(self, reply: Reply, task: Task) -> float:
        for key in keys.keys_of(task):
            for text in {str(reply), keys.with_decimal_points(reply)} if key.decimal_comma else [reply]:
                verdict = _verdict(text, key, task)
                if isinstance(verdict, list):
                    ordered = key.ordered and not any("=" in value for value in verdict)
                    verdict = await _workers(_compare, key.values, verdict, ordered, self.timeout)
                if verdict:
                    return 1.0
        return 0.0


def _verdict(reply: str, key: keys.Key, task: Task) -> bool | list[str]:
    """Return whether the reply is right, or the values that it offers if only math-verify can tell."""
    if not key.values:
        return _says_words(tail(reply), key.text)
    question = question_of(task)
    for bound, asks in _BOUNDS.items():
        if bound in reply and asks.search(question):
            reply = reply.replace(bound, "")
    values = final_answer(reply, numeric=key.number is not None)
    if key.ordered and len(values) == 1:  # A point such as (1, 2) gives the values of x=1, y=2.
        point = re.fullmatch(r"\(([^()]*)\)", values[0].rpartition("=")[2].strip())
        values = notation.split(point[1]) if point else values
    offered = [_as_compared(value, key, question) for value in values]
    gold, written = notation.squeezed(", ".join(key.values)), notation.squeezed(", ".join(offered))
    if written == gold:
        return True
    if not 0 < len(offered) <= len(key.values) + 20 or not all(offered):
        return False
    if _BASE.search(gold) or _BASE.search(written):  # math-verify would drop a number's base.
        return sorted(map(notation.squeezed, offered)) == sorted(map(notation.squeezed, key.values))
    asked = re.sub(r"[\s{}]", "", question)
    if any(_evades(value, gold, key.number is not None, asked) for value in offered):
        return False
    if key.number is not None and all(numbers := [notation.read_number(value) for value in offered]):
        implied = [scale for name, scale in notation.SCALES.items() if name in asked.lower()]
        return all(each and each.matches(key.number, implied) for each in numbers)
    has_words = any(notation.has_prose(notation.unwrapped(value)) for value in offered)
    if has_words or (key.is_equation and "=" not in written):
        return False  # math-verify would read only a part of such a value.
    return offered


def _says_words(reply: str, words: str) -> bool:
    """Return whether the reply's boxes, or else its marked or last formula, say these words."""

    def plain(text: str) -> str:
        return notation.unwrapped(notation.tidy(text)).replace("$", "").strip()

    def same(text: str) -> bool:
        return notation.squeezed(plain(text)) == notation.squeezed(plain(words)) or says(plain(text), plain(words))

    if boxes := boxed(reply):
        return all(map(same, boxes))
    return same(reply) or same(", ".join(final_answer(reply)))


def _as_compared(value: str, key: keys.Key, question: str) -> str:
    """Return an offered value without what the key lacks: an option's letter, a name, a modulus and a unit."""
    if option := keys.OPTION.fullmatch(value):
        value = option["letter"] if re.fullmatch("[A-J]", key.values[0]) else option["rest"] or value
    if key.number is not None:
        value = re.sub(r"\\pmod ?\{?\d+\}?$", "", value).replace(r"\equiv", "=").strip()
        if (base := re.fullmatch(r"(\d+)_\{(\d+)\}", value)) and re.search(rf"base[- $]*{base[2]}\b", question):
            value = base[1]
    if "=" in value and not any("=" in wanted for wanted in key.values):
        *_, exact, value = (side.strip() for side in value.split("="))
        approximates = re.fullmatch(r"-?\d*\.\d+", value) and re.search(r"[\\/]", key.values[0])
        if approximates and not notation.variables_of(exact):
            value = exact  # Compare the exact side, and not the decimal that approximates it.
    has_variables = key.number is None and notation.variables_of(" ".join(key.values))
    bare, unit = notation.without_unit(value, None if has_variables else keys.variables_asked(question))
    is_another = unit != key.unit and _METRIC.fullmatch(unit) and _METRIC.fullmatch(key.unit)
    return "" if is_another else bare


def _evades(value: str, gold: str, numeric: bool, asked: str) -> bool:
    """Return whether a value is an unfinished sum or the question's own formula. These do not count as answers."""
    bare = re.sub(r"[\s{}]", "", value)
    if bare == re.sub(r"[\s{}]", "", gold):
        return False
    undone = numeric and _ARITHMETIC.fullmatch(value) and _UNWORKED.search(value) and not notation.read_number(value)
    formula = bare in asked and re.search(r"[\w)][-+*/^!(]|\\sqrt", bare)
    return bool(undone or (formula and re.search(rf"(?<![\d.]){re.escape(bare)}(?!\d)", asked)))


def _compare(gold: tuple[str, ...], offered: list[str], ordered: bool, seconds: float) -> bool:
    """Ask math-verify whether the values are right. This runs on a worker thread, and each has its own process."""
    for _ in range(2):  # Try again once, in case something killed the process.
        child: Any = getattr(_per_thread, "child", None) or _start_worker()
        _per_thread.child = child
        with contextlib.suppress(OSError):
            child.stdin.write(json.dumps([gold, offered, ordered, seconds]).encode() + b"\n")
            began = child.stdout.read(1)
            if began not in (b"+", b""):  # The time ran out before the "+" that follows the reading of the key.
                shown = f"{', '.join(gold)!r:.60}"
                raise BadTask(f"The task's own answer, {shown}, cannot be read in {seconds:g} s. Simplify it.")
            if began and (verdict := child.stdout.read(1)):
                return verdict == b"1"
        _per_thread.child = None
        system.end(child)
        child.communicate()
    raise GraderFailed("The process that runs math-verify ended. Check that it can be imported.")


def _start_worker() -> subprocess.Popen[bytes]:
    """Start `math_worker` in a fresh Python, which unlike multiprocessing's never imports the user's script."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    return system.start(
        [sys.executable, "-P", "-m", "burnish.rewards.math_worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
    )
