"""These are the settings of the policy loss, the critic, the preference losses and distillation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from burnish.core.references import Arguments, name_or_function
from burnish.core.settings import PathText, Settings, also_called

OBJECTIVES = ("clip", "cispo", "gspo", "sapo", "topr", "ratio", "logp")


class KLSettings(Settings):
    """These settings add a penalty on the policy's KL divergence from another distribution."""

    coef: float = Field(default=0.0, ge=0)
    """The penalty's weight. 0 is off, and loads no reference model."""
    target: Annotated[Literal["reference", "sampler"], also_called(ref="reference", rollout="sampler")] = "reference"
    """What the policy is compared with: reference (the starting model, frozen) or sampler."""
    where: Literal["loss", "reward"] = "loss"
    """Add the penalty to the loss, or subtract it from the reward."""
    estimator: Literal["k1", "k2", "k3", "k3+", "abs"] = "k3+"
    """k1, k2, k3, k3+ (the value of k3 with the gradient of k2) or abs."""
    ratio_weighted: bool = False
    """Multiply the penalty by the ratio, which gives k3 the gradient of KL(policy || target)."""

    def applies(self, where: str) -> bool:
        return self.coef > 0 and self.where == where


class CorrectionSettings(Settings):
    """These settings add an importance weight for the gap between the sampler and the policy at the step's start."""

    mode: Literal["none", "truncate", "mask", "reject"] = "none"
    """truncate the weight at the bounds; mask it outside them; or reject outside them, with no weight."""
    level: Literal["token", "sequence", "geometric"] = "token"
    """The ratio of each token, their product over an episode, or their geometric mean."""
    low: float | None = Field(default=None, ge=0)
    """The lower bound on the ratio."""
    high: float | None = Field(default=2.0, gt=0)
    """The upper bound on the ratio."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.low or 0) > 1 or (self.high or 1) < 1:
            raise ValueError("the bounds leave out 1, the ratio of a fresh sample. Keep low <= 1 <= high")
        return self


class LossSettings(Settings):
    """These settings define the policy loss: an objective, inside trust regions, plus regularisers."""

    objective: Annotated[Any, name_or_function(OBJECTIVES, ("dppo_tv", "dppo_kl", "ipo"))] = "clip"
    """clip, cispo, gspo, sapo, topr, ratio, logp, dppo_tv, dppo_kl, ipo, or your function: (tokens) -> a gain each."""
    args: Arguments = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for your own objective."""
    anchor: Annotated[Literal["auto", "start", "sampler"], also_called(old="start", rollout="sampler")] = "auto"
    """What the ratio is taken against: the policy at the step's start, or the sampler (as auto is with max_lag)."""
    eps_low: float = Field(default=0.2, ge=0, le=1)
    """The ratio is clipped below at 1 - eps_low."""
    eps_high: float = Field(default=0.2, ge=0)
    """The ratio is clipped above at 1 + eps_high."""
    dual_clip: float | None = Field(default=None, gt=1)
    """Where the advantage is negative, the ratio is also capped at this; 3 is usual."""
    tau_pos: float = Field(default=1.0, gt=0)
    """The sharpness of sapo's gate where the advantage is positive."""
    tau_neg: float = Field(default=1.05, gt=0)
    """The sharpness of sapo's gate elsewhere."""
    ratio_cap: float | None = Field(default=None, ge=1)
    """Caps the ratio objective's weight. A token beyond the cap keeps a gradient."""
    form: Literal["ratio", "score"] = "ratio"
    """Write the ratio objective as r A, or as sg(r) A logp. They differ in value and not in gradient."""
    kl_mask_threshold: float | None = Field(default=None, ge=0)
    """Drop tokens whose squared log-ratio to the sampler, halved, is above this. 0 is off."""
    dppo_mask: Literal["none", "tv", "kl", "ipo"] = "none"
    """Drop tokens whose probability moved too far from the sampler's: tv and kl by the advantage's sign, ipo any."""
    dppo_mask_low: float = Field(default=0.2, ge=0)
    """How far a probability may fall. Setting it turns the tv mask on."""
    dppo_mask_high: float = Field(default=0.2, ge=0)
    """How far a probability may rise. Setting it turns the tv mask on."""
    denominator: Literal["eligible", "kept"] = "eligible"
    """Whether dropped tokens stay in the divisor. kept costs a pass without gradients."""
    aggregation: Literal["token_mean", "sequence_mean", "sequence_sum", "constant", "none"] = "token_mean"
    """token_mean, sequence_mean, sequence_sum, constant, or none, whose gradient is that of the plain sum."""
    length_constant: int | None = Field(default=None, ge=1)
    """The length that constant aggregation divides by. Unset, it is the generation budget."""
    kl_tau: float = Field(default=0.0, ge=0)
    """The weight of the squared log-ratio to the sampler."""
    adv_tau: float = Field(default=1.0, ge=0)
    """The weight of the advantage."""
    teacher_tau: float = Field(default=0.0, ge=0)
    """The weight of the teacher's log-probability less the policy's, which is added to the advantage."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """The weight of the entropy bonus."""
    kl: KLSettings = KLSettings()
    correction: CorrectionSettings = CorrectionSettings()

    @property
    def custom(self) -> bool:
        return self.objective not in OBJECTIVES

    @property
    def reads_anchor(self) -> bool:
        return self.objective != "logp" or self.kl.ratio_weighted

    @property
    def masks(self) -> bool:
        return bool(self.kl_mask_threshold) or self.dppo_mask != "none" or self.correction.mode in ("mask", "reject")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.eps_low == 1 and self.objective in ("clip", "gspo"):
            raise ValueError(f"eps_low is 1, which leaves {self.objective} no lower bound. Set it below 1")
        if self.correction.mode != "none" and self.anchor == "sampler":
            raise ValueError(
                "a ratio against the sampler already holds the gap that loss.correction weighs, so it would count "
                "twice. Set loss.anchor to start, or loss.correction.mode to none"
            )
        if self.kl.ratio_weighted and self.kl.estimator == "k3+":
            raise ValueError("k3+ and kl.ratio_weighted each mend the gradient of k3. Set loss.kl.estimator to k3")
        return self


class CriticSettings(Settings):
    """These settings define the value function that GAE needs."""

    model: PathText | None = None
    """A separate model for the critic, with the policy's tokenizer. Unset, it is a value head on the policy."""
    lr: float = Field(default=1e-5, ge=0)
    """The constant learning rate of critic.model."""
    head_lr: float = Field(default=0.05, ge=0)
    """The constant learning rate of the value head: about the most that an update moves a value."""
    coef: float = Field(default=1.0, gt=0)
    """The value loss's weight."""
    clip: float | None = Field(default=0.2, gt=0)
    """How far a value may move in a step and still be pushed further."""


