"""Ready-made environments."""

from burnish.envs.base import Environment

BUILT_IN: dict[str, Environment] = {}
