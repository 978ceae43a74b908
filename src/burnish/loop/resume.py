"""This module checks by content that a resumed run has the same tasks and models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from burnish.config.arguments import FUNCTIONS, as_tables
from burnish.config.base import RunConfig
from burnish.config.layers import is_among, leaves_of
from burnish.core.code_digest import code_digest
from burnish.core.errors import BurnishError
from burnish.core.references import is_reference, resolve
from burnish.store.folder import RunFolder, check_base

_PUT_BACK = "Put back the same model, or start a new run with another `out`."
# These keys of a config.json say how it was saved. Stop tokens have their own fingerprint.
_NOT_ARCHITECTURE = ("transformers_version", "dtype", "torch_dtype", "use_cache", "eos_token_id")


@dataclass(frozen=True)
class ModelMark:
    """A ModelMark identifies a model by its contents, wherever it lies."""

    config: Mapping[str, Any]  # its config.json
    weights: str | None  # a fingerprint of a folder's weights, or the commit of a model on the hub
    in_use: bool  # whether a resumed run still needs any of these weights


@dataclass(frozen=True)
class Identity:
    """An Identity holds what must be the same when a run is resumed."""

    tasks: Mapping[str, str] = field(default_factory=dict)  # a fingerprint for each setting that names some
    model: str = ""  # of the tokenizer, the template and the stop tokens
    base: str | None = None  # the model, if the checkpoints leave out some of its weights
    listed: Mapping[str, list[Any]] = field(default_factory=dict)  # the rows that exist only in the user's process
    trained_on: int = 0  # how many of the evaluation's tasks are also trained on
    left_out: Mapping[str, int] = field(default_factory=dict)  # rows, by cause
    models: Mapping[str, ModelMark] = field(default_factory=dict)  # by the setting that names each
    first_fingerprints: Mapping[str, Callable[[], str]] = field(default_factory=dict)  # as format 1 took them, by role
    usable: str = ""  # a fingerprint of the training tasks that are left once they have been tried on the model
    epochs: float | None = None  # the length of the run, if it was given so; this one may change

    def stored_models(self) -> dict[str, Any]:
        return {name: {"config": mark.config, "weights": mark.weights} for name, mark in self.models.items()}


def require_same(identity: Identity, config: RunConfig, before: RunConfig, folder: RunFolder) -> None:
    """Refuse other tasks or other models than those with which a run began. `before` is its stored config."""
    about, since = folder.about(), f"since the run in {folder.path} began"
    _require_same_split(identity, about["fingerprints"], since)
    if about["model"] != identity.model:
        name = getattr(config, "model", "the model")
        raise BurnishError(f"The tokenizer, chat template or stop tokens of {name} have changed {since}. {_PUT_BACK}")
    was, now = (sum(counts.values()) for counts in (about.get("left_out", identity.left_out), identity.left_out))
    if about["usable"] != identity.usable if "usable" in about else was != now:
        raise BurnishError(
            f"These settings leave out {now} rows, but the run in {folder.path} left out {was}. They are not the same "
            "rows, so it cannot go on in its order. Set them back, or start a new run with another `out`."
        )
    if identity.base is not None:
        check_base(folder, identity.base)
    for setting, mark in identity.models.items():
        old_name, name = (attrgetter(setting)(each) for each in (before, config))
        if old_name is None:  # The run gains a teacher.
            continue
        stored = about.get("models", {}).get(setting)
        if stored is None:  # Format 1 has fingerprints only of the weights that are in use, and only of folders.
            same = name == old_name or (Path(old_name).is_absolute() and Path(name).is_dir())
        elif keys := _differing_keys(stored["config"], mark.config):
            raise BurnishError(
                f"The architecture of {name} has changed {since}, in {', '.join(keys[:4])}, so what it has learnt "
                f"does not fit the model. {_PUT_BACK}"
            )
        else:
            same = stored["weights"] == mark.weights or (name == old_name and not mark.in_use)
        if not same and name != old_name:
            raise BurnishError(
                f"{setting} is {name!r}, which has other weights than {old_name!r}, with which the run in "
                f"{folder.path} began. Set it back, or start a new run with another `out`."
            )
        if not same:
            role = "reference" if setting == "model" else setting
            raise BurnishError(f"The weights of the {role}, {name}, have changed {since}. {_PUT_BACK}")


def _require_same_split(identity: Identity, fingerprints: Mapping[str, str], since: str) -> None:
    """Refuse other training tasks, and a new evaluation on tasks that the run has trained on."""
    changed = {name for name, was in fingerprints.items() if was != identity.tasks[name]}
    if "tasks" in changed:
        shared = (
            " What is evaluated on is left out of training, so new eval.tasks must share with the tasks exactly the "
            "rows that the earlier ones did."
        )
        raise BurnishError(
            f"The tasks have changed {since}, so it cannot go on in their order.{shared if len(changed) > 1 else ''} "
            "Put back the same tasks, or start a new run with another `out`."
        )
    if changed and identity.trained_on:
        raise BurnishError(
            f"The eval.tasks have changed {since}, and {identity.trained_on} of them are trained on, so they are not "
            "held out. Take those out, or put back the earlier ones."
        )


def require_same_frozen(identity: Identity, now: Mapping[str, str], folder: RunFolder) -> None:
    """Refuse a reference or a teacher whose weights, as they were loaded, are not those with which a run began."""
    for role, was in folder.about().get("frozen", {}).items():
        first = identity.first_fingerprints.get(role)
        if now.get(role, was) != was and not (first and first() == was):
            since = f"since the run in {folder.path} began"
            raise BurnishError(f"The weights of the {role} have changed {since}. {_PUT_BACK}")


def code_digests(config: RunConfig) -> dict[str, str]:
    """Return a digest of the user's own code for each setting that holds some."""
    parts = {name: as_tables(value) for name, _, value in leaves_of(config) if is_among(name, FUNCTIONS)}
    found = {name: _own_functions(name, part) for name, part in parts.items()}
    return {name: code_digest(functions) for name, functions in found.items() if functions}


def _own_functions(setting: str, part: Any) -> list[Any]:
    if isinstance(part, list):
        return [function for each in part for function in _own_functions(setting, each)]
    if isinstance(part, dict):  # Some built-ins are given a function of the user's own, under one of these names.
        keys = ("name",) if callable(part["name"]) or is_reference(part["name"]) else ("function", "make")
        return _own_functions(setting, [part[key] for key in keys if key in part])
    if isinstance(part, str):
        return [resolve(setting, part)] if is_reference(part) else []
    return [] if part is None else [part]


def _differing_keys(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    keys = []
    for key in sorted(was.keys() | now.keys()):
        old, new = was.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            keys += [f"{key}.{inner}" for inner in _differing_keys(old, new)]
        elif repr(old) != repr(new) and old != new and not key.startswith("_") and key not in _NOT_ARCHITECTURE:
            keys.append(key)
    return keys