class DPOSettings(Settings):
    """These settings control learning from pairs of a chosen and a rejected reply."""

    beta: float = Field(default=0.1, gt=0)
    """A higher beta keeps the model closer to the starting model."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The chance that a pair is the wrong way round."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """sigmoid is the original DPO loss. ipo (not the objective of that name) draws the margin to 1 / (2 beta)."""


class KTOSettings(Settings):
    """These settings control learning from single replies that are labelled as desirable or undesirable."""

    beta: float = Field(default=0.1, gt=0)
    """A higher beta keeps the model closer to the starting model."""
    desirable_weight: float = Field(default=1.0, gt=0)
    """The weight of a row whose label is true. Raise it if such rows are the fewer."""
    undesirable_weight: float = Field(default=1.0, gt=0)
    """The weight of a row whose label is false. Raise it if such rows are the fewer."""


class ORPOSettings(Settings):
    """These settings control ORPO, which is SFT on each pair's chosen reply with a penalty on the rejected one."""

    beta: float = Field(default=0.1, gt=0)
    """The weight of the odds-ratio term beside the cross-entropy."""


class SimPOSettings(Settings):
    """These settings control SimPO, which learns from pairs with no reference model."""

    beta: float = Field(default=2.0, gt=0)
    """A reply's reward is beta times its mean log-probability."""
    gamma: float = Field(default=0.5, ge=0)
    """How far the chosen reply's reward should be above the rejected one's."""


class DistillSettings(Settings):
    """These settings control how the model matches a teacher's distribution at each token of some demonstrations."""

    divergence: Annotated[
        Literal["forward_kl", "reverse_kl", "js", "skewed_forward_kl", "skewed_reverse_kl", "adaptive_kl"],
        also_called(js_divergence="js"),
    ] = "forward_kl"
    """forward_kl, reverse_kl, js, skewed_forward_kl, skewed_reverse_kl or adaptive_kl."""
    weight: float = Field(default=0.5, gt=0, le=1)
    """The divergence's share of the loss. The rest is cross-entropy on the demonstrations."""
    temperature: float = Field(default=1.0, gt=0)
    """Both models' logits are divided by this, in the divergence. There is no factor of its square."""
    teacher_temperature: float = Field(default=1.0, gt=0)
    """The teacher's logits are divided by this as well."""
    top_k: int | None = Field(default=None, ge=1)
    """Compare only the teacher's likeliest tokens, and all the rest as one. Unset, it is the whole vocabulary."""
    on_prompt: bool = False
    """Learn the prompt's tokens too, and not only the assistant's."""
    skew: float = Field(default=0.1, gt=0, lt=1)
    """In a skewed KL(a || b), the share of a that is mixed into b."""
    tail_mass: float = Field(default=0.5, gt=0, lt=1)
    """For adaptive_kl, the teacher's least likely tokens up to this mass are its tail."""
