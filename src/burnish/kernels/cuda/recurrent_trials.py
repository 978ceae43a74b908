"""These are the trials of Gated DeltaNet's kernels. `trials` says what a trial is."""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels.cuda.checked import Form
from burnish.kernels.cuda.trials import Random, Results
from burnish.kernels.recurrent import DeltaShape, StepLayout
from burnish.kernels.segments import Segments


def _segments(taps: int, device: torch.device) -> Segments:
    """Return segments that fork, cross a chunk, are shorter than the convolution, and continue a given state."""
    return Segments([70, 1, 9, 5], [0, 2, 2, 1], taps, device, given=2, kept=(3, 5))


def _gates(random: Random, rows: int, heads: int) -> list[Tensor]:
    """Return log decays that are slow enough for a lost state to show, and betas."""
    decays, betas = random(2, rows, heads, dtype=torch.float32).sigmoid()
    return [each.clone().requires_grad_(torch.is_grad_enabled()) for each in (-0.1 * decays, betas)]


def segment_conv(form: Form, inputs: Tensor, weight: Tensor, *_: Any) -> Results:
    (channels, taps), random = weight.shape, Random(inputs)
    segments = _segments(taps, inputs.device)
    inputs, weight = random.like(inputs, sum(segments.lengths), channels), random.weight(weight)
    return random.with_gradients([form(inputs, weight, random(2 * (taps - 1), channels), segments)], [inputs, weight])


def delta_scan(
    form: Form, qkv: Tensor, log_decay: Tensor, beta: Tensor, given: Tensor, shape: DeltaShape, *_: Any
) -> Results:
    random, segments = Random(qkv), _segments(shape.taps, qkv.device)
    rows = sum(segments.lengths)
    by_row = [random.like(qkv, rows, shape.channels), *_gates(random, rows, shape.value_heads)]
    output, finals = form(*by_row, random(2, *given.shape[1:], dtype=given.dtype), shape, segments)
    return [finals, *random.with_gradients([output], by_row)]


def delta_step(
    form: Form, inputs: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor, real: StepLayout, *_: Any
) -> Results:
    """Decode two replies that fork from one state, beside a row of padding: writing nothing, and then two tokens."""
    random, shape = Random(inputs), real.shape
    shared, *own = states = [random(2, shape.size, dtype=torch.float32) for _ in range(3)]
    layout, weight = StepLayout.of(shape, [shared, shared], own, 3), random.weight(weight)
    outputs = [
        form(random(3, shape.channels), weight, *_gates(random, 3, shape.value_heads), each, 1)[:2]
        for each in (layout.read_only(), layout, layout.following())
    ]
    return [*outputs, *(part for state in states for part in shape.parts(state))]
