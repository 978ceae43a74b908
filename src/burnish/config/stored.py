"""This module writes and reads a run's config.toml, and decides what may differ from it on a resume."""

import contextlib
import math
import os
import tomllib
from collections.abc import Callable
from datetime import date
from operator import attrgetter
from pathlib import Path
from typing import Any

import tomli_w

from burnish.config import arguments
from burnish.config.arguments import ARGUMENT_TABLES, ENGINE_ARGUMENTS, FUNCTIONS, withheld
from burnish.config.base import Layer, RunConfig
from burnish.config.layers import PARTS, SOURCES, follow_paths, is_among, leaves_of, merge, nest, without
from burnish.config.validate import AnyConfig, Kinds, validate
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.core.references import is_placeholder, is_reference, placeholder
from burnish.core.settings import NONE
from burnish.data.text import read_text
from burnish.store.folder import RunFolder
from burnish.store.kept import kept_model

_NOT_STORED = ("resume", "quiet", "profile")
_MAY_CHANGE = (*_NOT_STORED, "steps", "out", "checkpoint.", "sinks.")  # tasks are compared by their contents
# What the errors that end a run advise, as a test of the stored value and the new one.
_CURES: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(
        ("optim.lr", "optim.final_lr", "rollout.max_tokens", "rollout.max_episode_tokens"),
        lambda was, now: now is not None and now < (math.inf if was is None else was),
    ),
    "rollout.temperature": lambda was, now: now > was,
    "chat.history": lambda _, now: now == "template",
}


def to_toml(config: RunConfig, folder: RunFolder | None = None) -> str:
    """Return every value that the run reads as TOML. That includes defaults, which a later release may change."""
    layers, left_out = [], {*_NOT_STORED, *config.unread()}
    for name, field, value in leaves_of(config):
        if folder and is_among(name, SOURCES) and isinstance(value, str) and value == str(folder.tasks_file(name)):
            value = []  # The tasks were a list, and are stored as one, so that the folder with its copy can move.
        stays_unset = value is None and field.default is None and not name.startswith(config.FROM_PRESET)
        if name == "lora.rank" and "rank" in attrgetter("lora.model_fields_set")(config):
            stays_unset = False  # Unset, it would be taken from the model's adapter.
        if name not in left_out and not stays_unset:
            layers.append(nest(name, NONE if value is None else _storable(name, value, config.kind)))
    return config.heading() + tomli_w.dumps(merge(*layers))


def overlay(kind: type[RunConfig], below: Layer, above: Layer) -> Layer:
    """Lay new settings over those of a file, as `merge` does.

    A stored config spells out its method's preset. Those values give way if `above` changes the method or its parts.
    """
    names = [name for name, _ in kind.leaves() if name.startswith(kind.FROM_PRESET)]
    if names and ({"method", "rollout"} & above.keys() or any(lookup(above, name) is not None for name in names)):
        with contextlib.suppress(BurnishError):  # Then `below` is no stored config, and the merged one is judged.
            config = validate(kind, below)
            if all(lookup(below, name) is not None for name in set(names) - set(config.unread())):
                for name in reversed(names):
                    with contextlib.suppress(BurnishError):
                        if validate(kind, without(below, name)) == config:
                            below = without(below, name)
    return merge(below, above)


def stored_layer(folder: RunFolder) -> Layer:
    """Read a run's settings. Tasks that were given as a list are replaced by the path of the run's own copy."""
    about = folder.about()
    try:
        layer = tomllib.loads(read_text(folder.config_file))
    except tomllib.TOMLDecodeError as error:
        raise BurnishError(f"{folder.config_file} is not valid TOML: {error}. Mend that line.") from None
    layer = arguments.read_back(layer, stored=True)
    if isinstance(written_in := layer.get("out"), str) and written_in != str(folder.path):
        layer = follow_paths(layer, written_in, folder.path.absolute())
    for copy in folder.tasks.glob("*.jsonl"):
        if is_placeholder(lookup(layer, copy.stem)):
            layer = merge(layer, nest(copy.stem, str(copy)), displace=False)
    own = {"tasks_format": about.get("tasks_format", 1), "commits": about.get("commits", {})}
    if isinstance(layer.get("model"), str) and (place := kept_model(folder)):
        own["kept"] = {layer["model"]: str(place)}
    return layer | own | {"out": str(folder.path), "began": about.get("began") or _began_in_format_1(folder)}


def _began_in_format_1(folder: RunFolder) -> date | None:
    """Return the date of a supervised run, the only kind that kept one."""
    try:
        return date.fromisoformat((folder.path / "began.txt").read_text().strip())
    except (OSError, ValueError):
        return None


def task_sources(config: RunConfig) -> dict[str, Any]:
    return {name: value for name, _, value in leaves_of(config) if is_among(name, SOURCES)}


def missing_values(config: RunConfig) -> dict[str, Any]:
    """Return each setting that lacks something that its run's folder could not hold."""
    return {
        name: value
        for name, _, value in leaves_of(config)
        if (is_among(name, SOURCES) and is_placeholder(value)) or (_holds_code(name) and any(withheld(name, value)))
    }


def python_objects(config: RunConfig) -> list[str]:
    """Return the settings that only the script which started a run can supply."""
    return [name for name, value in missing_values(config).items() if _has_placeholder(value)]


