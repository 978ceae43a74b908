"""This module tells, before any weights load, whether a run's models can have a layout, and what a rank then holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from burnish.core.settings import ClusterSettings
from burnish.parallel.context import check_rows_can_be_dealt
from burnish.parallel.cut import Cut
from burnish.parallel.experts import check_experts_can_be_dealt
from burnish.parallel.stages import check_cut


def check_layout(networks: Sequence[Any], settings: ClusterSettings) -> None:
    """Refuse axes that one of the networks cannot be split along. They are on the meta device, the policy's first."""
    stages, _, context, tensor = settings.mesh_shape.values()
    if (ways := settings.expert_parallel or 1) > 1:
        check_experts_can_be_dealt(networks, ways)
    for network in dict.fromkeys(networks):
        if context > 1:
            check_rows_can_be_dealt(network, context, tensor)
        if stages > 1:
            check_cut(network, Cut(stages, settings.pipeline_chunks))


def adapters_of_a_rank(shapes: Mapping[str, torch.Size], settings: ClusterSettings) -> int:
    """Count the parameters of adapters that a rank holds. Those of experts are the ones with three axes."""
    dealt = (shape.numel() // ((len(shape) == 3 and settings.expert_parallel) or 1) for shape in shapes.values())
    return sum(dealt) // settings.mesh_shape["pipeline"]
