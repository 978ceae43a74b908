"""These functions turn users' objects into plain data."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any


def as_list(value: Any) -> list[Any] | None:
    """Return a collection's items as a list, or None for a string, a mapping or a value that is not iterable."""
    if hasattr(value, "iterrows"):  # Iterating over a pandas table would give the names of its columns.
        return value.to_dict("records")
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else None


def as_json(value: Any) -> Any:
    """Return a value as JSON data. Anything that JSON cannot hold becomes its `str`, without memory addresses."""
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
    """Return whether a value is unchanged by a round trip through JSON."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def lookup(layer: Any, name: str) -> Any:
    """Return the value at a dotted name in nested dicts, or None if there is no such value."""
    for part in name.split("."):
        layer = layer.get(part) if isinstance(layer, dict) else None
    return layer
