"""This module notices a model whose activations are too large for fp16.

A number that overflows becomes infinite, and the next norm makes its whole row NaN, so the model's outputs show it.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike

from burnish.core.errors import BurnishError

# The largest activations are at a sequence's first token, and at its first stops and line breaks.
PROBE = "Tom has 12 apples.\n\nHe gives away 5, so 12 - 5 = 7 are left. Is that right?\nYes."


class Overflow(BurnishError):
    """A model's forward pass left the range of fp16, which no loss scale can mend."""


def require_in_range(dtype: torch.dtype, *outputs: ArrayLike | None) -> None:
    """Raise Overflow if a model that computes in fp16 gave a number that is not finite."""
    if dtype == torch.float16 and not all(each is None or np.isfinite(each).all() for each in outputs):
        raise Overflow(
            "The model's outputs are not finite in fp16, whose largest number is 65,504. Set precision to fp32, with "
            "which a run can also be resumed. If they are not finite there either, train again with a lower optim.lr."
        )
