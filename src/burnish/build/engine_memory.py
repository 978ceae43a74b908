"""How much of the learner's GPU an engine that shares it is given."""

import math
from typing import Any

import torch

from burnish.core.errors import BurnishError
from burnish.kernels.device import free_memory
from burnish.models.files import ModelFiles
from burnish.samplers.server import USUAL_SHARE, Needs, Server

WORKING_BYTES = 2 * 2**30  # for an engine's activations and graphs


def memory_share(server: Server, files: ModelFiles, needs: Needs, fp8: bool, device: torch.device) -> float:
    """Return a share that holds the weights and the cache of one whole context, without which no engine starts."""
    itemsize, text = getattr(torch, needs.dtype).itemsize, files.config.get_text_config()
    free, total = free_memory(device), torch.accelerator.get_memory_info(device)[1]
    whole = total if server.share_is_of_total else free
    room = math.floor(100 * free / whole) / 100 * whole
    weights, context = files.count_parameters() * (1 if fp8 else itemsize), needs.context_length or 0

    def needed(tokens: int) -> int:
        return weights + WORKING_BYTES + itemsize * _cached_numbers(text, tokens)

    if needed(context) > room:
        fitting = [2**power for power in range(8, 24) if needed(2**power) <= room]
        way = f"set rollout.max_episode_tokens to {fitting[-1]} or less" if fitting else "choose a smaller model"
        raise BurnishError(
            f"{server.name} needs {needed(context) / 1e9:.1f} GB for {files.name}, of which "
            f"{(needed(context) - needed(0)) / 1e9:.1f} are the cache of one context of {context:,} tokens, but "
            f"{free / 1e9:.1f} GB are free on {device}. Give it a GPU of its own with cluster.samplers, or {way}."
        )
    return round(min(max(USUAL_SHARE, math.ceil(100 * needed(context) / whole) / 100), room / whole), 2)


def _cached_numbers(text: Any, tokens: int) -> int:
    """Count the keys and values that all layers keep for one sequence. A recurrent layer keeps none."""
    if rank := getattr(text, "kv_lora_rank", None):  # Latent attention keeps one vector in place of both.
        width = rank + text.qk_rope_head_dim
    else:
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        width = 2 * heads * (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
    window = min(tokens, getattr(text, "sliding_window", None) or tokens)
    kept = {"sliding_attention": window, "linear_attention": 0, "conv": 0, "mamba": 0}
    layers = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    return width * sum(kept.get(layer, tokens) for layer in layers)
