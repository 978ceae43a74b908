"""This module finds the weights that are only ever multiplied in 16 bits, and holds a frozen model's so, or in nf4."""

import contextlib
import inspect
import re
from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.kernels.device import Device
from burnish.kernels.embedding import Embedding
from burnish.kernels.linear import Linear
from burnish.kernels.nf4 import NF4, nf4_bytes
from burnish.models.experts import expert_stacks
from burnish.models.fast import FAMILIES, adopt_products
from burnish.models.hybrid import HYBRIDS
from burnish.models.tier import decoder_layers

_ROUTER = re.compile(r"\.(gate|shared_expert_gate)$|\.router\b")


def projections(network: Any) -> dict[str, Any]:
    """Return the decoder's linear layers by name, except routers and layers whose parent reads their weight."""
    owners = {module for layer in decoder_layers(network) for module in layer.modules()}
    return {
        f"{path}.{name}": layer
        for path, owner in network.named_modules()
        if owner in owners
        for name, layer in owner.named_children()
        if isinstance(layer, nn.Linear | Conv1D)
        and not _ROUTER.search(f"{path}.{name}")
        and name not in read_directly(owner.__class__)
    }


@cache
def read_directly(kind: type) -> set[str]:
    """Name the layers whose weight a class reads itself, as Mamba's mixer does. It would skip their adapters."""
    with contextlib.suppress(OSError, TypeError):
        source = re.sub(r"def __init__.*?(?=\n    def |$)", "", inspect.getsource(kind), flags=re.DOTALL)
        return set(re.findall(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))", source))
    return set()


def narrow_weights(network: Any, dtype: torch.dtype, device: Device) -> set[str]:
    """Name the decoder layers' weights that are only multiplied in a 16-bit `dtype`, so storing them so is exact."""
    plain = {f"{name}.weight" for name, layer in projections(network).items() if type(layer) in (nn.Linear, Linear)}
    experts = expert_stacks(network) if device.groups_experts else set()
    return plain | experts if dtype != torch.float32 else set()


def frozen_narrow_weights(network: Any, dtype: torch.dtype, device: Device, nf4: Collection[str] = ()) -> set[str]:
    """Name the weights that a frozen model holds in 16 bits, beside those that it holds in `nf4`.

    They include the head and the embedding where the head would otherwise need a 16-bit copy, or the rest is in nf4,
    but only in the families whose code is known never to take a dtype from those two.
    """
    narrow = narrow_weights(network, dtype, device)
    known = type(network).__name__.removesuffix("ForCausalLM") in (*FAMILIES, *HYBRIDS.values())
    if narrow and known and (device.copies_weights or nf4):
        narrow |= {"model.embed_tokens.weight", "lm_head.weight"}
    return narrow.difference(nf4)


def frozen_bytes(network: Any, dtype: torch.dtype, device: Device, nf4: Collection[str] = ()) -> int:
    """Return the size of a frozen model's weights, of which those named in `nf4` are held in four bits."""
    narrow, weights = frozen_narrow_weights(network, dtype, device, nf4), dict(network.named_parameters())
    plain = sum((2 if name in narrow else 4) * weight.numel() for name, weight in weights.items() if name not in nf4)
    quantised = sum(nf4_bytes(weights[name].numel()) for name in nf4)
    return plain + quantised + copy_bytes(network, dtype, device, narrow.union(nf4))


def copy_bytes(network: Any, dtype: torch.dtype, device: Device, narrow: Collection[str] = ()) -> int:
    """Return the size of the 16-bit copy of a model's weights. The weights named in `narrow` need no copy."""
    if dtype == torch.float32 or not device.copies_weights:
        return 0
    linear = {f"{name}.weight" for name, layer in network.named_modules() if type(layer) in (nn.Linear, Linear)}
    return sum(2 * network.get_parameter(name).numel() for name in (linear | expert_stacks(network)) - set(narrow))


def freeze(network: Any, dtype: torch.dtype, device: Device) -> Any:
    """Freeze a network in place, with its narrow weights in `dtype`, and return it. It may be on the meta device."""
    nf4 = [name for name, weight in network.named_parameters() if isinstance(weight, NF4)]
    for name in frozen_narrow_weights(network, dtype, device, nf4):
        weight = network.get_parameter(name)
        weight.data = weight.data.to(dtype)
    adopt_products(network, dtype, device)
    if network.get_input_embeddings().weight.dtype != torch.float32:
        Embedding.adopt(network.get_input_embeddings())
    return network.requires_grad_(False)
