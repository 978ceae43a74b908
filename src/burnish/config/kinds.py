"""The kinds of run, each with its own settings."""

from collections.abc import Mapping
from typing import Any

from burnish.config.base import RunConfig
from burnish.config.control import ControlConfig
from burnish.config.diffusion import DiffusionConfig
from burnish.config.schema import Config
from burnish.core.errors import BurnishError, suggestion

KINDS: dict[str, type[RunConfig]] = {"language": Config, "diffusion": DiffusionConfig, "control": ControlConfig}


def kind_of(layer: Mapping[str, Any]) -> type[RunConfig]:
    kind = str(layer.get("kind", "language"))
    if kind not in KINDS:
        raise BurnishError(f"kind is {kind!r:.60}.{suggestion(kind.lower(), KINDS)} Choose from {', '.join(KINDS)}.")
    return KINDS[kind]
