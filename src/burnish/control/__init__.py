"""This package trains small control policies on Gymnasium environments, with losses that ignore padding."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from burnish.control.batch import Batch
    from burnish.control.losses import (
        Loss,
        a2c_loss,
        adapted_beta,
        cloning_loss,
        odt_loss,
        ppo_kl_loss,
        ppo_loss,
        redq_loss,
        reinforce_loss,
        rnd_loss,
    )
    from burnish.control.policies import Agent, load

__all__ = [
    "Agent",
    "Batch",
    "Loss",
    "a2c_loss",
    "adapted_beta",
    "cloning_loss",
    "load",
    "odt_loss",
    "ppo_kl_loss",
    "ppo_loss",
    "redq_loss",
    "reinforce_loss",
    "rnd_loss",
]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that reading the settings does not load torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "policies" if name in ("Agent", "load") else "losses"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
