"""Reading the reward that a user's function returned."""

import math
from collections.abc import Mapping
from typing import Any

from burnish.rewards.trl_adapter import NOT_APPLICABLE

NO_VALUE = "no_value/"


class Unscorable(Exception):
    """The reward is not a usable number. The first argument is the cause, and the second says more."""


def read_rewards(returned: Any, name: str, weights: Mapping[str, float]) -> dict[str, float]:
    """Named finite numbers. A part whose weight is 0 is only logged, so it may be missing."""
    rewards = {}
    for key, value in returned.items() if isinstance(returned, Mapping) else [(name, returned)]:
        try:
            if value is not NOT_APPLICABLE:
                rewards[str(key)] = _number(value)
        except Unscorable:
            if weights.get(str(key), 1):
                raise
    return rewards


def without_values(returned: Any, rewards: Mapping[str, float]) -> dict[str, int]:
    """Return a count for each named reward that a function spoke of and gave no number for."""
    names = map(str, returned) if isinstance(returned, Mapping) else ()
    return {f"{NO_VALUE}{name}": 1 for name in names if name not in rewards}


def total(rewards: Mapping[str, float], weights: Mapping[str, float]) -> float:
    if not rewards:
        raise Unscorable("no_reward", "The reward was an empty dict. Return at least one named number.")
    return _number(sum(weights.get(name, 1) * value for name, value in rewards.items()))


def _number(value: Any) -> float:
    if value is None:
        raise Unscorable("no_reward", 'The reward was None, which means "cannot be scored". Return a number to score.')
    try:
        number = float(None if isinstance(value, str | bytes) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise Unscorable("not_a_number", f"The reward was {value!r:.60}. Return a number or a dict of them.") from None
    if not math.isfinite(number):
        raise Unscorable("not_finite", f"The reward was {number}. Return a finite number.")
    return number
