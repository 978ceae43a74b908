"""Small control policies on Gymnasium, and losses that padding cannot touch."""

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
    """On first use, so that reading the settings loads no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'agent' if name in ('Agent', 'load') else 'losses'}"), name)
