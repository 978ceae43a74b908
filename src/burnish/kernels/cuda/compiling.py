"""This module calls torch.compile so that a function is built once, for any number of rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
USUAL_ROWS = 8192  # the number of rows that kernels are tuned for, although their first call has few
HUGE = 2**30  # A tensor this large may need 64-bit indices, which a kernel built for the usual rows would lack.
MOST_COMPILES = 256  # for one function, over all the models of a process; torch's default limit is 8
# Without these, the order of a sum would depend on timings taken at the first call, or on the number of rows.
OPTIONS: dict[str, Any] = {"deterministic": True, "triton.mix_order_reduction": False}


def has_tensor_cores(operand: Tensor) -> bool:
    """Return whether Triton multiplies this type on tensor cores. Unlike cuBLAS, it uses none before Ampere."""
    return operand.element_size() == 2 and torch.cuda.get_device_capability(operand.device) >= (8, 0)


def compiled_by_rows(function: Callable[..., T], by_row: Sequence[Tensor], *others: Any) -> T:
    """Call function(*by_row, *others), compiled, with no gradient. The first axis of each of `by_row` may vary."""
    rows = [each.contiguous().detach() for each in by_row]
    others = tuple(each.detach() if isinstance(each, Tensor) else each for each in others)
    with torch.no_grad():
        if len(rows[0]) < 2:  # Torch would build another kernel for these sizes.
            return function(*rows, *others)
        hint = USUAL_ROWS if max(map(Tensor.numel, rows)) < HUGE else None
        for each in rows:
            torch._dynamo.mark_dynamic(each, 0, hint_override=hint)
        return compiled(function)(*rows, *others)


@functools.cache
def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Return the compiled form of a function. Only the sizes that a caller marks as dynamic may vary."""
    raised_limits = torch._dynamo.config.patch(recompile_limit=MOST_COMPILES, accumulated_recompile_limit=MOST_COMPILES)
    return raised_limits(torch.compile(function, fullgraph=True, dynamic=False, options=OPTIONS))
