"""This module reads settings from recipes, files, flags and keywords as layers, and lays those over each other."""

import contextlib
import glob
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from burnish.config.base import Layer, RunConfig
from burnish.core.errors import BurnishError, suggestion
from burnish.core.plain import lookup
from burnish.core.references import is_data_set, is_reference, may_be_file
from burnish.core.settings import NONE, Settings
from burnish.data.text import excerpt, read_text
from burnish.recipes import recipes

PARTS = ("reward", "env", "tools", "group_reward", "curriculum")  # each may be a table of a name and arguments
SOURCES = ("tasks", "eval_tasks")
IN_A_DOMAIN = re.compile(r"^domains\.[^.]+\.")
_FUNCTIONS = {*PARTS, "objective", "estimator", "name", "function", "make", "detector"}
_PATHS = ("path", "paths")  # among a built-in's arguments
_INPUTS = {*_FUNCTIONS, *SOURCES, *_PATHS, "model", "teacher", "embedder", "encoder"}
# Setting one of a pair displaces the other from the layers below.
_RIVALS = {"reward": "env", "env": "reward", "eval.tasks": "hold_out", "eval.hold_out": "tasks"}
_RIVALS |= {"steps": "epochs", "epochs": "steps"}
_RIVALS |= {"optim.warmup_ratio": "warmup_steps", "optim.warmup_steps": "warmup_ratio"}


def read_layer(source: str | os.PathLike[str], expected: str = "a recipe or a .toml file") -> Layer:
    """Read the settings of a recipe, given its name, or of a TOML file."""
    path = recipes().get(str(source), Path(source).expanduser())
    if path.suffix.lower() != ".toml":
        if (path / "config.toml").is_file():
            raise BurnishError(f"{source} is a run folder. Go on with it by `burnish resume {source}`.")
        raise BurnishError(
            f"{source} is not {expected}.{suggestion(str(source), recipes())} The recipes are: {', '.join(recipes())}."
        )
    text = read_text(path)
    try:
        layer = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.strip().rpartition("\n")[2]
        raise BurnishError(
            f"{path} is not valid TOML: {error}. Mend {excerpt(line)}; text needs quotes, and a path / in place of \\."
        ) from None
    if not layer:
        raise BurnishError(f"{path} is empty. Set at least model, tasks and reward in it.")
    return anchor_paths(layer, path.parent)


def keyword_layer(settings: Mapping[str, Any]) -> Layer:
    """Return the layer of some Python keywords or flags. A settings object stands for the values that it was given."""

    def unpack(value: Any) -> Any:
        if isinstance(value, Settings) and not callable(value):
            value = {name: getattr(value, name) for name in value.model_fields_set}
        if is_data_set(value):
            return value
        if isinstance(value, Iterator):  # it could be read only once, and a layer may be validated again
            return list(value)
        return {key: unpack(item) for key, item in value.items()} if isinstance(value, dict) else value

    return anchor_paths(unpack(dict(settings)), Path.cwd())


def anchor_paths(layer: Layer, base: Path) -> Layer:
    """Make paths absolute, so that a run resumes from any folder. An input is sought in `base`, then in this folder."""
    return with_paths(layer, lambda text: _find(text, (base.absolute(), Path.cwd())) or text)


def follow_paths(layer: Layer, old: str, new: Path) -> Layer:
    """Return the settings of a run whose folder has moved from `old` to `new`.

    An input that is no longer in its place is sought where it would be if it had moved with the run.
    """

    def follow(text: str) -> str:
        if not Path(text).is_absolute() or _find(text, (new,)):
            return text
        return _find(os.path.normpath(new / os.path.relpath(text, old)), (new,)) or text

    return with_paths(layer, follow)


def with_paths(layer: Layer, find: Callable[[str], str]) -> Layer:
    """Return a layer with `find` applied to the path of each input."""
    return {name: _anchored(name, value, find, at_top=True) for name, value in layer.items()}


