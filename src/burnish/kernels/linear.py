"""A linear layer over fp32 master weights, which multiplies in a chosen type. A frozen weight may be in that type."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.kernels import native
from burnish.kernels.adapters import joined
from burnish.kernels.bf16 import Packed, multiply_packed, pack, pack_weights, project_packed
from burnish.kernels.matmul import gradient_of, multiply, project
from burnish.kernels.pointwise import swiglu
from burnish.kernels.shards import Split, local

DECODE_ROWS = 64  # the batch that packed weights are laid out for; any other size works too


@dataclass
class Mode:
    """What a model's linear layers share."""

    decoding: bool = False  # whether they may use the copies, which are of the weights as they were when first used
    copies: dict[Any, Any] = field(default_factory=dict)  # under the first of the layers that each one fuses
    sharded: bool = False  # whether weights are gathered only while they are used, so no copy may outlast that
    adapted: bool = True  # whether they apply their adapters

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
    lora_scale = 0.0  # of its adapter, if it has one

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
    if adapter := _adapter(layers):
        output = _lifted(_product(rows, [*weights, adapter[0]], first, "in"), adapter[1], first)
    else:
        output = _product(rows, weights, first, "in")
    if first.split is not None:
        output = first.split.after(output)
    if first.bias is not None:
        output = output + torch.cat([local(layer.bias) for layer in layers])
    return output.view(*input.shape[:-1], output.shape[1])


def after_swiglu(input: Tensor, layer: Linear) -> Tensor:
    """layer(swiglu(input)). What lies between them is the largest activation, and the C kernels do not keep it."""
    if not (native.serves(input) and torch.is_grad_enabled()):
        return side_by_side(swiglu(input), [layer])
    rows, adapter = input.reshape(-1, input.shape[-1]), _adapter([layer])
    output = _AfterSwiGLU.apply(rows, layer.compute_dtype, local(layer.weight), *adapter[:1])
    output = _lifted(output, adapter[1], layer) if adapter else output
    output = output if layer.split is None else layer.split.after(output)
    return (output if layer.bias is None else output + layer.bias).view(*input.shape[:-1], output.shape[1])


def _adapter(layers: Sequence[Linear]) -> tuple[Tensor, ...]:
    """Its two factors, or nothing. The first is multiplied beside the layers' own weights, in the same pass."""
    first, mode = layers[0], layers[0].mode
    if not (mode.adapted and any(layer.lora_scale for layer in layers)):
        return ()
    if not mode.decoding:
        return joined(layers)
    if (first, "adapter") not in mode.copies:
        mode.copies[first, "adapter"] = joined(layers)
    return mode.copies[first, "adapter"]


def _lifted(output: Tensor, up: Tensor, first: Linear) -> Tensor:
    base, low = output.split(list(up.shape), 1)
    return _product(low.contiguous(), [up], first, "up").add_(base)  # a view would keep all of the output alive


def _product(rows: Tensor, weights: list[Tensor], first: Linear, part: str) -> Tensor:
    if (native.serves(rows) or first.mode.sharded) and torch.is_grad_enabled():
        return _Project.apply(rows, first.compute_dtype, *weights)
    if first.mode.decoding:
        return _from_copy(rows, weights, first, part)
    return project(rows, weights, first.compute_dtype)


def _from_copy(rows: Tensor, weights: list[Tensor], first: Linear, part: str) -> Tensor:
    dtype, copies, key = first.compute_dtype, first.mode.copies, (first, part)
    if dtype == torch.bfloat16 and native.serves(rows):
        if key not in copies:
            copies[key] = pack_weights(weights)
        return project_packed(rows, copies[key])
    # A copy would gain nothing, or else would double a base that an adapter's user chose to hold once.
    if weights[0].dtype == dtype and (rows.is_cuda or native.serves(rows) or dtype == torch.bfloat16):
        return project(rows, weights, dtype)
    rows = rows.to(dtype)
    if key not in copies:
        fused = torch.cat([weight.to(dtype) for weight in weights])
        copies[key] = torch.ops.mkldnn._reorder_linear_weight(fused, DECODE_ROWS) if _packable(fused) else fused
    if copies[key].is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(rows, copies[key], None, "none", [], "").float()
    return F.linear(rows, copies[key]).float()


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
        learns = any(ctx.needs_input_grad[2:])
        ctx.save_for_backward((pack(rows.T, right=True).blocks if ctx.packed else rows.to(dtype)) if learns else None)
        ctx.weights, ctx.dtype, ctx.shape = weights, dtype, rows.shape
        return project(rows, weights, dtype)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), (count, inputs) = ctx.saved_tensors, ctx.shape
        rows_grad = output_grad.new_empty(count, inputs) if ctx.needs_input_grad[0] else None
        parts = native.packed_rows(output_grad).split([len(weight) for weight in ctx.weights], 1)
        grads = []
        for index, (weight, part) in enumerate(zip(ctx.weights, parts, strict=True)):
            if rows_grad is not None:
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
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, *weights: Tensor) -> Tensor:
        narrow = None if dtype == torch.float32 else x.new_empty(x.shape, dtype=dtype)
        output = project(swiglu(x, narrow), weights, dtype)
        ctx.save_for_backward(x.contiguous() if narrow is None else narrow)
        ctx.weights = weights
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weights = ctx.saved_tensors, ctx.weights
        parts = list(zip(weights, native.packed_rows(output_grad).split(list(map(len, weights)), 1), strict=True))
        between, x_grad = output_grad.new_empty(len(x), weights[0].shape[1]), output_grad.new_empty(x.shape)
        for index, (weight, part) in enumerate(parts):
            multiply(part, weight, between, index > 0, x.dtype)
        either = (x, None) if x.dtype == torch.float32 else (None, x)
        native.call("swiglu_backward", between, *either, *between.shape, x_grad)
        grads = []
        for weight, part in parts:
            grad = multiply(part.T, between, *gradient_of(weight), x.dtype) if weight.requires_grad else None
            grads.append(None if weight.is_leaf else grad)
        return x_grad, None, *grads
