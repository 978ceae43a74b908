"""Expanding a method into settings, and knowing which of them the result reads."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from burnish.config.layers import Layer, lookup, merge, nest
from burnish.config.presets import METHODS, PARTS, SHORTHANDS
from burnish.config.schema import Config
from burnish.core.errors import BurnishError
from burnish.credit.settings import BY_EPISODE, BY_STEP, BY_TOKEN

Condition = tuple[Callable[[Config], object], str]  # whether a setting is read, and what it would take


def _one_of(setting: str, *values: str) -> Condition:
    listed = f"{', '.join(values[:-1])} or {values[-1]}" if values[1:] else values[0]
    return lambda config: attrgetter(setting)(config) in values, f"{setting} is {listed}"


def _divides(config: Config) -> bool:
    advantage = config.advantage
    if advantage.estimator in BY_STEP:
        return advantage.normalize == "mean_std"
    return advantage.estimator in BY_EPISODE and advantage.scale != "none"


SECTIONS = ("loss.", "advantage.", "critic.", "rollout.dynamic", "rollout.max_rounds", "rollout.keep_mean_between")
# With a lag, unless the user chooses a method or one of these: clipping learnt least on stale samples.
STALE_OBJECTIVE = "dppo_tv"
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
_GAE = _one_of("advantage.estimator", "gae")
_READ_ONLY_IF: dict[str, Condition] = {
    "loss.args": (lambda config: config.loss.custom, "loss.objective is a function of your own"),
    "loss.anchor": (lambda config: config.loss.reads_anchor, "loss.objective has a ratio, which logp has not"),
    "loss.eps_low loss.eps_high": _one_of("loss.objective", "clip", "cispo", "gspo"),
    "loss.dual_clip": _one_of("loss.objective", "clip", "gspo"),
    "loss.tau_pos loss.tau_neg": _one_of("loss.objective", "sapo"),
    "loss.ratio_cap loss.form": _one_of("loss.objective", "ratio"),
    "loss.dppo_mask_low loss.dppo_mask_high": _one_of("loss.dppo_mask", "tv", "kl", "ipo"),
    "loss.denominator": (
        lambda config: config.loss.masks and config.loss.aggregation in ("token_mean", "sequence_mean"),
        "a mask is on, such as loss.kl_mask_threshold, and loss.aggregation is token_mean or sequence_mean",
    ),
    "loss.length_constant": _one_of("loss.aggregation", "constant"),
    "loss.kl.target loss.kl.where loss.kl.estimator": (lambda config: config.loss.kl.coef, "loss.kl.coef is above 0"),
    "loss.kl.ratio_weighted": (
        lambda config: config.loss.kl.applies("loss"),
        "loss.kl.coef is above 0 and loss.kl.where is loss",
    ),
    "loss.correction.level loss.correction.low loss.correction.high": _one_of(
        "loss.correction.mode", "truncate", "mask", "reject"
    ),
    "teacher": (lambda config: config.loss.teacher_tau, "loss.teacher_tau is above 0"),
    "advantage.args": (lambda config: config.advantage.custom, "advantage.estimator is a function of your own"),
    "advantage.mean": _one_of("advantage.estimator", "group"),
    "advantage.scale": _one_of("advantage.estimator", *BY_EPISODE),
    "advantage.eps advantage.eps_mode": (_divides, "advantage.scale or advantage.normalize divides by a spread"),
    "advantage.gamma": _one_of("advantage.estimator", *BY_TOKEN, *BY_STEP),
    "advantage.normalize": _one_of("advantage.estimator", *BY_STEP),
    "advantage.over": _one_of("advantage.estimator", "step_reinforce"),
    "advantage.step_weight advantage.episode_stats": _one_of("advantage.estimator", "gigpo"),
    "advantage.overlong_factor": (lambda config: config.advantage.overlong_buffer, "advantage.overlong_buffer is set"),
    "advantage.lam critic.model critic.head_lr critic.coef critic.clip": _GAE,
    "critic.lr": (
        lambda config: config.advantage.estimator == "gae" and config.critic.model,
        "advantage.estimator is gae and critic.model is set (a value head's rate is critic.head_lr)",
    ),
    "rollout.max_rounds rollout.keep_mean_between": (lambda config: config.rollout.dynamic, "rollout.dynamic is on"),
}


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
    bounds = [lookup(given, f"loss.dppo_mask_{side}") for side in ("low", "high")]
    if bounds != [None, None] and lookup(preset, "loss.dppo_mask") is None:
        given = merge(nest("loss.dppo_mask", "tv"), given)
    chosen = merge(preset, given)
    changed = {setting for setting in PARTS if _key(lookup(chosen, setting)) != _key(lookup(preset, setting))}
    return merge(*_brought(chosen, PARTS.keys() - changed), preset, *_brought(chosen, changed), given)


def settle(config: Config, given: Layer) -> Config:
    """Refuse what would be ignored, and choose what follows from other settings."""
    for name, needed in unread(config).items():
        if lookup(given, name) is not None and attrgetter(name)(config) not in (None, {}):
            raise BurnishError(
                f"{name} is set, but {config.method} with these settings never reads it: it applies only when "
                f"{needed}. Remove it, or change that."
            )
    loss, rollout = config.loss, config.rollout
    chosen: dict[str, Any] = {}
    if loss.anchor == "auto":
        chosen["anchor"] = "sampler" if rollout.max_lag and loss.correction.mode == "none" else "start"
    if loss.aggregation == "constant" and loss.length_constant is None:
        chosen["length_constant"] = rollout.max_episode_tokens or rollout.max_tokens * (rollout.max_turns or 1)
    return config.model_copy(update={"loss": loss.model_copy(update=chosen)})


def unread(config: Config) -> dict[str, str]:
    """The settings that this config never reads, each with what it would take."""
    rules = _READ_ONLY_IF.items()
    return {name: needed for names, (holds, needed) in rules if not holds(config) for name in names.split()}


def _brought(chosen: Layer, settings: set[str]) -> Iterator[Layer]:
    return (parts.get(_key(lookup(chosen, setting)), {}) for setting, parts in PARTS.items() if setting in settings)


def _key(value: object) -> str:
    return str(value).lower() if isinstance(value, str | bool) else "" if value is None else "custom"
