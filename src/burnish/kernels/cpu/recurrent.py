"""These are the C forms of Gated DeltaNet's convolution and recurrence, which carry a state from token to token."""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels import recurrent
from burnish.kernels.cpu import native
from burnish.kernels.recurrent import EPS, DeltaShape, StepLayout
from burnish.kernels.segments import SHORT_CHUNK, Segments


def segment_conv(inputs: Tensor, weight: Tensor, earlier: Tensor, segments: Segments) -> Tensor:
    return _Conv.apply(native.packed_rows(inputs), weight.T.contiguous(), earlier.contiguous(), segments)


def delta_scan(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, given: Tensor, shape: DeltaShape, segments: Segments
) -> tuple[Tensor, Tensor]:
    by_head = log_decay.T.contiguous(), beta.T.contiguous()
    return _Scan.apply(qkv.contiguous(), *by_head, given.contiguous(), shape, segments)


def delta_step(
    inputs: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor, layout: StepLayout, layer: int
) -> Tensor:
    if len(layout.targets) < len(inputs):  # Only CUDA graphs need rows that write nothing.
        return recurrent.delta_step.twin(inputs, weight, log_decay, beta, layout, layer)
    inputs, shape = native.packed_rows(inputs), layout.shape
    qkv, output = inputs.new_empty(inputs.shape), inputs.new_empty(len(inputs), shape.value_heads, shape.value_dim)
    native.call(
        "delta_step",
        *(inputs, inputs.stride(0), weight.T.contiguous(), shape.taps, log_decay.exp().contiguous(), beta.contiguous()),
        *(layout.addresses, layer * shape.size, len(inputs), *shape[:4], EPS, qkv, output),
    )
    return output


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _GatedNorm.apply(x.contiguous(), native.packed_rows(gate), weight, eps)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        output = x.new_empty(gate.shape)
        native.call("gated_norm", x, gate, gate.stride(0), weight, *x.shape, eps, output)
        ctx.save_for_backward(x, gate, weight)
        ctx.eps = eps
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        grads, by_thread = (
            (torch.empty_like(x), x.new_empty(gate.shape)),
            x.new_zeros(torch.get_num_threads(), len(weight)),
        )
        arguments = x, gate, gate.stride(0), weight, *x.shape, ctx.eps
        native.call("gated_norm_backward", *arguments, output_grad.contiguous(), *grads, by_thread)
        return *grads, by_thread.sum(0), None


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, earlier: Tensor, segments: Segments) -> Tensor:
        output = inputs.new_empty(inputs.shape)
        native.call("segment_conv", *_conv_arguments(inputs, weight, earlier, segments), output)
        ctx.save_for_backward(inputs, weight)
        ctx.earlier, ctx.segments = earlier.clone(), segments  # A view would keep the given matrices too.
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        inputs, grads = native.packed_rows(inputs), (inputs.new_empty(inputs.shape), torch.zeros_like(weight))
        arguments = _conv_arguments(inputs, weight, ctx.earlier, ctx.segments)
        native.call("segment_conv_backward", *arguments, output_grad.contiguous(), *grads)
        return *grads, None, None


def _conv_arguments(inputs: Tensor, weight: Tensor, earlier: Tensor, segments: Segments) -> tuple[Tensor | int, ...]:
    windows = segments.windows.rows, segments.windows.first
    return inputs, inputs.stride(0), earlier, len(earlier), weight, len(weight), *windows, *inputs.shape


class _Scan(torch.autograd.Function):
    """_Scan takes its gates as [heads, rows]. It saves no segment's matrices, and finds them again going backward."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, log_decay: Tensor, beta: Tensor, given: Tensor, shape: DeltaShape, segments: Segments
    ) -> tuple[Tensor, Tensor]:
        (heads, rows), kept = beta.shape, segments.table[2]
        units, scales = (
            qkv.new_empty(2 * shape.key_heads, rows, shape.key_dim),
            qkv.new_empty(2 * shape.key_heads, rows),
        )
        saved = given, log_decay.exp(), beta, units, scales, qkv.new_empty(heads, rows, shape.value_dim)
        output, finals = qkv.new_empty(rows, heads, shape.value_dim), qkv.new_empty(len(kept), *given.shape[1:])
        scratch = qkv.new_empty(torch.get_num_threads(), len(segments.lengths), shape.key_dim, _strip_columns())
        arguments = _scan_arguments(shape, segments, *saved)
        native.call("delta_scan", *arguments, scratch, qkv, EPS, kept, len(kept), output, finals)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(finals)
        ctx.shape, ctx.segments = shape, segments
        return output, finals

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, finals_grad: Tensor) -> tuple[Tensor | None, ...]:
        given, _, beta, *_, errors = saved = ctx.saved_tensors
        shape, segments, widest = ctx.shape, ctx.segments.finely_chunked, max(ctx.shape.key_dim, ctx.shape.value_dim)
        row = widest + -widest % SHORT_CHUNK + 16  # Lines a power of two apart would compete for places in the cache.
        # These are each state, at most one gradient for each uncut segment, the gradient being made, and zeros.
        matrices = len(given) + len(segments.lengths) + len(ctx.segments.lengths) + 2
        lines = 11 * SHORT_CHUNK + matrices * shape.value_dim
        scratch = beta.new_empty(min(torch.get_num_threads(), shape.value_heads), lines, row)
        by_head = beta.new_empty(2, *beta.shape, shape.key_dim), torch.empty_like(errors)
        grads = beta.new_empty(len(output_grad), shape.channels), torch.empty_like(beta), torch.empty_like(beta)
        arguments = _scan_arguments(shape, segments, *saved)
        native.call("delta_scan_backward", *arguments, scratch, lines, row, output_grad.contiguous(), *by_head, *grads)
        return *grads, None, None, None


def _scan_arguments(shape: DeltaShape, segments: Segments, given: Tensor, *others: Tensor) -> tuple[Tensor | int, ...]:
    """Return the arguments that the forward and backward kernels share."""
    starts, parents, _ = segments.table
    return starts, parents, len(parents), given, len(given), *shape[:4], *others


def _strip_columns() -> int:
    native.call("strip_columns", columns := torch.empty((), dtype=torch.int64))
    return int(columns)
