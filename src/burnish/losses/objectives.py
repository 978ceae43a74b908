"""An objective maps one episode's Tokens to a gain for each token, of shape [tokens], which training maximises.

The built-in objectives are written just as a user's own is. In their formulas, r is the probability ratio, A is the
advantage, and sg stops the gradient.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from burnish.core.references import resolve
from burnish.losses.settings import LossSettings
from burnish.losses.tokens import Tokens

Objective = Callable[[Tokens], Tensor]


def clip(tokens: Tokens, eps_low: float, eps_high: float, dual_clip: float | None) -> Tensor:
    """Return PPO's clipped objective, min(r A, clip(r) A). Where A < 0, the result is at least dual_clip * A."""
    ratio = tokens.ratio
    bounded = torch.where(tokens.advantage > 0, ratio.clamp(max=1 + eps_high), ratio.clamp(1 - eps_low, dual_clip))
    return bounded * tokens.advantage


def gspo(tokens: Tokens, eps_low: float, eps_high: float, dual_clip: float | None) -> Tensor:
    """Return GSPO's objective: `clip` with the episode's geometric mean of r, and each token's own gradient."""
    anchor = (tokens.logp - tokens.log_ratio.mean()).detach()
    return clip(replace(tokens, anchor_logp=anchor), eps_low, eps_high, dual_clip)


def cispo(tokens: Tokens, eps_low: float, eps_high: float) -> Tensor:
    """Return CISPO's objective, sg(clip(r)) A logp, in which a clipped token keeps a gradient."""
    return tokens.ratio.detach().clamp(1 - eps_low, 1 + eps_high) * logp(tokens)


def sapo(tokens: Tokens, tau_pos: float, tau_neg: float) -> Tensor:
    """Return SAPO's objective, which replaces the clip with a smooth gate: (4 / tau) sigmoid(tau (r - 1)) A."""
    positive, negative = (4 / tau * torch.sigmoid(tau * (tokens.ratio - 1)) for tau in (tau_pos, tau_neg))
    return torch.where(tokens.advantage > 0, positive, negative) * tokens.advantage


def topr(tokens: Tokens) -> Tensor:
    """Return TOPR's objective: A logp, weighted by sg(min(r, 1)) where A is not positive."""
    return torch.where(tokens.advantage > 0, 1, tokens.ratio.detach().clamp(max=1)) * logp(tokens)


def ratio(tokens: Tokens, ratio_cap: float | None, form: str) -> Tensor:
    """Return the importance-weighted objective, r A or sg(r) A logp. The cap limits r but leaves a gradient."""
    weight = tokens.ratio.detach().clamp(0, ratio_cap)
    return weight * tokens.advantage * (tokens.logp if form == "score" else (tokens.logp - tokens.logp.detach()).exp())


def logp(tokens: Tokens) -> Tensor:
    """Return the REINFORCE objective, A logp, which has no importance weight."""
    return tokens.advantage * tokens.logp


_BUILT_IN: dict[object, Callable[..., Tensor]] = {f.__name__: f for f in (clip, gspo, cispo, sapo, topr, ratio, logp)}


def choose_objective(settings: LossSettings) -> Objective:
    """Return the configured objective with its arguments bound. A built-in's are the settings of the same names."""
    if settings.custom:
        return partial(resolve("loss.objective", settings.objective), **settings.args)
    function = _BUILT_IN[settings.objective]
    _, *names = inspect.signature(function).parameters
    return partial(function, **{name: getattr(settings, name) for name in names})
