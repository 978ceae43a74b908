"""A linear layer over fp32 master weights, which multiplies in a chosen type."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.kernels import native
from burnish.kernels.bf16 import Packed, multiply_packed, pack, pack_weights, project_packed
from burnish.kernels.matmul import gradient_of, multiply, project
from burnish.kernels.pointwise import swiglu
from burnish.kernels.shards import Split, local

DECODE_ROWS = 64  # the batch that packed weights are laid out for; any other size works too


@dataclass
class Mode:
    """What a model's linear layers share."""

    decoding: bool = False  # whether they may use the copies, which are of the weights as they were when first used
    copies: dict["Linear", Any] = field(default_factory=dict)  # under the first of the layers that each one fuses
    sharded: bool = False  # whether weights are gathered only while they are used, so no copy may outlast that

    @contextlib.contextmanager
    def using_copies(self) -> Iterator[None]:
        self.decoding = True
        try:
            yield
        finally:
            self.decoding = False


class Linear(nn.Linear):
    """Takes and gives fp32, so that in bf16 only the products are rounded, never the residual stream."""

    compute_dtype: torch.dtype
    mode: Mode
    split: Split | None = None

    @classmethod
    def adopt(cls, model: nn.Module, dtype: torch.dtype) -> Mode:
        """Turn a model's plain linear layers into this class. Their parameters, names and ties stay as they are."""
        mode = next((module.mode for module in model.modules() if isinstance(module, cls)), Mode())
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = cls
            if isinstance(module, cls):
                module.compute_dtype, module.mode = dtype, mode
        return mode

    def forward(self, input: Tensor) -> Tensor:
        return side_by_side(input, [self])


def side_by_side(input: Tensor, layers: Sequence[Linear]) -> Tensor:
    """The outputs of layers that share an input, joined on the last axis."""
    first, rows = layers[0], input.reshape(-1, input.shape[-1])
    weights: list[Tensor] = [layer.weight for layer in layers]
    if first.split is not None:
        rows, weights = first.split.before(rows), list(map(local, weights))
    if (native.serves(rows) or first.mode.sharded) and torch.is_grad_enabled():
        output = _Project.apply(rows, first.compute_dtype, *weights)
    elif first.mode.decoding:
        output = _from_copy(rows, layers)
    else:
        output = project(rows, weights, first.compute_dtype)
    if first.split is not None:
        output = first.split.after(output)
    if first.bias is not None:
        output = output + torch.cat([local(layer.bias) for layer in layers])
    return output.view(*input.shape[:-1], output.shape[1])


def after_swiglu(input: Tensor, layer: Linear) -> Tensor:
    """layer(swiglu(input)). What lies between them is the largest activation, and the C kernels do not keep it."""
    if not (native.serves(input) and torch.is_grad_enabled()):
        return side_by_side(swiglu(input), [layer])
    output = _AfterSwiGLU.apply(input.reshape(-1, input.shape[-1]), layer.compute_dtype, local(layer.weight))
    output = output if layer.split is None else layer.split.after(output)
    return (output if layer.bias is None else output + layer.bias).view(*input.shape[:-1], output.shape[1])


def _from_copy(rows: Tensor, layers: Sequence[Linear]) -> Tensor:
    first, weights = layers[0], (layer.weight for layer in layers)
    if first.compute_dtype == torch.float32 and (rows.is_cuda or native.serves(rows)):  # a copy would gain nothing
        return project(rows, list(weights))
    if native.serves(rows):
        if first not in first.mode.copies:
            first.mode.copies[first] = pack_weights(list(weights))
        return project_packed(rows, first.mode.copies[first])
    rows = rows.to(first.compute_dtype)
    if first not in first.mode.copies:
        fused = torch.cat([weight.to(rows.dtype) for weight in weights])
        first.mode.copies[first] = (
            torch.ops.mkldnn._reorder_linear_weight(fused, DECODE_ROWS) if _packable(fused) else fused
        )
    copy = first.mode.copies[first]
    if copy.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(rows, copy, None, "none", [], "").float()
    return F.linear(rows, copy).float()


def _packable(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()):
        return False  # MKL stands for x86, where torch's own compiler relies on these two operators
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _Project(torch.autograd.Function):
    """Its weights' gradients go straight to their `.grad`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, dtype: torch.dtype, *weights: Tensor) -> Tensor:
        # In bf16 the rows are kept as the backward pass will read them, which halves their memory.
        ctx.packed = dtype != torch.float32 and native.serves(rows)
        ctx.save_for_backward(pack(rows.T, right=True).blocks if ctx.packed else rows.to(dtype))
        ctx.weights, ctx.dtype, ctx.shape = weights, dtype, rows.shape
        return project(rows, weights, dtype)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), (count, inputs) = ctx.saved_tensors, ctx.shape
        rows_grad = output_grad.new_empty(count, inputs)
        parts = native.packed_rows(output_grad).split([len(weight) for weight in ctx.weights], 1)
        grads = []
        for index, (weight, part) in enumerate(zip(ctx.weights, parts, strict=True)):
            multiply(part, weight, rows_grad, index > 0, ctx.dtype)
            grad = None
            if weight.requires_grad and ctx.packed:
                grad = multiply_packed(pack(part.T, right=False), Packed(rows, inputs, count), *gradient_of(weight))
            elif weight.requires_grad:
                grad = multiply(part.T, rows, *gradient_of(weight), ctx.dtype)
            grads.append(None if weight.is_leaf else grad)
        return rows_grad, None, *grads


class _AfterSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, weight: Tensor) -> Tensor:
        narrow = None if dtype == torch.float32 else x.new_empty(x.shape, dtype=dtype)
        output = project(swiglu(x, narrow), [weight], dtype)
        ctx.save_for_backward(x.contiguous() if narrow is None else narrow)
        ctx.weight = weight
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (x,), weight, output_grad = ctx.saved_tensors, ctx.weight, native.packed_rows(output_grad)
        between, x_grad = output_grad.new_empty(len(x), weight.shape[1]), output_grad.new_empty(x.shape)
        multiply(output_grad, weight, between, False, x.dtype)
        either = (x, None) if x.dtype == torch.float32 else (None, x)
        native.call("swiglu_backward", between, *either, *between.shape, x_grad)
        grad = multiply(output_grad.T, between, *gradient_of(weight), x.dtype) if weight.requires_grad else None
        return x_grad, None, None if weight.is_leaf else grad
