"""Expanding a method into settings."""

from collections.abc import Iterator
from typing import Any

from burnish.config.layers import Layer, is_off, merge, nest
from burnish.config.presets import METHODS, PARTS, SHORTHANDS
from burnish.config.schema import Config
from burnish.config.unread import SUPERVISED
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.learner.settings import OptimSettings

SECTIONS = ("loss.", "advantage.", "critic.", "rollout.dynamic", "rollout.max_rounds", "rollout.keep_mean_between")
# With a lag, unless the user chooses a method or one of these: clipping learnt least on stale samples.
STALE_OBJECTIVE = "dppo_tv"
LORA_RATE = 10  # times that of full weights
_TRUST_REGION: tuple[str, ...] = (
    "objective",
    "anchor",
    "eps_low",
    "eps_high",
    "dual_clip",
    "kl_mask_threshold",
    "correction",
)
_TRUST_REGION += ("dppo_mask", "dppo_mask_low", "dppo_mask_high")


def expand(given: Layer) -> Layer:
    """The user's settings, over what their choices bring, over the preset, over what its choices bring."""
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
    """A recipe's rates are for full weights, so they rise with the default if the user adds LoRA."""
    if is_off(lookup(given, "lora.rank")) or lookup(recipe, "lora.rank") or lookup(given, "optim.lr") is not None:
        return recipe
    rates = ((name, lookup(recipe, name)) for name in ("optim.lr", "optim.final_lr"))
    return merge(recipe, *(nest(name, _for_lora(rate)) for name, rate in rates if rate))


def settle(config: Config, given: Layer) -> Config:
    """Choose what follows from other settings."""
    if "steps" in given and config.epochs is not None:
        raise BurnishError("steps and epochs both say how long to train. Set only one.")
    loss, rollout = config.loss, config.rollout
    chosen: dict[str, Any] = {}
    if loss.anchor == "auto":
        chosen["anchor"] = "sampler" if rollout.max_lag and loss.correction.mode == "none" else "start"
    if loss.aggregation == "constant" and loss.length_constant is None:
        chosen["length_constant"] = rollout.max_episode_tokens or rollout.max_tokens * (rollout.max_turns or 1)
    return config.model_copy(update={"loss": loss.model_copy(update=chosen)})


def _for_lora(rate: float) -> float:
    return float(f"{LORA_RATE * rate:.12g}")


def _brought(chosen: Layer, settings: set[str]) -> Iterator[Layer]:
    return (parts.get(_key(lookup(chosen, setting)), {}) for setting, parts in PARTS.items() if setting in settings)


def _key(value: object) -> str:
    return str(value).lower() if isinstance(value, str | bool) else "" if value is None else "custom"