def _anchored(name: str, value: Any, find: Callable[[str], str], at_top: bool = False) -> Any:
    """Return a setting's value with `find` applied to each path in it."""
    if name == "domains" and isinstance(value, dict):
        return {key: with_paths(own, find) if isinstance(own, dict) else own for key, own in value.items()}
    if name == "chat" and isinstance(value, dict) and isinstance(value.get("template"), str | os.PathLike):
        return value | {"template": _anchored("model", value["template"], find)}  # It may be a file or a folder.
    is_section = at_top and name not in (*SOURCES, "data")  # The values of `data` are text and names of columns.
    if isinstance(value, dict) and (name in PARTS or is_section):
        return {key: _anchored(key, item, find) for key, item in value.items()}
    is_list = isinstance(value, list | tuple)
    if is_list and (name in PARTS or (name in SOURCES + _PATHS and all(map(may_be_file, value)))):
        return [_anchored(name, item, find) for item in value]
    if not isinstance(value, str | os.PathLike) or not value or is_off(value):
        return value
    if name == "out":
        return os.path.normpath(Path(value).expanduser().absolute())
    is_input = name in _INPUTS and (name not in _FUNCTIONS or is_reference(os.fspath(value)))
    return find(os.fspath(value)) if is_input else value


def _find(text: str, folders: tuple[Path, ...]) -> str | None:
    """Return the absolute form of a path that exists. After it may come a function's name, a sheet's or a split's."""
    reference = [text.rpartition(":")] if ".py:" in text else []
    readings = reference if is_reference(text) else [(text, "", ""), *map(text.rpartition, "@:")]
    for where, mark, part in (reading for reading in readings if reading[0]):
        for folder in folders:
            with contextlib.suppress(OSError, RuntimeError, ValueError):  # text that cannot be a path at all
                path = folder / Path(where).expanduser()
                if path.exists() or ("*" in where and glob.glob(str(path), recursive=True)):  # noqa: PTH207
                    return os.path.normpath(path) + mark + part
    return None


def merge(*layers: Layer, displace: bool = True, prefix: str = "") -> Layer:
    """Lay some layers over each other, so that later ones win.

    A setting displaces its rival from the layers below, as `env` does `reward`. With `displace` off the layers are
    parts of one, so both rivals stay and validation refuses them.
    """
    merged: Layer = {}
    for layer in layers:
        for name, value in layer.items():
            setting = IN_A_DOMAIN.sub("", prefix) + name
            rival = _RIVALS.get(setting)
            if displace and rival is not None and not is_off(value) and rival not in layer:
                merged.pop(rival, None)
            below = merged.get(name)
            if setting in PARTS:  # arguments alone are for the function below; a name starts afresh
                if isinstance(value, dict) and "name" not in value and below and not isinstance(below, list):
                    table = below if isinstance(below, dict) else {"name": below}
                    value = table | {key: _in_place_of(table.get(key), item) for key, item in value.items()}
            elif isinstance(value, dict) and isinstance(below, dict) and name not in SOURCES:
                value = merge(below, value, displace=displace, prefix=f"{prefix}{name}.")
            merged[name] = _in_place_of(below, value)
    return merged


def _in_place_of(below: Any, value: Any) -> Any:
    """Return the value that replaces `below`. Only text is kept private, so digits that replace such text are text."""
    return str(value) if type(value) is int and isinstance(below, str) and below.startswith("<private ") else value


def is_off(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.lower() == NONE)


def leaves_of(config: RunConfig) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted name, pydantic field and value of every setting, including those of each domain."""
    for name, field in config.leaves():
        if name != "domains":
            yield name, field, attrgetter(name)(config)
    for domain, section in getattr(config, "domains", {}).items():
        for name, field in section.leaves():
            yield f"domains.{domain}.{name}", field, attrgetter(name)(section)


def is_among(setting: str, names: tuple[str, ...]) -> bool:
    """Return whether the last part of a setting's dotted name is one of `names`."""
    return setting.rpartition(".")[2] in names


def nest(name: str, value: Any) -> Layer:
    """Return the layer that sets one dotted name."""
    first, _, rest = name.partition(".")
    return {first: nest(rest, value) if rest else value}


def without(layer: Layer, name: str) -> Layer:
    """Return a layer that does not set one dotted name."""
    first, _, rest = name.partition(".")
    if rest and isinstance(layer.get(first), dict):
        return layer | {first: without(layer[first], rest)}
    return {key: value for key, value in layer.items() if key != name}


def canonical(layer: Layer, aliases: Mapping[str, str]) -> Layer:
    """Return a layer in which each setting that was given by an alias stands under its own name."""
    for alias, name in aliases.items():
        if (value := lookup(layer, alias)) is not None:
            if lookup(layer, name) not in (None, value):
                raise BurnishError(f"{alias} is another name for {name}, and they differ. Set only one.")
            layer = merge(without(layer, alias), nest(name, value))
    return layer
