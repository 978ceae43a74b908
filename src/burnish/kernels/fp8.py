"""This module quantises weights to fp8 (e4m3), scaled by tensor or by block, under the names that engines read."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.protocols import OnDemand

BLOCK = 128
LARGEST = 448.0  # the largest value of e4m3
# The matrices of numbered layers are quantised, but not the routers of experts, whose choices a rounding would flip.
_LAYER, _ROUTER = re.compile(r"\.\d+\."), re.compile(r"(?:gate|router)\.weight$|conv|bias$")


def applies(name: str, weight: Tensor) -> bool:
    return weight.ndim >= 2 and bool(_LAYER.search(name)) and not _ROUTER.search(name)


def quantise(weight: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Return a weight [..., rows, columns] in e4m3, and each matrix's or block's scale. Edge blocks may be short."""
    rows, columns = (BLOCK, BLOCK) if mode == "block" else weight.shape[-2:]
    padded = F.pad(weight.abs().float(), (0, -weight.shape[-1] % columns, 0, -weight.shape[-2] % rows))
    largest = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).amax((-1, -3))
    scale = torch.where(largest > 0, largest / LARGEST, 1.0)
    return (weight / _spread(scale, weight, mode)).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), scale


def rounded(weight: Tensor, mode: str) -> Tensor:
    """Return a weight quantised and dequantised, which gives the values that an engine would multiply by."""
    narrow, scale = quantise(weight, mode)
    return narrow.float() * _spread(scale, weight, mode)


class Rounded(OnDemand):
    """Rounded is a mapping of weights that rounds each one through fp8 as it is read."""

    def __init__(self, weights: Mapping[str, Tensor], mode: str) -> None:
        def read(name: str) -> Tensor:
            weight = weights[name]
            return rounded(weight, mode) if applies(name, weight) else weight

        super().__init__(weights, read)


def as_checkpoint(
    tensors: Iterable[tuple[str, Tensor]], mode: str, dtype: torch.dtype, whole: list[str]
) -> Iterator[tuple[str, Tensor]]:
    """Yield a checkpoint's tensors. Unquantised ones go in `dtype`, and such matrices' modules are added to `whole`."""
    for name, weight in tensors:
        if mode != "off" and applies(name, weight):
            narrow, scale = quantise(weight, mode)
            yield name, narrow
            yield (f"{name}_scale_inv", scale) if mode == "block" else (f"{name}_scale", scale.squeeze((-1, -2)))
        else:
            if weight.ndim > 1:
                whole.append(name.removesuffix(".weight"))
            yield name, weight.to(dtype)


def description(mode: str, whole: list[str]) -> dict[str, Any]:
    """Return the `quantization_config` of an fp8 checkpoint in which the modules `whole` are not quantised."""
    kept = sorted({*whole, "lm_head"})
    form = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    size = [BLOCK, BLOCK] if mode == "block" else None
    return form | {"weight_block_size": size, "ignored_layers": kept, "modules_to_not_convert": kept}


def _spread(scale: Tensor, weight: Tensor, mode: str) -> Tensor:
    if mode != "block":
        return scale
    return scale.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., : weight.shape[-2], : weight.shape[-1]]
