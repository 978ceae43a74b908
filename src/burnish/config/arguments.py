"""This module writes a function and its arguments into a run's config, and reads them back.

A built-in's arguments are typed, so all but its `api_key` are written out. Of a user's own arguments only numbers and
booleans are. Any other plain value is kept in the user's state folder, and the config holds a marker that names it.
A marker that cannot be read back stays in the layer, and the run is refused until that value is given again.
"""

import ast
import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from burnish.config.base import Layer
from burnish.config.layers import PARTS, merge, nest
from burnish.core import references
from burnish.core.plain import lookup
from burnish.core.references import PASSED_ON, BuiltIn, is_placeholder, is_reference, placeholder
from burnish.core.settings import NONE
from burnish.runtime.http import is_openai_url
from burnish.store import private

log = logging.getLogger("burnish")
FUNCTIONS = (*PARTS, "objective", "estimator")
ARGUMENT_TABLES = ("loss.args", "advantage.args")  # These hold the arguments of loss.objective and advantage.estimator.
ENGINE_ARGUMENTS = "sampler.args"
SECRET_FIELD = "api_key"
_NULL, _SECRET, _LOST = "<python None>", "<key, not stored>", "<text, not stored>"
_PRIVATE = re.compile(rf"<private ([0-9a-f]{{{private.NAME_LENGTH}}})>")


def as_tables(part: Any) -> Any:
    """Return a setting with each built-in object in it as a name, or as a table of its name and arguments."""
    if isinstance(part, list):
        return list(map(as_tables, part))
    table = part if isinstance(part, dict) else {"name": part}
    if isinstance(built_in := table.get("name"), BuiltIn):
        table = {"name": built_in.name} | built_in.arguments() | table | {"name": built_in.name}
    return table["name"] if list(table) == ["name"] else table


def written(part: Any, kind: str) -> Any:
    """Return a setting that holds functions as it is written in the config of a run of this kind."""
    part = as_tables(part)
    if isinstance(part, list):
        return [written(each, kind) for each in part]
    if not isinstance(part, dict):
        return _typed(part)
    typed, table = _is_typed(part, kind), {}
    for key, value in part.items():
        if key in ("name", "label"):
            table[key] = _typed(value)
        else:
            table[key] = _field(key, value, part) if typed else _own(value)
    return table


