"""This module estimates the memory that a model takes besides its weights."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from burnish.core.tree import build_tree
from burnish.kernels.device import Device
from burnish.models.frozen import projections
from burnish.models.policy import Policy


def cache_bytes_per_token(policy: Policy) -> int:
    text = policy.network.config.get_text_config()
    try:
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        width = text.num_key_value_heads * head_dim
    except Exception:  # The family has no grouped heads, or its layers differ.
        width = text.hidden_size
    return 2 * policy.tier.cache_dtype.itemsize * text.num_hidden_layers * width


def packed_bytes(network: Any, dtype: torch.dtype, device: Device, native: bool, nf4: Collection[str] = ()) -> int:
    """Return the size of the weights that the embedded sampler packs, which it does only where that is faster.

    The weights named in `nf4` are never packed.
    """
    head = network.get_output_embeddings().weight.numel()
    matrices = head + sum(
        layer.weight.numel() for name, layer in projections(network).items() if f"{name}.weight" not in nf4
    )
    packs = not device.copies_weights and native == (dtype == torch.bfloat16)
    return dtype.itemsize * matrices if packs else 0


def activation_bytes_per_token(policy: Policy) -> int:
    """Measure a token's activations, as the growth in what autograd saves from a short sequence to a longer one."""
    return max((_saved_bytes(policy, 8) - _saved_bytes(policy, 4)) // 4, cache_bytes_per_token(policy))


def _saved_bytes(policy: Policy, length: int) -> int:
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        policy.tier.hidden(build_tree([list(range(length))]))
    return sum(storage.nbytes() for storage in saved.values())
