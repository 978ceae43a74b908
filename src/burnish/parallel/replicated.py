"""This module trains a model that every rank holds whole, which is how ranks hold a base in nf4."""

from collections.abc import Callable
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from burnish.models.policy import ParamScope
from burnish.models.tier import decoder_layers
from burnish.parallel.fsdp import _all_reduce, _gradient


class Replicated(ParamScope):
    """This scope gathers nothing, and sums the gradients once an update. `tick` reports progress."""

    def __init__(self, network: Any, world: DeviceMesh, tick: Callable[[], None]) -> None:
        self.network, self._world = network, world
        for layer in decoder_layers(network):
            layer.register_forward_pre_hook(lambda *_: tick(), prepend=True)

    def sum_gradients(self) -> None:
        _all_reduce([_gradient(weight) for weight in self.network.parameters() if weight.requires_grad], self._world)
