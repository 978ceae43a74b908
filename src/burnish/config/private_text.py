"""This module lists the text that a run's settings hold, but that its config.toml leaves out because it is private."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from pydantic import SecretStr

from burnish.config import arguments
from burnish.config.base import RunConfig
from burnish.config.layers import is_among, leaves_of

KEY_VARIABLE = "api_key_env"


def private_texts(config: RunConfig) -> set[str]:
    """Return the text of the private arguments, and of the keys that the run reads from the environment."""
    texts = {os.environ.get("OPENAI_API_KEY", "")}
    for name, _, value in leaves_of(config):
        if value is None:
            continue
        if is_among(name, arguments.FUNCTIONS):
            texts.update(_withheld(arguments.as_tables(value), arguments.written(value, config.kind)))
        elif name in arguments.ARGUMENT_TABLES:
            texts.update(_texts(list(value.values())))
        elif name == arguments.ENGINE_ARGUMENTS:
            texts.add(value)
        elif name.endswith("_key_env"):
            texts.add(os.environ.get(value, ""))
    return texts - {""}


def _withheld(value: Any, written: Any) -> Iterator[str]:
    """Yield the text of each part of a value that the config holds a marker for."""
    if arguments.is_withheld(written):
        yield from _texts(value)
    elif isinstance(written, dict):
        yield os.environ.get(str(written.get(KEY_VARIABLE)), "")
        for own, stored in zip(value.values(), written.values(), strict=False):
            yield from _withheld(own, stored)
    elif isinstance(written, list):
        for own, stored in zip(value, written, strict=False):
            yield from _withheld(own, stored)


def _texts(value: Any, depth: int = 8) -> Iterator[str]:
    """Yield the text within a value. `depth` bounds the search, since a Python object may contain itself."""
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, str | bytes | os.PathLike):
        yield os.fsdecode(value)
        if isinstance(value, bytes):
            yield repr(value)[2:-1]
    elif isinstance(value, partial):
        yield from _texts([value.args, list(value.keywords.values())], depth)
    elif depth and isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in [*value.keys(), *value.values()] if isinstance(value, Mapping) else value:
            yield from _texts(item, depth - 1)