def require_arguments(missing: dict[str, Any]) -> None:
    """Refuse a run that lacks some of its functions' arguments. `missing` is from `missing_values`."""
    if names := list(dict.fromkeys(name for setting, value in missing.items() for name in withheld(setting, value))):
        setting, value = next(iter(missing.items()))
        argument = names[0].removeprefix(f"{setting}.").partition(".")[0]
        if isinstance(value, list):
            how = f"Give all of {setting} again, each function with its arguments"
        elif isinstance(value, str):
            how = f"Give it again, as in --{setting} TEXT"
        elif isinstance(value.get(argument), dict):
            how = f"Give the whole table again, as in --{setting}.{argument} JSON"
        else:
            how = f"Give {'them' if names[1:] else 'it'} again, as in --{setting}.{argument} VALUE"
        raise BurnishError(
            f"The run's folder does not hold {' and '.join(names)}: a key is never stored, and other text is kept only "
            f"for the user and the machine that gave it. {how}."
        )


def require_supplied(config: RunConfig, folder: RunFolder | None = None) -> None:
    """Refuse to train with settings from a run's config that lack a value. `folder` is the run that is to go on."""
    if missing := python_objects(config):
        again = f"Run that script again with resume=True and out={str(folder.path)!r}" if folder else "Give them again"
        raise BurnishError(
            f"This run's {' and '.join(missing)} came from a Python script, which burnish never imports. {again}."
        )
    require_arguments(missing_values(config))


def continued(kind: type[AnyConfig], folder: RunFolder, given: Layer, others: Kinds = ()) -> AnyConfig:
    """Return the config with which a run is resumed. Whatever was chosen automatically stays as it was chosen."""
    stored = stored_layer(folder)
    before = validate(kind, stored)
    for name in kind.MODELS:
        if _names_the_same(lookup(given, name), lookup(stored, name), is_kept=name == "model" and bool(before.kept)):
            given = without(given, name)
    if given.get("kind", before.kind) != before.kind:
        raise BurnishError(f"The run in {folder.path} is a {before.kind} run. Start a new one with another `out`.")
    config = validate(kind, merge(stored, given), others)
    automatic = [name for name in config.CHOSEN if attrgetter(name)(config) in (None, "auto")]
    config = validate(kind, merge(stored, given, *(nest(name, attrgetter(name)(before)) for name in automatic)))
    require_supplied(config, folder)
    if list(getattr(before, "domains", ())) != list(getattr(config, "domains", ())):
        raise BurnishError(f"The run in {folder.path} has other domains. Set them back, or choose another `out`.")
    ended = folder.status() in ("finished", "stopped")  # An extension that fails leaves that status.
    may_cure = folder.status() == "failed" or (ended and _goes_further(before, config, folder))
    for name, (was, now) in changed_settings(before, config).items():
        if _may_replace(name, was, now) or (may_cure and name in _CURES and _CURES[name](was, now)):
            continue
        was, now = (_storable(name, each, config.kind) for each in (was, now))
        raise BurnishError(
            f"{name} is {now!r}, but the run in {folder.path} has {was!r}. "
            "Set it back, or start a new run with another `out`."
        )
    return config


def changed_settings(before: RunConfig, config: RunConfig) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each changed setting that bears on what is learnt, tasks and models apart."""
    # The fingerprint that format 1 took of a model does not cover a template that was given to it.
    models = [name for name in config.MODELS if name != "chat.template" or config.tasks_format > 1]
    free, unread, changed = (*_MAY_CHANGE, *config.CHOSEN, *config.MAY_CHANGE), config.unread(), {}
    for (name, _, was), (_, _, now) in zip(leaves_of(before), leaves_of(config), strict=True):
        by_content = is_among(name, SOURCES) or (name in models and was and now)
        is_free = any(name == each or (each.endswith(".") and name.startswith(each)) for each in free)
        if by_content or is_free or name in unread:
            continue
        if is_among(name, FUNCTIONS):
            differs = arguments.functions_differ(was, now)
        else:
            differs = arguments.values_differ(was, now) if name in ARGUMENT_TABLES else was != now
        if differs:
            changed[name] = was, now
    return changed


def _names_the_same(given: Any, stored: Any, is_kept: bool) -> bool:
    """Return whether a script names a model as it did when its run began, whatever has become of that model since."""
    if not (isinstance(given, str | os.PathLike) and isinstance(stored, str) and Path(stored).is_absolute()):
        return False
    path, was = Path(os.path.normpath(given)), Path(stored)
    names = [was, was.parent] if was.name in ("model", "adapter") else [was]  # A run stands for one of its folders.
    if os.path.exists(path):  # noqa: PTH110 (a Path may be too long)
        return path.absolute() in names
    return is_kept and any(path.absolute() == name or name.parts[-len(path.parts) :] == path.parts for name in names)


def _goes_further(before: RunConfig, config: RunConfig, folder: RunFolder) -> bool:
    return config.steps > (folder.about().get("model_step") or before.steps) or bool(getattr(config, "epochs", None))


def _may_replace(name: str, was: Any, now: Any) -> bool:
    """Return whether one function takes the place of another. A built-in objective or estimator has no substitute."""
    if is_among(name, PARTS):
        return was is not None and now is not None
    own = (callable(each) or is_placeholder(each) or is_reference(str(each)) for each in (was, now))
    return is_among(name, FUNCTIONS) and all(own)


def _holds_code(name: str) -> bool:
    return is_among(name, FUNCTIONS) or name in (*ARGUMENT_TABLES, ENGINE_ARGUMENTS)


def _storable(name: str, value: Any, kind: str) -> Any:
    if is_among(name, SOURCES):
        return value if value is None or isinstance(value, str | tuple) else placeholder(value)
    if name in ARGUMENT_TABLES:
        return arguments.written_table(value)
    if name == ENGINE_ARGUMENTS:
        return arguments.written_text(value)
    return arguments.written(value, kind) if is_among(name, FUNCTIONS) and value is not None else value


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_placeholder, value.values()))
    return any(map(_has_placeholder, value)) if isinstance(value, list) else is_placeholder(value)
