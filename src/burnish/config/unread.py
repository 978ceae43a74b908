"""Which settings a language model's run reads."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING

from burnish.credit.settings import BY_EPISODE, BY_STEP, BY_TOKEN

if TYPE_CHECKING:
    from burnish.config.schema import Config

SUPERVISED = ("sft", "dpo", "distill")
Condition = tuple[Callable[["Config"], object], str]  # whether a setting is read, and what it would take


def _one_of(setting: str, *values: str) -> Condition:
    listed = f"{', '.join(values[:-1])} or {values[-1]}" if values[1:] else values[0]
    return lambda config: attrgetter(setting)(config) in values, f"{setting} is {listed}"


def _divides(config: Config) -> bool:
    advantage = config.advantage
    if advantage.estimator in BY_STEP:
        return advantage.normalize == "mean_std"
    return advantage.estimator in BY_EPISODE and advantage.scale != "none"


_SAMPLING_ONLY = (
    "reward env tools group_reward curriculum reward_weights loss advantage critic gateway sampler chat.history "
    "eval.samples eval.temperature eval.pass_mark eval.pass_reward eval.shuffle_images "
    "cluster.samplers cluster.env_workers "
    "cluster.placement rollout.group_size rollout.max_tokens rollout.max_turns rollout.max_seconds rollout.spares "
    "rollout.temperature rollout.top_k rollout.top_p rollout.stop rollout.max_lag rollout.dynamic rollout.max_rounds "
    "rollout.keep_mean_between"
)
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
    "teacher": (
        lambda config: config.loss.teacher_tau or config.method == "distill",
        "method is distill or on_policy_distill, or loss.teacher_tau is above 0",
    ),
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
    "lora.alpha lora.targets": (lambda config: config.lora.rank, "lora.rank is set"),
    "dpo.label_smoothing": _one_of("dpo.loss", "sigmoid"),
    "distill.skew": _one_of("distill.divergence", "skewed_forward_kl", "skewed_reverse_kl"),
    "distill.tail_mass": _one_of("distill.divergence", "adaptive_kl"),
    # Whole sections come last, so that theirs is the reason given.
    "dpo": _one_of("method", "dpo"),
    "distill": _one_of("method", "distill"),
    _SAMPLING_ONLY: (lambda config: not config.supervised, "the method samples replies, as grpo does"),
}


def unread(config: Config) -> dict[str, str]:
    idle = {
        name: needed for names, (holds, needed) in _READ_ONLY_IF.items() if not holds(config) for name in names.split()
    }
    settings = [setting for setting, _ in config.leaves()]
    return {each: needed for name, needed in idle.items() for each in settings if f"{each}.".startswith(f"{name}.")}
