"""This module writes and reads a run's config.toml, and decides what may differ from it on a resume."""

import contextlib
import os
import tomllib
from datetime import date
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import tomli_w

from burnish.config import arguments
from burnish.config.arguments import ARGUMENT_TABLES, ENGINE_ARGUMENTS, FUNCTIONS, withheld
from burnish.config.base import Layer, RunConfig, is_under
from burnish.config.layers import SOURCES, canonical, follow_paths, is_among, is_off, leaves_of, merge, nest, without
from burnish.config.validate import AnyConfig, Kinds, validate
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.core.references import is_placeholder, placeholder
from burnish.core.settings import NONE
from burnish.data.text import read_text
from burnish.store.folder import RunFolder
from burnish.store.kept import kept_model

_NOT_STORED = ("resume", "quiet", "profile")
_UNRECORDED = (*_NOT_STORED, "steps", "out", "checkpoint.", "sinks.", "optim.offload")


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
                below = _without_automatic(config, below)
    return merge(below, above)


def _without_automatic(config: RunConfig, layer: Layer) -> Layer:
    """Return a config's layer without the values that its preset and its other settings would give it anyway."""
    for name in reversed([name for name, _ in config.leaves() if name.startswith(config.FROM_PRESET)]):
        with contextlib.suppress(BurnishError):
            if validate(type(config), without(layer, name)) == config:
                layer = without(layer, name)
    return layer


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
    if layer.get("kind", "language") == "language" and not is_off(lookup(layer, "lora.rank")):
        layer = merge(nest("lora.experts", False), layer)  # A run from before this setting adapted no routed experts.
    if lookup(layer, "sampler.kind") == "embedded" and lookup(layer, "cluster.pipeline_chunks") is None:
        layer = without(layer, "sampler.transfer")  # Its "disk" was the default then, and did not ask for deltas.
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


def continued(
    kind: type[AnyConfig], folder: RunFolder, given: Layer, others: Kinds = (), of_branch: Layer | None = None
) -> AnyConfig:
    """Return the config with which a run goes on, or a branch of it that begins with the settings `of_branch`.

    What was chosen for the machine stays as it was chosen. A value that follows from other settings follows them again.
    """
    stored, given, about = of_branch or stored_layer(folder), canonical(given, kind.ALIASES), folder.about()
    before, named = validate(kind, stored), named_in(given)
    for name in kind.MODELS:
        if _names_the_same(lookup(given, name), lookup(stored, name), is_kept=name == "model" and bool(before.kept)):
            given = without(given, name)
    if given.get("kind", before.kind) != before.kind:
        raise BurnishError(f"The run in {folder.path} is a {before.kind} run. Start a new one with another `out`.")
    if awaited := [name for name in about.get("awaits", ()) if name not in named]:
        raise BurnishError(
            f"The branch in {folder.path} was cut off before it had stored its {' and '.join(awaited)}. Repeat the "
            "command that made it, or give those settings to `burnish resume`."
        )
    length = about.get("length") or {}
    if length.get("steps") == before.steps and not {"steps", "epochs"} & given.keys():
        given = given | {"epochs": length["epochs"]}  # So `steps` follows the number of tasks in a step.
    config = _steered(before, stored, given, others)
    require_supplied(config, None if of_branch else folder)
    if list(getattr(before, "domains", ())) != list(getattr(config, "domains", ())):
        raise BurnishError(f"The run in {folder.path} has other domains. Set them back, or choose another `out`.")
    for name, values in changed_settings(before, config).items():
        if reason := config.why_fixed(name, before):
            was, now = (_storable(name, each, config.kind) for each in values)
            raise BurnishError(
                f"{name} is {now!r}, but the run in {folder.path} has {was!r}. That cannot change, because {reason}. "
                "Set it back, or start a new run with another `out`."
            )
    return config


