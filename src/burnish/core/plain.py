"""Users' objects as plain data."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any


def as_list(value: Any) -> list[Any] | None:
    """The items of a user's collection, or None for what would give characters or keys in their place."""
    if hasattr(value, "iterrows"):  # a pandas table, which would give the names of its columns
        return value.to_dict("records")
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else None


def as_json(value: Any) -> Any:
    """A user's value as JSON data. What JSON cannot hold becomes its description, less any memory address."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def survives_json(value: Any) -> bool:
    """Whether it comes back the same from being stored as JSON."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def lookup(layer: Any, name: str) -> Any:
    """The value of a dotted name, or None."""
    for part in name.split("."):
        layer = layer.get(part) if isinstance(layer, dict) else None
    return layer
