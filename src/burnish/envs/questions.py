"""A reasoning-gym data set as a game of one turn."""

import inspect
import json
import math
import re
import sys
from functools import cache
from typing import Any

from burnish.core.errors import need
from burnish.envs.game import last_match

FUNCTIONS = set("sin cos tan cot sec csc asin acos atan exp log ln sqrt pi Abs Integral".split())  # noqa: SIM905
LONGEST = 1000  # characters in an answer that is evaluated, and the most that its powers may multiply to


class Question:
    def __init__(self, questions: Any) -> None:
        self._questions = questions

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._entry = self._questions[seed % len(self._questions)]
        return self._entry["question"], {"success": False}

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, Any]]:
        answer = last_match("<answer>(.*?)</answer>", reply) or reply.strip()
        refused = any(map(_evaluates, _graders(self._questions))) and _could_run(answer)
        try:
            score = 0.0 if refused else self._questions.score_answer(answer, self._entry)
        except Exception:  # an answer that its grader cannot read is wrong, unless it cannot read the right one either
            self._questions.score_answer(self._entry["answer"], self._entry)
            score = 0.0
        return "", score, True, {"success": score >= 1}


def is_data_set(value: Any) -> bool:
    return hasattr(value, "score_answer") and not inspect.isclass(value)


def data_set(name: str, arguments: dict[str, Any]) -> Any:
    """Made once, because some load word lists."""
    key = json.dumps([name, arguments], default=repr)
    if key not in _made:
        _made[key] = need("reasoning_gym", "games", "env.reasoning_gym").create_dataset(name, **arguments)
    return _made[key]


_made: dict[str, Any] = {}


def _graders(questions: Any) -> list[str]:
    """The modules that may see an answer. A composite data set hands it on to one of its own."""
    inner = getattr(questions, "datasets", None)
    parts = inner.values() if isinstance(inner, dict) else ()
    return [*(kind.__module__ for kind in type(questions).__mro__), *(name for x in parts for name in _graders(x))]


@cache
def _evaluates(module: str) -> bool:
    """Some of reasoning-gym's graders hand the answer to Python's eval, directly or through SymPy."""
    source = inspect.getsource(sys.modules[module]) if module.startswith("reasoning_gym.") else ""
    return re.search(r"\beval\(answer|parse_expr\(|sympify\(", source) is not None


def _could_run(answer: str) -> bool:
    """Whether it could call anything but a function of mathematics, or make a number or a list too large to hold."""
    names = {name for name in re.findall(r"[^\W\d]\w*", answer) if len(name) > 1}
    if "(" in answer and (not names <= FUNCTIONS or re.search("['\"]", answer)):
        return True
    compact = re.sub(r"\s|\\", "", answer).replace("^", "**")
    repeats = "*" in compact and re.search(r"""[\[\]{},'"]""", compact)
    if repeats or len(answer) > LONGEST or re.search(r"!|<<|[\d.]e[+-]?\d{3}|\bfor\b", f"{compact} {answer}", re.I):
        return True
    # An exponent is a short number or one letter, and those of brackets, which may be nested, multiply.
    powers = re.findall(
        r"(\)?)\*\*(?:(-?\d{1,2}(?![\d.e_])|\(-?\d{1,2}(?:/\d{1,2})?\)|[a-z](?![\w(]))(?!\*\*))?", compact
    )
    nested = (int(digits[0]) for bracket, power in powers if bracket and (digits := re.findall(r"\d+", power)))
    return not all(power for _, power in powers) or math.prod(max(power, 1) for power in nested) > LONGEST
