"""A reasoning-gym data set as a game of one turn."""

import inspect
import json
import re
import sys
from functools import cache
from typing import Any

from burnish.core.extras import need
from burnish.envs.game import last_match

FUNCTIONS = set("sin cos tan cot sec csc asin acos atan exp log ln sqrt pi Abs Integral".split())  # noqa: SIM905


class Question:
    def __init__(self, questions: Any) -> None:
        self._questions = questions

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._entry = self._questions[seed % len(self._questions)]
        return self._entry["question"], {"success": False}

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, Any]]:
        answer = last_match("<answer>(.*?)</answer>", reply) or reply.strip()
        refused = _evaluates(type(self._questions).__module__) and _could_run(answer)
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


@cache
def _evaluates(module: str) -> bool:
    """Some of reasoning-gym's graders hand the answer to Python's eval, directly or through SymPy."""
    source = inspect.getsource(sys.modules[module]) if module.startswith("reasoning_gym.") else ""
    return re.search(r"\beval\(answer|parse_expr\(|sympify\(", source) is not None


def _could_run(answer: str) -> bool:
    """Whether it could call anything but a function of mathematics, or raise a number to a tower of powers."""
    names = {name for name in re.findall(r"[^\W\d]\w*", answer) if len(name) > 1}
    calls = "(" in answer and (not names <= FUNCTIONS or re.search("['\"]", answer) is not None)
    return calls or re.search(r"\d[\s)]*\*\*[\s(]*(\d{4}|\d+[\s)]*\*\*)", answer) is not None
