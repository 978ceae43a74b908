"""The config in a run folder, and what may differ from it when the run goes on."""

import contextlib
import logging
import re
import tomllib
from operator import attrgetter
from typing import Any

import tomli_w

from burnish.config.base import RunConfig
from burnish.config.layers import PARTS, SOURCES, Layer, is_among, leaves, leaves_of, merge, nest, without
from burnish.config.methods import SECTIONS
from burnish.config.presets import PAPERS
from burnish.config.schema import Config
from burnish.config.validate import validate
from burnish.core.built_in import BuiltIn
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.core.references import is_placeholder, is_reference, placeholder
from burnish.core.settings import NONE
from burnish.core.sources import names_file
from burnish.data.files import read_text
from burnish.store.folder import RunFolder

log = logging.getLogger("burnish")
_FUNCTIONS = (*PARTS, "objective", "estimator")
_SECRET = re.compile(r"(?i)(?:api_?key|secret|password|(?:auth|access|api|hf|bearer)_token|^token)$")
_NOT_STORED = ("resume", "quiet", "profile")
_MAY_CHANGE = (*_NOT_STORED, "steps", "out", "checkpoint.", "sinks.")  # tasks are compared by their contents


def to_toml(config: RunConfig, folder: RunFolder | None = None) -> str:
    """Every value that the run reads, defaults too, so that a later change of a default leaves the run as it was."""
    layers, left_out = [], {*_NOT_STORED, *config.unread()}
    for name, field, value in leaves_of(config):
        if (
            folder is not None
            and is_among(name, SOURCES)
            and isinstance(value, str)
            and value == str(folder.tasks_file(name))
        ):
            value = []  # read from the run's own copy, and stored as the list that it was, so that the folder can move
        if name not in left_out and (value is not None or field.default is not None or name.startswith(SECTIONS)):
            layers.append(nest(name, NONE if value is None else _storable(name, value)))
    if not isinstance(config, Config) or config.supervised:
        return tomli_w.dumps(merge(*layers))
    heading = (
        f"# {config.method} ({PAPERS[config.method]}) is written out in [loss], [advantage] and [critic].\n"
        "# Those override any preset, so choose another by --method, or delete them.\n"
    )
    return heading + tomli_w.dumps(merge(*layers))


def overlay(below: Layer, above: Layer) -> Layer:
    """`merge`; but what a stored config spells out of its preset gives way when the method or its parts are changed."""
    names = [name for name, _ in leaves() if name.startswith(SECTIONS)]
    changed = {"method", "rollout"} & above.keys() or any(lookup(above, name) is not None for name in names)
    if changed and below.get("kind", "language") == "language":
        with contextlib.suppress(BurnishError):  # then it is no stored config, and the merged one is judged instead
            config = validate(below)
            if all(lookup(below, name) is not None for name in set(names) - set(config.unread())):
                for name in reversed(names):
                    with contextlib.suppress(BurnishError):
                        below = without(below, name) if validate(without(below, name)) == config else below
    return merge(below, above)


def stored_layer(folder: RunFolder) -> Layer:
    """A run's settings, with its own copies in place of tasks that were given as a list."""
    about = folder.about()
    try:
        layer = tomllib.loads(read_text(folder.config_file))
    except tomllib.TOMLDecodeError as error:
        raise BurnishError(f"{folder.config_file} is not valid TOML: {error}. Mend that line.") from None
    for copy in folder.tasks.glob("*.jsonl"):
        if is_placeholder(lookup(layer, copy.stem)):
            layer = merge(layer, nest(copy.stem, str(copy)), displace=False)
    return layer | {"out": str(folder.path), "tasks_format": about.get("tasks_format", 1)}


def task_sources(config: RunConfig) -> dict[str, Any]:
    return {name: value for name, _, value in leaves_of(config) if is_among(name, SOURCES)}


def python_objects(config: RunConfig) -> list[str]:
    """The settings that only the script which started a run can supply."""
    return [
        name
        for name, _, value in leaves_of(config)
        if (is_among(name, SOURCES) and is_placeholder(value)) or (is_among(name, _FUNCTIONS) and _stands_in(value))
    ]


def require_supplied(config: RunConfig, folder: RunFolder) -> None:
    if missing := python_objects(config):
        raise BurnishError(
            f"This run's {' and '.join(missing)} came from a Python script, which burnish never imports. "
            f"Run that script again with resume=True and out={str(folder.path)!r}."
        )


def continued(folder: RunFolder, given: Layer) -> Any:
    """The config with which a run goes on. Whatever was chosen automatically stays as it was chosen."""
    stored = stored_layer(folder)
    before = validate(stored)
    if given.get("kind", before.kind) != before.kind:
        raise BurnishError(f"The run in {folder.path} is a {before.kind} run. Start a new one with another `out`.")
    config = validate(merge(stored, given))
    automatic = [name for name in config.CHOSEN if attrgetter(name)(config) in (None, "auto")]
    config = validate(merge(stored, given, *(nest(name, attrgetter(name)(before)) for name in automatic)))
    require_supplied(config, folder)
    if isinstance(config, Config) and list(before.domains) != list(config.domains):
        raise BurnishError(
            f"The run in {folder.path} has other domains. Set them back, or start one with another `out`."
        )
    free, unread = (*_MAY_CHANGE, *config.CHOSEN, *config.MAY_CHANGE), config.unread()
    for (name, _, was), (_, _, now) in zip(leaves_of(before), leaves_of(config), strict=True):
        was, now = _storable(name, was), _storable(name, now)
        if was == now or _matches(name, free) or is_among(name, SOURCES) or name in unread:
            continue
        own = [
            is_placeholder(each) or is_reference(str(each)) or (each and is_among(name, PARTS)) for each in (was, now)
        ]
        if is_among(name, _FUNCTIONS) and all(own):
            log.warning("%s was %s, and is now %s.", name, was, now)
        else:
            raise BurnishError(
                f"{name} is {now!r}, but the run in {folder.path} has {was!r}. "
                "Set it back, or start a new run with another `out`."
            )
    return config


def _matches(name: str, settings: tuple[str, ...]) -> bool:
    return any(name == each or (each.endswith(".") and name.startswith(each)) for each in settings)


def _storable(name: str, value: Any) -> Any:
    if is_among(name, SOURCES):
        return value if value is None or isinstance(value, str | tuple) else placeholder(value)
    return _plain(value) if is_among(name, _FUNCTIONS) and value is not None else value


def _plain(value: Any) -> Any:
    """A function with its arguments, less any secret among them."""
    if isinstance(value, BuiltIn):
        return _plain({"name": value.name, **value.arguments()}) if value.arguments() else value.name
    if isinstance(value, dict) and isinstance(built_in := value.get("name"), BuiltIn):
        value = built_in.arguments() | value | {"name": built_in.name}
    if isinstance(value, dict):
        kept = {str(key): _plain(item) for key, item in value.items() if not _SECRET.search(str(key))}
        if isinstance(kept.get("path"), list) and not all(map(names_file, value["path"])):  # the documents themselves
            kept["path"] = placeholder(value["path"])
        return kept["name"] if list(kept) == ["name"] else kept
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return NONE if value is None else value if isinstance(value, str | int | float) else placeholder(value)


def _stands_in(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_stands_in, value.values()))
    return any(map(_stands_in, value)) if isinstance(value, list) else is_placeholder(value)