def written_table(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a user's own function as they are written in a config."""
    return {str(key): _own(value) for key, value in arguments.items()}


def written_text(text: str) -> str:
    """Return text that is handed to someone else's program as it is written in a config."""
    return text and _own(text)


def read_back(layer: Layer, stored: bool = False) -> Layer:
    """Return a layer with the value of each marker in its place, wherever this user has that value.

    Format 1 wrote None as "none". So in a `stored` config, that text could stand for either, and counts as lost.
    """
    kind, domains = str(layer.get("kind", "language")), layer.get("domains")
    read = partial(_read_part, kind=kind, stored=stored)
    layer = _with_parts(layer, read)
    if isinstance(domains, dict):
        layer["domains"] = {name: _with_parts(own, read) for name, own in domains.items()}
    for name in ARGUMENT_TABLES:
        if isinstance(table := lookup(layer, name), dict):
            layer = merge(layer, nest(name, _read_value(table)))
    if isinstance(text := lookup(layer, ENGINE_ARGUMENTS), str):
        layer = merge(layer, nest(ENGINE_ARGUMENTS, _read_value(text)))
    return layer


def is_withheld(value: Any) -> bool:
    """Return whether a value is a marker, which stands for something that the config does not hold."""
    is_marker = isinstance(value, str) and (value in (_SECRET, _LOST) or _PRIVATE.fullmatch(value) is not None)
    return is_marker or is_placeholder(value)


def withheld(name: str, value: Any) -> Iterator[str]:
    """Yield the dotted name of each marker in a setting. A function in a list is numbered, as in reward[1].key."""
    if is_withheld(value):
        yield name.removesuffix(".name")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from withheld(f"{name}.{key}", item)
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from withheld(f"{name}[{number}]" if isinstance(item, dict) else name, item)


def functions_differ(was: Any, now: Any) -> bool:
    """Return whether a setting is known to hold other functions or arguments than the stored one.

    Where a function lies does not count, and neither does a built-in's key.
    """
    was, now = ([as_tables(part) for part in (each if isinstance(each, list) else [each])] for each in (was, now))
    return values_differ(*([_comparable(part) for part in each] for each in (was, now)))


def values_differ(was: Any, now: Any) -> bool:
    """Return whether a value is known to differ from the stored one. Nothing is known of what was withheld."""
    if is_withheld(was):
        return False
    if isinstance(was, dict) and isinstance(now, dict):
        return was.keys() != now.keys() or any(values_differ(was[key], now[key]) for key in was)
    if isinstance(was, list | tuple) and isinstance(now, list | tuple):
        return len(was) != len(now) or any(map(values_differ, was, now))
    if isinstance(was, int | float) and isinstance(now, int | float):
        return was != now and repr(was) != repr(now)  # NaN is unequal to itself.
    return not isinstance(now, type(was)) or bool(was != now)


def _comparable(part: Any) -> dict[str, Any]:
    table = dict(part) if isinstance(part, dict) else {"name": part}
    function = table["name"]
    if isinstance(function, str) and is_reference(function):
        table["name"] = ["own", re.split(r"[:.]", function)[-1]]
    elif callable(function) or is_placeholder(function):
        table["name"] = ["own", _typed(function).removeprefix("<python ").removesuffix(">")]
    else:
        table.pop(SECRET_FIELD, None)
    return table


def _is_typed(table: dict[str, Any], kind: str) -> bool:
    """Return whether a table is a built-in's. In a control run, a name is that of someone else's environment."""
    return kind != "control" and "name" in table and references.is_built_in(table)


def _field(name: str, value: Any, table: dict[str, Any]) -> Any:
    if value is None:
        return _NULL
    if name == SECRET_FIELD:
        return _SECRET
    if name in PASSED_ON:
        return written_table(value) if isinstance(value, dict) else _own(value)
    if name == "url" and ("?" in str(value) or table["name"] == "mcp"):  # Hosted servers put a key in the address.
        return _own(value)
    if name == "path" and isinstance(value, list) and not all(map(references.names_file, value)):
        return placeholder(value)  # These are the documents themselves.
    return _typed(value)


def _typed(value: Any) -> Any:
    """Return a value that is checked against a type when it is read, so that a list will do for a tuple."""
    if isinstance(value, dict):
        return {str(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_typed, value))
    if value is None:
        return _NULL
    return value if isinstance(value, str | int | float) else placeholder(value)


def _own(value: Any) -> Any:
    if value is None:
        return _NULL
    if _is_numeric(value) or is_withheld(value):
        return value
    if not _is_literal(value):
        return placeholder(value)
    if name := private.keep(repr(value)):
        return f"<private {name}>"
    _warn_of_state_folder(str(private.private_folder()))
    return _LOST


@cache
def _warn_of_state_folder(folder: str) -> None:
    log.warning("%s cannot be written, so a resume will ask for text arguments again. Set XDG_STATE_HOME.", folder)


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if type(value) is list else type(value) in (bool, int, float)


def _is_literal(value: Any) -> bool:
    """Return whether `ast.literal_eval` gives this very value back from its repr. No subclass comes back."""
    if type(value) is dict:
        return all(map(_is_literal, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(_is_literal, value))
    if type(value) is float:
        return abs(value) < float("inf")
    return value is None or type(value) in (str, bytes, int, bool)


def _with_parts(section: Any, read: Callable[[Any], Any]) -> Any:
    if not isinstance(section, dict):
        return section
    return {name: read(value) if name in PARTS else value for name, value in section.items()}


def _read_part(part: Any, kind: str, stored: bool) -> Any:
    if isinstance(part, list):
        return [_read_part(each, kind, stored) for each in part]
    if not isinstance(part, dict):
        return part
    typed, table = _is_typed(part, kind), {}
    for key, value in part.items():
        untyped = key in PASSED_ON if typed else key not in ("name", "label")
        table[key] = _read_value(value, none_is_lost=stored and untyped)
    if table.get(SECRET_FIELD) == _SECRET and _has_key_variable(table):
        del table[SECRET_FIELD]
    return table


def _read_value(value: Any, none_is_lost: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _read_value(item, none_is_lost) for key, item in value.items()}
    if isinstance(value, list):
        return [_read_value(item, none_is_lost) for item in value]
    if value == _NULL:
        return None
    if value == NONE and none_is_lost:
        return _LOST
    marker = _PRIVATE.fullmatch(value) if isinstance(value, str) else None
    try:
        return ast.literal_eval(text) if marker and (text := private.fetch(marker[1])) else value
    except (SyntaxError, ValueError):  # The file is damaged.
        return value


def _has_key_variable(table: dict[str, Any]) -> bool:
    """Return whether a built-in that is not given its key will find one in the environment."""
    at_openai = table.get("name") == "judge" and is_openai_url(str(table.get("url")))
    return bool(os.environ.get(str(table.get("api_key_env") or ("OPENAI_API_KEY" if at_openai else ""))))
