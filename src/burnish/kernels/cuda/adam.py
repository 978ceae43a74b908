"""This is the GPU's form of AdamW on packed moments, with the trial that checks it."""

import torch
from torch import Tensor

from burnish.kernels.adam import Update
from burnish.kernels.cuda.checked import Form
from burnish.kernels.cuda.trials import ROWS, Random, Results
from burnish.kernels.packed_adam import LOWEST_RATIO, LOWEST_SQUARE, MOST_GRADIENT, Coefficients, Key, as_int32, unpack

BLOCK = 1024


def packed_adamw_(weight: Tensor, grad: Tensor, moments: Tensor, by: Coefficients, key: Key) -> None:
    from burnish.kernels.cuda import adam_kernels  # Triton may be missing.

    count, width = weight.numel(), weight.shape[1]
    adam_kernels.packed_adamw[(-(-count // BLOCK),)](
        *(weight, grad, moments, count, width, as_int32(key.first), as_int32(key.stride - width), *map(float, by)),
        *(LOWEST_SQUARE, LOWEST_RATIO, MOST_GRADIENT, BLOCK),
        enable_fp_fusion=False,  # A last bit that differed from the twin's could round a moment the other way.
    )


def trial(form: Form, weight: Tensor, *_: object) -> Results:
    """Make two updates, so that the second reads what the first has packed."""
    random = Random(weight)
    weight, moments = random(ROWS, 80), torch.zeros(ROWS, 80, dtype=torch.int16, device=weight.device)
    for step in (1, 2):
        by = Coefficients.of(Update(0.5, 0.5, (0.9, 0.999), 1e-3, 0.1), step)
        form(weight, random(ROWS, 80), moments, by, Key(step * 2**31 - 100, 200))
    return [weight, *unpack(moments)]
