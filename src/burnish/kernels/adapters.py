"""A LoRA adapter is held as two more parameters of a layer, under the names that peft saves them by."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


def adapt(layer: Any, down: Tensor, up: Tensor, scale: float, on: Callable[[], bool] = lambda: True) -> None:
    """Make a layer act as if scale * up [outputs, rank] @ down [rank, inputs] were added to its weight.

    A `Linear` applies its adapter itself. Any other kind of layer gets a hook, which acts while `on()` is true.
    """

    def add(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if hasattr(layer, "compute_dtype") or not on():  # The layer may have become a `Linear` since.
            return output
        return output + scale * F.linear(F.linear(inputs[0], layer.lora_A.weight), layer.lora_B.weight)

    layer.lora_A, layer.lora_B = nn.ParameterDict({"weight": down}), nn.ParameterDict({"weight": up})
    layer.lora_scale = scale
    if not hasattr(layer, "compute_dtype"):
        layer.register_forward_hook(add)


def adapt_like(small: nn.Module, network: nn.Module) -> None:
    """Give a small copy random adapters where the network has any. New adapters add 0, so a skip would not show."""
    generator = torch.Generator().manual_seed(0)
    for name in adapted_layers(network):
        with contextlib.suppress(AttributeError):  # The copy has fewer layers.
            if isinstance(layer := small.get_submodule(name), nn.Linear):
                down = torch.randn(2, layer.in_features, generator=generator) * layer.in_features**-0.5
                up = torch.randn(layer.out_features, 2, generator=generator)
                adapt(layer, down.to(layer.weight.device), up.to(layer.weight.device), 0.5)


def adapted_layers(network: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in network.named_modules() if hasattr(module, "lora_A")}


def adapter_weights(network: nn.Module) -> dict[str, Tensor]:
    """Return a network's adapter weights by name, uncopied. The result is empty if it has no adapters."""
    return {name: weight.detach() for name, weight in network.named_parameters() if name.endswith((DOWN, UP))}


def joined(layers: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Join the adapters of layers that share an input: down [all ranks, inputs] and up [all outputs, all ranks]."""
    downs, ups = [], []
    for layer in layers:
        if not layer.lora_scale:
            ups.append(layer.weight.new_zeros(layer.out_features, 0, dtype=torch.float32))
            continue
        down, up = layer.lora_A.weight, layer.lora_B.weight
        if (split := layer.split) is not None:  # Each tensor-parallel rank holds the whole adapter, and uses its part.
            size, rank = dist.get_world_size(split.group), dist.get_rank(split.group)
            down, up = (down, up.chunk(size)[rank]) if split.by_outputs else (down.chunk(size, 1)[rank], up)
        downs.append(down)
        ups.append(up * layer.lora_scale)
    return torch.cat(downs), torch.block_diag(*ups) if len(ups) > 1 else ups[0]
