"""This module turns a scoring function that was written for verl into a reward."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from burnish.chat.messages import Reply
from burnish.core.errors import BurnishError
from burnish.core.records import Task
from burnish.rewards.base import answer_of
from burnish.runtime import threads
from burnish.runtime.threads import Threads, call_user, name_of

GIVEN = ("data_source", "solution_str", "ground_truth", "extra_info")


def is_for_verl(function: Callable[..., Any]) -> bool:
    """Return whether a function takes `solution_str` and `ground_truth`, as verl's scoring functions do."""
    try:
        return {"solution_str", "ground_truth"} <= inspect.signature(function).parameters.keys()
    except (TypeError, ValueError):
        return False


def from_verl(
    setting: str,
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    pool: Threads | None,
    answer_is_named: bool,
) -> Callable[[Reply, Task], Any]:
    """Return a reward that calls a function as verl does, with `arguments` of its own.

    `answer_is_named` says that data.columns names the answer, which then takes the place of verl's own column.
    """
    signature, name = inspect.signature(function), name_of(function)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    taken = [each for each in GIVEN if (takes_any or each in signature.parameters) and each not in arguments]
    try:
        signature.bind(**dict.fromkeys([*taken, *arguments]))
    except TypeError as error:
        raise BurnishError(
            f"{setting}: {name} is called as verl calls it, with {', '.join([*taken, *arguments])}, but that fails "
            f"({error}). Give it each argument of its own, and no other, as in --{setting}.NAME VALUE."
        ) from None

    async def reward(reply: Reply, task: Task) -> Any:
        own = None if answer_is_named else task.get("reward_model")
        truth = own["ground_truth"] if isinstance(own, Mapping) and "ground_truth" in own else answer_of(task, name)
        values = task.get("data_source"), reply.whole, truth, task.get("extra_info") or {}
        keywords = {key: value for key, value in zip(GIVEN, values, strict=True) if key in taken}
        returned = await call_user(partial(function, **keywords, **arguments), threads=pool)
        return _score_in(returned, name) if isinstance(returned, Mapping) else returned

    reward.__name__ = name
    return reward


def _score_in(returned: Mapping[str, Any], name: str) -> Any:
    """Return a dict's `score`. Its other numbers are only logged, as they are in verl."""
    if "score" not in returned:
        raise BurnishError(f'{name} returned a dict with no "score". Put the reward there, or return a number.')
    for key, value in returned.items():
        value = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy's booleans are not numbers.
        if key != "score" and isinstance(value, numbers.Real) and math.isfinite(value):
            threads.logs.get({})[str(key)] = float(value)
    return returned["score"]