def layer_after(kind: type[RunConfig], folder: RunFolder, step: int, given: Layer) -> Layer:
    """Return the settings with which a run took the step after `step`, for a branch that is also `given` some.

    A setting that was changed later has its present value if the earlier one is not recorded, as with a function.
    """
    layer, were = stored_layer(folder), dict[str, Any]()
    for change in sorted([*folder.changes(), *folder.about().get("dropped", ())], key=itemgetter("step")):
        if change["step"] > step + 1:
            were.setdefault(change["setting"], change)
    values = {name: change["was"] for name, change in were.items() if "was" in change}
    if not values:
        return layer
    # The record has the values that were in effect, even where those followed from other settings.
    has_length = bool({"steps", "epochs"} & given.keys())
    if has_length and values.get("optim.warmup_ratio", lookup(layer, "optim.warmup_ratio")):
        values.pop("optim.warmup_steps", None)
    else:
        values.pop("optim.warmup_ratio", None)
    if has_length and lookup(layer, "optim.decay_steps") is None and "optim.schedule" not in were:
        values.pop("optim.decay_steps", None)
    temperature = values.get("rollout.temperature", lookup(layer, "rollout.temperature"))
    if "eval.temperature" in values and values["eval.temperature"] == temperature:
        values["eval.temperature"] = None
    evaluates = getattr(validate(kind, layer), "evaluates", True)
    for name, value in values.items():
        if evaluates or not name.startswith("eval."):
            layer = merge(without(layer, name), nest(name, NONE if value is None else value))
    return without_unread(kind, layer, {})


def without_unread(kind: type[RunConfig], layer: Layer, given: Layer, others: Kinds = ()) -> Layer:
    """Return a layer without the stored settings that nothing reads. Any such setting that is `given` is refused."""
    given = canonical(given, kind.ALIASES)
    while True:  # One setting may be read only because of another that is dropped.
        unread = validate(kind, layer, others, chosen=given).unread()
        if not (names := [name for name in unread if lookup(layer, name) is not None and lookup(given, name) is None]):
            return layer
        for name in names:
            layer = without(layer, name)


def named_in(layer: Layer, prefix: str = "") -> list[str]:
    """Return the dotted name of each value in a layer. Tasks, or a function with its arguments, are one value."""
    names = []
    for name, value in layer.items():
        is_section = isinstance(value, dict) and name not in (*SOURCES, *FUNCTIONS)
        names += named_in(value, f"{prefix}{name}.") if is_section else [prefix + name]
    return names


def _steered(before: AnyConfig, stored: Layer, given: Layer, others: Kinds) -> AnyConfig:
    """Lay new settings over a run's. Those of the run's that nothing reads any more are dropped."""
    kind, kept = type(before), _without_automatic(before, stored)
    if lookup(given, "sampler.kind") not in (None, lookup(stored, "sampler.kind")):  # The rest was for that kind.
        kept = kept | {"sampler": {"fp8": lookup(stored, "sampler.fp8") or "off"}}
    layer = merge(kept, given)
    for name in named_in(given):  # Tables are merged, so this is the only way to take a name out of one.
        if is_among(name.rpartition(".")[0], ("reward_weights",)) and is_off(lookup(given, name)):
            layer = without(layer, name)
    config = validate(kind, layer, others, chosen=given)
    unused = [*config.unread()]
    if getattr(before, "evaluates", False) and not getattr(config, "evaluates", False):
        unused += [name for name in named_in(stored) if is_under(name, "eval.", "checkpoint.best")]
    for name in set(unused) - set(named_in(given)):
        layer = without(layer, name)
    stale = config.stale_choices(before)
    for name in set(stale) - set(named_in(given)):
        layer = without(layer, name)
    chosen = [name for name in config.CHOSEN if lookup(kept, name) is not None and name not in stale]
    automatic = [name for name in chosen if attrgetter(name)(config) in (None, "auto")]
    return validate(kind, merge(layer, *(nest(name, attrgetter(name)(before)) for name in automatic)))


def changed_settings(before: RunConfig, config: RunConfig) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each changed setting that bears on what is learnt, tasks and models apart."""
    # The fingerprint that format 1 took of a model does not cover a template that was given to it.
    models = [name for name in config.MODELS if name != "chat.template" or config.tasks_format > 1]
    free, unread, changed = (*_UNRECORDED, *config.CHOSEN, *config.UNRECORDED), config.unread(), {}
    for (name, _, was), (_, _, now) in zip(leaves_of(before), leaves_of(config), strict=True):
        by_content = is_among(name, SOURCES) or (name in models and was and now)
        if by_content or is_under(name, *free) or name in unread:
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
