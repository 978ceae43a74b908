"""Loss scaling keeps the gradients of a pass in fp16 within that type's range, without ever skipping a batch.

The loss is multiplied by a power of two, which changes no digit of the gradient, and the optimiser divides it out. The
scale is judged by the gradient's norm, which every rank has alike, so the ranks choose the same without a word.
"""

import math
from collections.abc import Callable, Sequence

from burnish.core.errors import BurnishError
from burnish.core.protocols import State

# These are exponents of two. A gradient's size is its scaled norm over the root of its tokens: about one token's part.
FIRST = 16  # the scale of a run's first pass
BEST_SIZE = 12.0  # the size that is aimed at, unless that has overflowed lately
LOWEST_AIM = 8.0  # A batch whose tokens' gradients cancel overflows at any size, and must not cost later ones digits.
SLACK = 6  # A gradient this far below the aim has lost its small numbers, and is computed again.
BACK_OFF = 4  # how far the scale falls after an overflow
RECOVERY = 1 / 32  # how far a lowered aim rises at each update
LEAP = 24  # how far the scale rises to see whether a gradient of 0 had only underflowed
MOST_OVERFLOWS = 12  # in one update


class LossScale:
    """A LossScale is the factor on the loss. This one is always 1, which suits any type with the range of fp32."""

    value = 1.0

    def settle(self, norms: Callable[[], Sequence[float]], redo: Callable[[], None], tokens: int) -> float:
        """Have `redo` compute the gradient again until it is in range, and return the scale that it then has.

        `norms` measures each part of the gradient that is clipped on its own. `value` is then the next update's.
        """
        return self.value

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take the scale from a learner's state. One that was saved in another precision has none."""


class DynamicLossScale(LossScale):
    """A DynamicLossScale follows the gradient's size from one update to the next."""

    def __init__(self) -> None:
        self.value, self._aim = 2.0**FIRST, BEST_SIZE

    def settle(self, norms: Callable[[], Sequence[float]], redo: Callable[[], None], tokens: int) -> float:
        def size_after(change: int) -> float:
            if change:
                self.value *= 2.0**change
                redo()
            return _size(norms(), tokens)

        before, overflows = self.value, 0
        try:
            if (size := size_after(0)) == -math.inf and (size := size_after(LEAP)) == -math.inf:
                return before
            if size < self._aim - SLACK:
                size = size_after(round(self._aim - size))
            while size == math.inf:
                if (overflows := overflows + 1) > MOST_OVERFLOWS:
                    raise BurnishError(
                        "The gradient is not finite in fp16 at any loss scale, so it was not applied. Set precision to "
                        "fp32. If it is not finite there either, lower optim.lr or the scale of the rewards."
                    )
                size = size_after(-BACK_OFF)
            used = self.value
        finally:
            self.value = before  # An update that is interrupted must leave the scale as a checkpoint needs it.
        self._aim = max(min(self._aim, size), LOWEST_AIM) if overflows else min(self._aim + RECOVERY, BEST_SIZE)
        self.value = used * (2 if size < self._aim - 1 else 0.5 if size > BEST_SIZE + 1 else 1)
        return used

    def state_dict(self) -> State:
        return {"loss_scale": [self.value, self._aim]}

    def load_state_dict(self, state: State) -> None:
        self.value, self._aim = state.get("loss_scale", (self.value, self._aim))


def _size(norms: Sequence[float], tokens: int) -> float:
    """Return the size of the smallest part that is not 0. It is inf if any part overflowed, and -inf if all are 0."""
    if not all(map(math.isfinite, norms)):
        return math.inf
    return min((math.log2(norm / math.sqrt(max(tokens, 1))) for norm in norms if norm), default=-math.inf)
