"""Methods as presets: expanding the name of a method into the settings that presets.toml gives it."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from burnish.config.base import Layer
from burnish.config.layers import is_off, merge, nest
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.core.records import RowKind
from burnish.learner.settings import OptimSettings


@dataclass(frozen=True)
class Traits:
    """Traits are what the rest of a run needs to know of its method. The defaults are those of one that samples."""

    rows: RowKind = "task"
    # If the loss compares with the starting model: whether that scores all rows before the first step, or stays loaded.
    reference: Literal["scored_first", "loaded"] | None = None
    imitates: bool = False  # whether the loss has a cross-entropy, and so must be able to teach the end of a reply
    classifier: bool = False  # whether the model learns to score replies, and not to write them


_DATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
PAPERS = {name: preset.pop("paper") for name, preset in _DATA["methods"].items()}
METHODS, PARTS, SHORTHANDS = _DATA["methods"], _DATA["parts"], _DATA["shorthands"]
TRAITS = {name: Traits(**preset.pop("traits", {})) for name, preset in METHODS.items()}
SUPERVISED = tuple(name for name, traits in TRAITS.items() if traits.rows != "task")
WITH_SETTINGS = ("dpo", "kto", "orpo", "simpo")  # Each has a section of its name, which any Trainer may be given.
# With a lag, unless the user chooses a method or one of these: clipping learnt least on stale samples.
STALE_OBJECTIVE = "dppo_tv"
LORA_RATE = 10  # times that of full weights
_TRUST_REGION: tuple[str, ...] = ("objective", "anchor", "eps_low", "eps_high", "dual_clip", "kl_mask_threshold")
_TRUST_REGION += ("correction", "dppo_mask", "dppo_mask_low", "dppo_mask_high")


def expand(given: Layer) -> Layer:
    """Return the user's settings laid over the preset of their method.

    Choosing a part, such as an objective, brings defaults of its own. From the lowest layer to the highest, the result
    has: what the preset's parts bring, the preset, what the user's parts bring, and the user's settings.
    """
    lags = str(lookup(given, "rollout.max_lag") or 0).strip("+0. ")
    if lags and "method" not in given and not any(lookup(given, f"loss.{name}") is not None for name in _TRUST_REGION):
        given = merge(nest("loss.objective", STALE_OBJECTIVE), given)
    for setting, meanings in SHORTHANDS.items():
        if meaning := meanings.get(_key(lookup(given, setting))):
            mask, meant = lookup(given, "loss.dppo_mask"), lookup(meaning, "loss.dppo_mask")
            if meant is not None and mask not in (None, meant):
                raise BurnishError(
                    f"loss.objective is {lookup(given, setting)}, which has the {meant} mask, but loss.dppo_mask is "
                    f"{mask}. Set only one."
                )
            own = merge(given, nest(setting, lookup(meaning, setting)))
            given = merge(meaning, own)
    preset = METHODS.get(_key(given.get("method", "grpo")), {})
    if _key(given.get("method")) in SUPERVISED and "steps" not in given:
        preset = preset | {"epochs": 1}
    if not is_off(lookup(given, "lora.rank")):
        preset = merge(preset, nest("optim.lr", _for_lora(lookup(preset, "optim.lr") or OptimSettings().lr)))
    bounds = [lookup(given, f"loss.dppo_mask_{side}") for side in ("low", "high")]
    if bounds != [None, None] and lookup(preset, "loss.dppo_mask") is None:
        given = merge(nest("loss.dppo_mask", "tv"), given)
    chosen = merge(preset, given)
    changed = {setting for setting in PARTS if _key(lookup(chosen, setting)) != _key(lookup(preset, setting))}
    return merge(*_brought(chosen, PARTS.keys() - changed), preset, *_brought(chosen, changed), given)


def adapted(recipe: Layer, given: Layer) -> Layer:
    """Return a recipe with its learning rates raised if the user adds LoRA, since they were chosen for full weights."""
    if is_off(lookup(given, "lora.rank")) or lookup(recipe, "lora.rank") or lookup(given, "optim.lr") is not None:
        return recipe
    rates = ((name, lookup(recipe, name)) for name in ("optim.lr", "optim.final_lr"))
    return merge(recipe, *(nest(name, _for_lora(rate)) for name, rate in rates if rate))


def _for_lora(rate: float) -> float:
    return float(f"{LORA_RATE * rate:.12g}")


def _brought(chosen: Layer, settings: set[str]) -> Iterator[Layer]:
    return (parts.get(_key(lookup(chosen, setting)), {}) for setting, parts in PARTS.items() if setting in settings)


def _key(value: object) -> str:
    """Return the key under which presets.toml lists a setting's value."""
    if isinstance(value, str | bool):
        return str(value).lower()
    return "" if value is None else "custom"
