"""A small random copy of a model that keeps every kind of layer, and makes what each layer does easy to see."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.models.vision import processor_of

VOCABULARY = 64
MOST_PARAMETERS = 200_000_000
# A short probe must cross every window and reach every cap.
_REACH = {
    "sliding_window": 4,
    "attention_chunk_size": 4,
    "window_size": 4,
    "keep_window_size": 4,
    "index_topk": 4,
    "attn_logit_softcapping": 2.0,
}
_WIDTHS = {
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("intermediate_size_mlp", "n_inner", "ffn_dim"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **{"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
}


def decoder_layers(network: Any) -> list[GradientCheckpointingLayer]:
    """The outermost ones: to checkpoint a layer within a layer would give a wrong gradient."""
    layers = [module for module in network.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    inner = {module for layer in layers for child in layer.children() for module in child.modules()}
    return [layer for layer in layers if layer not in inner]


def shrunken_copy(network: Any, pictured: Mapping[str, Any] | None = None) -> Any | None:
    """The first of three ways to shrink that gives a model which runs, with stock eager attention, on the host.

    One that sees must also run on the inputs `pictured`, whose ids are the real model's.
    """
    for narrow, shallow in ((True, True), (True, False), (False, True)):
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            config = _shrunken_config(network, narrow, shallow)
            with torch.device("meta"):
                if type(network)._from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                    continue
            small = type(network)._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
            _randomise(small)
            small(input_ids=torch.tensor([[1, 2, 3]]), use_cache=False)
            if pictured is not None:
                small.picture_processor = processor_of(network)
                small.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0] % VOCABULARY)
                small(**pictured, use_cache=False)
            return small
    return None


def _shrunken_config(network: Any, narrow: bool, shallow: bool) -> Any:
    config = copy.deepcopy(network.config)
    text = config.get_text_config()
    if getattr(text, "pad_token_id", None) is not None:
        text.pad_token_id = 0
    _lower(text, {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY, **_REACH})
    for name in config.sub_configs:
        if getattr(config, name) is not text:
            _lower(getattr(config, name), {"num_hidden_layers": 1, "depth": 1})
    vision = getattr(config, "vision_config", None) if processor_of(network) else None
    if getattr(vision, "deepstack_visual_indexes", None):
        vision.deepstack_visual_indexes = [0]  # type: ignore[union-attr]
    if narrow:
        heads = text.num_attention_heads
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
        kv_heads = 2 if (getattr(text, "num_key_value_heads", None) or heads) < heads else 4
        _lower(text, _WIDTHS)
        if heads > 4:
            _lower(text, {"num_attention_heads": 4, "num_key_value_heads": kv_heads, "hidden_size": 4 * head_dim})
        if vision is not None:
            _narrow_encoder(vision, text.hidden_size)
    if shallow:
        _keep_first_of_each_kind(text, decoder_layers(network))
    return config


def _narrow_encoder(vision: Any, output: int) -> None:
    inner, outer = ("embed_dim", "hidden_size") if hasattr(vision, "embed_dim") else ("hidden_size", "out_hidden_size")
    heads = "num_heads" if hasattr(vision, "num_heads") else "num_attention_heads"
    head_dim = getattr(vision, inner) // getattr(vision, heads)
    _lower(vision, {heads: 1, inner: head_dim, outer: output, "intermediate_size": 64})


def _lower(config: Any, limits: dict[str, Any]) -> None:
    for name, limit in limits.items():
        current = getattr(config, name, None)
        if isinstance(current, int | float) and current > limit:
            setattr(config, name, limit)


def _keep_first_of_each_kind(text: Any, layers: list[GradientCheckpointingLayer]) -> None:
    count = text.num_hidden_layers
    by_layer = {name: value for name, value in vars(text).items() if isinstance(value, list) and len(value) == count}
    kinds = [
        ([type(module) for module in layer.modules()], [values[index] for values in by_layer.values()])
        for index, layer in enumerate(layers[:count])
    ]
    depth = min(count, max(2, 1 + max(kinds.index(kind) for kind in kinds)))
    text.num_hidden_layers = depth
    for name, values in by_layer.items():
        setattr(text, name, values[:depth])


def _randomise(network: Any) -> None:
    """A stock initialisation is so small that a layer which mixes the wrong tokens would barely show."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * parameter.shape[-1] ** -0.5
        else:
            parameter.data = parameter.data.round() + 0.2 * noise
