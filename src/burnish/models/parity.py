"""The parity check picks a model's tier, since recurrent and convolution layers bypass the attention hook silently."""

import contextlib
import copy
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.core.errors import BurnishError, first_line
from burnish.core.images import Picture, Placed, keyed
from burnish.core.records import Call, Sampling
from burnish.core.tree import build_tree
from burnish.kernels.linear import Linear, adapt_like
from burnish.models.fast import FastTier
from burnish.models.files import quiet_transformers
from burnish.models.general import GeneralTier
from burnish.models.tier import Tier, body_of, decoder_layers
from burnish.models.vision import VisionInputs, has_encoder, processor_of

VOCABULARY = 64
MOST_PARAMETERS = 200_000_000
# The small copy gets these limits, so that a short probe crosses every window and reaches every soft cap.
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "keep_window_size", "index_topk")
_REACH = {**dict.fromkeys(_WINDOWS, 4), "attn_logit_softcapping": 2.0}
_WIDTHS = {
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("intermediate_size_mlp", "n_inner", "ffn_dim"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **{"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
TOLERANCE = 1e-3  # relative to the largest value; rounding stays below 1e-5, and a wrong layer is above 1e-2
_BY_ITS_OWN_RULE = "it places a picture's tokens, or lets them attend, by a rule of its own"
_OUTSIDE_ATTENTION = "some of its layers mix tokens outside the attention function"
# (prompt, reply): two prompts of unequal length, a fork inside a reply, and replies that end at different steps.
_PROBE = [
    ([5, 9, 14, 3, 22, 7], [11, 4, 19, 8, 27, 6, 13]),
    ([5, 9, 14, 3, 22, 7], [11, 4, 30]),
    ([5, 9, 17, 21], [25, 12, 10, 16, 29]),
    ([5, 9, 14, 3, 22, 7], [18, 24, 15, 20, 28, 26]),
]


def shrunken_copy(network: Any, pictured: Mapping[str, Any] | None = None) -> Any | None:
    """Return a small random copy of a network that runs on the CPU with eager attention, or None if none runs.

    Three ways to shrink are tried. A vision model must also run on `pictured`, whose ids are the real model's.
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


def with_small_experts(network: Any) -> Any:
    """Return a model on the meta device with few and narrow experts. It may shrink where its heads cannot be cut."""
    config = copy.deepcopy(network.config)
    _lower(config.get_text_config(), _WIDTHS)
    with torch.device("meta"):
        return type(network)._from_config(config)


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
    """Draw large random weights. With the stock ones, a layer that mixes the wrong tokens would barely show."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_matrix = parameter.ndim > 1
        parameter.data = noise * parameter.shape[-1] ** -0.5 if is_matrix else parameter.data.round() + 0.2 * noise


@dataclass(frozen=True)
class _Probe:
    prompt: list[int]
    reply: list[int]
    inputs: dict[str, Any]  # the stock model's arguments for this sequence
    media: tuple[Placed, ...] = ()


@torch.no_grad()
def choose_tier(network: Any, dtype: torch.dtype) -> tuple[Tier, str]:
    """Return the fastest tier that matches transformers on a small random copy, and why any faster one failed.

    The copy is on the CPU, so no GPU kernel can cost a model its tier. GPU kernels are checked one by one.
    """
    with quiet_transformers():
        pictured = _picture_probes(network)
        probes = [_Probe(prompt, reply, {"input_ids": torch.tensor([prompt + reply])}) for prompt, reply in _PROBE]
        probes += pictured
        small = shrunken_copy(network, pictured[0].inputs if pictured else None)
        reason = "no small copy of it could be made for the parity check"
        if small is not None:
            adapt_like(small, network)
        elif pictured:  # If the processor's settings are why no copy runs, this raises an error that says so.
            VisionInputs(network).rows(build_tree([keyed(pictured[1].prompt, pictured[1].media)]))
        model = network if small is None else small
        inputs = [BatchFeature(probe.inputs).to(model.device) for probe in probes]
        stock = [body_of(model)(**each, use_cache=False).last_hidden_state[0] for each in inputs]
        check = partial(_disagreement, probes, stock)
        if small is not None:
            for tuned in (True, False):
                if not (fault := check(copy.deepcopy(small), partial(FastTier, tuned=tuned))):
                    remark = "" if tuned else f"its tuned layers failed the parity check: {reason}"
                    return FastTier(network, tuned=tuned, dtype=dtype), remark
                reason = fault
        for positioned in (False, True):
            if not check(model, partial(GeneralTier, positioned=positioned)):
                return GeneralTier(network, positioned=positioned), reason
        if (pictured or has_encoder(network.config)) and (fault := check(model, partial(GeneralTier, cached=False))):
            raise _refusal(network, fault)
    return GeneralTier(network, cached=False), reason + "; it samples without a cache"


def agree(ours: Tensor, stock: Tensor) -> bool:
    return ours.shape == stock.shape and bool((ours - stock).abs().max() <= TOLERANCE * stock.abs().max())


def _refusal(network: Any, reason: str) -> BurnishError:
    how = " with pictures" if processor_of(network) else ""
    fix = "Choose another, such as SmolVLM or Qwen3-VL"
    return BurnishError(f"This {network.config.model_type} model cannot be trained exactly{how}: {reason}. {fix}.")


def _picture_probes(network: Any) -> list[_Probe]:
    """Return a probe with two pictures of different shapes, and one with the second in the place of the first."""
    if (processor := processor_of(network)) is None:
        return []
    if not hasattr(body_of(network), "get_image_features"):
        raise _refusal(network, "its pictures do not enter it as tokens")
    wide, tall, probes = _noise(224, 56), _noise(64, 168), []
    for pictures in ([tall, wide], [wide]):
        inputs = processor.inputs("a" + f"{processor.placeholder}b" * len(pictures) + " 1, 2, 3, 4", pictures)
        ids, media, start = inputs["input_ids"][0].tolist(), [], 0
        for picture in pictures:
            own = list(processor.expand(picture).ids)
            start = next((at for at in range(start, len(ids)) if ids[at : at + len(own)] == own), -1)
            if start < 0:
                raise _refusal(network, "a picture's tokens depend on what stands beside it")
            media.append(Placed(start, start + len(own), picture))
            start += len(own)
        probes.append(_Probe(ids[:-3], ids[-3:], inputs, tuple(media)))
    return probes


def _noise(width: int, height: int) -> Picture:
    return Picture(b"P6 %d %d 255\n" % (width, height) + random.Random(width).randbytes(3 * width * height))


def _disagreement(probes: list[_Probe], stock: list[Tensor], network: Any, make_tier: Callable[[Any], Tier]) -> str:
    """Say how a tier differs from the stock model run on each sequence alone, or return "" if it does not."""
    tree = build_tree([keyed(probe.prompt + probe.reply, probe.media) for probe in probes])
    mode = Linear.adopt(network, torch.float32)
    try:
        tier = make_tier(network)
        hidden = tier.hidden(tree)
        for probe, path, expected in zip(probes, tree.paths, stock, strict=True):
            if not agree(hidden[path], expected):
                return _BY_ITS_OWN_RULE if probe.media else _OUTSIDE_ATTENTION
        with mode.while_decoding():
            return "" if _decodes_alike(tier, probes, stock) else "its cached decoding differs from a full pass"
    except Exception as error:
        return f"it cannot run on a token tree ({first_line(error)})"
    finally:
        mode.packed.clear()


def _decodes_alike(tier: Tier, probes: list[_Probe], stock: list[Tensor]) -> bool:
    decoder = tier.decoder()
    calls = [Call(probe.prompt, Sampling(len(probe.reply)), media=probe.media) for probe in probes]
    while live := [index for index, call in enumerate(calls) if len(call.sampled_ids) < call.sampling.max_tokens]:
        for index, hidden in zip(live, decoder.step([calls[index] for index in live]), strict=True):
            call, probe = calls[index], probes[index]
            if not agree(hidden, stock[index][len(probe.prompt) + len(call.sampled_ids) - 1]):
                return False
            call.sampled_ids.append(probe.reply[len(call.sampled_ids)])
    return True
