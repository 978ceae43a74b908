"""This module says which of a model's weights are held in nf4, and reads the checkpoints that bitsandbytes wrote.

bitsandbytes itself is never imported. On a CPU, importing it fetches a kernel from the hub.
"""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from burnish.core.errors import BurnishError
from burnish.kernels.nf4 import BLOCK, LEVELS, NF4, quantise
from burnish.models.experts import expert_stacks
from burnish.models.frozen import projections
from burnish.models.source import Source
from burnish.models.tier import decoder_layers

_STATE = ".quant_state.bitsandbytes__nf4"  # Under a weight's name with this ending lies JSON that describes it.
_PARTS = (_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def nf4_weights(name: str, network: Any, published: Mapping[str, Any] | None) -> set[str]:
    """Name the weights of the decoder's linear layers and experts, but for those that a published config skips."""
    layers, stacks = projections(network), expert_stacks(network)
    inner = {weight for layer in decoder_layers(network) for weight in layer.parameters() if weight.ndim == 3}
    experts = {key for key, weight in network.named_parameters() if weight in inner and "expert" in key}
    fix = "Choose the model that it was quantised from" if published else "Unset lora.base"
    if others := sorted(experts - stacks):
        raise BurnishError(f"{name} multiplies by {others[0]} in code of its own, which cannot read nf4. {fix}.")
    linear = {f"{key}.weight" for key, layer in layers.items() if type(layer) is nn.Linear}
    if not linear or any(isinstance(layer, Conv1D) for layer in layers.values()):
        raise BurnishError(f"The layers of {name} are not torch's plain Linear, so they cannot be held in nf4. {fix}.")
    skipped = (published or {}).get("llm_int8_skip_modules")
    return {key for key in linear | stacks if should_convert_module(key.removesuffix(".weight"), skipped)}


def quantised(network: Any, name: str, weight: Tensor, device: torch.device) -> NF4:
    """Return one of a network's weights in nf4. Its blocks lie along the inputs, however a stack stores them."""
    if getattr(network.get_submodule(name.rpartition(".")[0]), "is_transposed", False):
        return quantise(weight.mT, device).swapped()
    return quantise(weight, device)


def write_description(network: Any, held: Collection[str], file: Path) -> None:
    """Write the arguments of the BitsAndBytesConfig with which transformers quantises just the linear layers `held`."""
    linear = (name for name, layer in network.named_modules() if isinstance(layer, nn.Linear))
    skipped = [name for name in linear if f"{name}.weight" not in held]
    described = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}
    file.write_text(json.dumps(described | {"llm_int8_skip_modules": skipped}, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def published_weights(name: str, source: Source) -> Iterator[dict[str, Any]]:
    """Yield a checkpoint's weights by name. Each is read when it is indexed, and a quantised one gives an NF4."""
    index = source.find("model.safetensors.index.json")
    shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(source.require(shard), "pt")) for shard in sorted(shards)]
        stored = {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118 (it is no dict)
        for key in [key.removesuffix(_STATE) for key in stored if key.endswith(_STATE)]:
            parts = {ending: stored.pop(key + ending) for ending in ("", *_PARTS) if key + ending in stored}
            stored[key] = _StoredWeight(f"The model {name} stores {key}", parts)
        yield stored


class _StoredWeight:
    """A _StoredWeight reads the tensors that bitsandbytes saved for one weight. They may lie in several shards."""

    def __init__(self, about: str, parts: Mapping[str, Any]) -> None:
        self._about, self._parts = about, parts

    def __getitem__(self, _: Any) -> NF4:
        parts = {ending: part[...] for ending, part in self._parts.items()}
        state, scales = json.loads(parts[_STATE].numpy().tobytes()), parts[".absmax"]
        size, count = state["blocksize"], torch.Size(state["shape"]).numel()
        codes, blocks = parts[""].flatten().view(torch.uint8), -(-count // BLOCK)  # Any type may hold the bytes.
        if size % BLOCK or not torch.equal(parts[".quant_map"].float(), torch.tensor(LEVELS, device="cpu")):
            fix = "Choose the model that it was quantised from, and set lora.base to nf4"
            raise BurnishError(f"{self._about} with other levels than nf4's, or in blocks of under {BLOCK}. {fix}.")
        if len(scales) != -(-count // size) or len(codes) < count / 2:
            raise BurnishError(f"{self._about} with too few codes or scales for its shape. Fetch or save it again.")
        if ".nested_absmax" in parts:  # With double quantisation, the scales have 8-bit codes and scales of their own.
            outer = parts[".nested_absmax"].float().repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = parts[".nested_quant_map"].float()[scales.int()] * outer + state["nested_offset"]
        codes = F.pad(codes, (0, blocks * BLOCK // 2 - len(codes)))  # This also copies them out of the file.
        return NF4(codes.view(blocks, -1), scales.float().repeat_interleave(size // BLOCK)[:blocks], state["shape"])
