"""This module lists each operation's GPU forms, the trial that checks them, and what makes a call a new variant."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.attention import AttentionParams, tree_attention
from burnish.kernels.cuda import adam, flex, nf4, paged, pointwise, products, recurrent, recurrent_trials, trials
from burnish.kernels.cuda.checked import Checked, Form
from burnish.kernels.embedding import add_rows_
from burnish.kernels.linear import Linear, is_adapted, project_layers
from burnish.kernels.matmul import grouped_gradient_, grouped_product, logits_of, multiply
from burnish.kernels.packed_adam import packed_adamw_
from burnish.kernels.paged import decode_attention, extend_attention
from burnish.kernels.pointwise import rms_norm, softmax_gradient, softmax_sums, split_heads, swiglu
from burnish.kernels.recurrent import delta_scan, delta_step, segment_conv


def library_kernels() -> list[Checked]:
    """Return the kernels that are made of torch's own operators."""
    return [
        Checked("fp32 sums of 16-bit products", multiply, [products.multiply], trials.multiply, _types),
        Checked("the output head's 16-bit product", logits_of, [products.logits_of], trials.logits_of, _types),
        Checked("the fused 16-bit weights", project_layers, [products.project_layers], trials.project_layers, _layers),
        Checked("ordered sums of embeddings", add_rows_, [products.add_rows_], trials.add_rows_, _types),
    ]


def compiled_kernels() -> list[Checked]:
    """Return the kernels that Triton builds, from this package's source or from torch.compile's."""
    trees = [partial(flex.tree_attention, attempt=attempt) for attempt in range(flex.ATTEMPTS)]
    decoding, extending = _large_or_small(paged.decode_attention), _large_or_small(paged.extend_attention)
    gradient = [pointwise.softmax_gradient]
    experts, experts_gradient = [products.grouped_product, products.triton_product], [products.grouped_gradient_]
    return [
        Checked("the fused norm", rms_norm, [pointwise.rms_norm], trials.rms_norm, _widths),
        Checked("the fused rotation", split_heads, [pointwise.split_heads], trials.split_heads, _heads),
        Checked("the fused SwiGLU", swiglu, [pointwise.swiglu], trials.swiglu, _widths),
        Checked("the fused softmax", softmax_sums, [pointwise.softmax_sums], trials.softmax_sums, _widths),
        Checked("the fused softmax's gradient", softmax_gradient, gradient, trials.softmax_gradient, _widths),
        Checked("the fused 8-bit Adam", packed_adamw_, [adam.packed_adamw_], adam.trial, _types),
        Checked("FlexAttention", tree_attention, trees, trials.tree_attention, _heads),
        Checked("paged attention for decoding", decode_attention, decoding, trials.decode_attention, _heads),
        Checked("paged attention for prefixes", extend_attention, extending, trials.extend_attention, _heads),
        Checked("the experts' grouped products", grouped_product, experts, trials.grouped_product, _stack),
        Checked("the experts' grouped gradient", grouped_gradient_, experts_gradient, trials.grouped_gradient_, _stack),
        *nf4.checked_kernels(),
        *_recurrent_kernels(),
    ]


def _recurrent_kernels() -> list[Checked]:
    def layer_shape(inputs: Tensor, *others: Any) -> Hashable:
        return inputs.dtype, others[3].shape

    return [
        Checked(
            "the fused convolution", segment_conv, [recurrent.segment_conv], recurrent_trials.segment_conv, _widths
        ),
        Checked("flash-linear-attention", delta_scan, [recurrent.delta_scan], recurrent_trials.delta_scan, _widths),
        Checked("the recurrent decoding", delta_step, [recurrent.delta_step], recurrent_trials.delta_step, layer_shape),
    ]


def _large_or_small(form: Form) -> list[Form]:
    return [partial(form, small=False), partial(form, small=True)]


def _types(*arguments: Any) -> Hashable:
    return tuple(each for each in arguments if isinstance(each, torch.dtype))


def _widths(*arguments: Any) -> Hashable:
    """Return every type, constant and last axis of a call."""
    return tuple(map(_outline, arguments))


def _outline(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.shape[-1] if value.ndim > 1 else None
    if isinstance(value, AttentionParams):
        return value.scale, value.softcap, value.window is None, value.sinks is None
    if isinstance(value, tuple):
        return _widths(*value)
    return value if isinstance(value, int | float | torch.dtype) else None


def _heads(*arguments: Any) -> Hashable:
    counts = [each.shape[1] for each in arguments if isinstance(each, Tensor) and each.ndim == 3]
    return *counts, _widths(*arguments)


def _layers(rows: Tensor, layers: Sequence[Linear]) -> Hashable:
    return rows.dtype, layers[0].compute_dtype, layers[0].weight.dtype, type(layers[0].weight), is_adapted(layers)


def _stack(rows: Tensor, *others: Any) -> Hashable:
    stack = next(each for each in others if isinstance(each, Tensor) and each.ndim == 3)
    return rows.dtype, stack.shape, stack.stride()
