"""These are the C forms of linear layers. They save less for the backward pass, and pack weights once for decoding."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels import linear
from burnish.kernels.cpu import native
from burnish.kernels.cpu.matmul import Packed, multiply_packed, pack, pack_weights, project, project_packed
from burnish.kernels.cpu.pointwise import swiglu
from burnish.kernels.head import Head
from burnish.kernels.linear import Linear, rows_gradient, split_by_weight, weight_gradients, with_adapters
from burnish.kernels.shards import local


def project_layers(rows: Tensor, layers: Sequence[Linear]) -> Tensor:
    return with_adapters(rows, layers, _product, _product)


def after_swiglu(input: Tensor, layer: Linear) -> Tensor:
    """Return layer(swiglu(input)) without saving the activation's output, which is the largest tensor of a pass."""
    if not torch.is_grad_enabled():
        return linear.after_swiglu.twin(input, layer)
    return linear.around_product(input, [layer], partial(with_adapters, product=_swiglu_product, lift=_product))


def sampler_logits(hidden: Tensor, head: Head, layer: nn.Module) -> Tensor:
    return layer(hidden)


def _product(rows: Tensor, weights: list[Tensor], first: Linear, part: str) -> Tensor:
    dtype, packed = first.compute_dtype, first.mode.packed
    if torch.is_grad_enabled():
        return linear.Project.apply(rows, dtype, *weights) if dtype == torch.float32 else _Packed.apply(rows, *weights)
    if dtype == torch.float32 or not first.mode.decoding:
        return project(rows, list(map(local, weights)), dtype)
    if (first, part) not in packed:
        packed[first, part] = pack_weights(weights)
    return project_packed(rows, packed[first, part])


def _swiglu_product(rows: Tensor, weights: list[Tensor], first: Linear, part: str) -> Tensor:
    return _AfterSwiGLU.apply(rows, first.compute_dtype, *weights)


def _multiply_by_packed(left: Tensor, right: Packed, total: Tensor, add: bool, _: torch.dtype) -> Tensor:
    return multiply_packed(pack(left, right=False), right, total, add)


class _Packed(torch.autograd.Function):
    """_Packed multiplies in bf16. It saves the rows packed for the backward pass, which halves their memory."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(pack(rows.T, right=True).blocks if any(ctx.needs_input_grad[1:]) else None)
        ctx.weights, ctx.shape = weights, rows.shape
        return project(rows, list(map(local, weights)), torch.bfloat16)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (blocks,), (count, inputs) = ctx.saved_tensors, ctx.shape
        rows, parts = Packed(blocks, inputs, count), split_by_weight(output_grad, ctx.weights)
        grads = weight_gradients(parts, rows, torch.bfloat16, _multiply_by_packed)
        return rows_gradient(parts, torch.bfloat16) if ctx.needs_input_grad[0] else None, *grads


class _AfterSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, *weights: Tensor) -> Tensor:
        narrow = None if dtype == torch.float32 else x.new_empty(x.shape, dtype=dtype)
        output = project(swiglu(x, narrow), list(map(local, weights)), dtype)
        ctx.save_for_backward(x.contiguous() if narrow is None else narrow)
        ctx.weights = weights
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), parts = ctx.saved_tensors, split_by_weight(output_grad, ctx.weights)
        between, x_grad = rows_gradient(parts, x.dtype), output_grad.new_empty(x.shape)
        either = (x, None) if x.dtype == torch.float32 else (None, x)
        native.call("swiglu_backward", between, *either, *between.shape, x_grad)  # This leaves swiglu(x) in `between`.
        return x_grad, None, *weight_gradients(parts, between, x.dtype)
