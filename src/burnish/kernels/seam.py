"""Where a device's tuned kernels take the place of plain torch.

Each operation is written once in plain torch, and marked with `@Kernel`. That form is its twin: the oracle that a tuned
form is checked against, and what runs where there is no tuned form.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


class Kernel(Generic[P, T]):
    """An operation that a device may have a tuned form of. Its first argument, a tensor, says which device that is."""

    def __init__(self, twin: Callable[P, T]) -> None:
        self.twin = twin
        functools.update_wrapper(self, twin)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        tuned = _active.tuned.get(self)
        form = tuned if tuned is not None and _active.serves(args[0]) else self.twin  # type: ignore[arg-type]
        return form(*args, **kwargs)

    @property
    def is_tuned(self) -> bool:
        """Whether the active set has a form of it that has not fallen back."""
        return self in _active.tuned and not getattr(_active.tuned[self], "fell_back", False)


class Replayer(Protocol):
    """Calls a function of tensors by replaying a recording of it, which holds the addresses of all that it reads."""

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor: ...

    def drop(self) -> None:
        """Forget every recording."""


@dataclass(frozen=True)
class KernelSet:
    """The tuned kernels of one device."""

    tuned: Mapping[Kernel[..., Any], Callable[..., Any]] = field(default_factory=dict)
    serves: Callable[[Tensor], bool] = lambda _: False  # whether a tensor is of the device and type that they take
    replayer: Callable[[Callable[..., Tensor]], Replayer] | None = None


TWINS = KernelSet()
_active = TWINS  # Like torch's number of threads, this is a setting of the whole process.


def replayed(function: Callable[..., Tensor], device: torch.device) -> Replayer | None:
    """Return a function as recordings of itself, or None if the active set makes none on this device."""
    if _active.replayer is None or not _active.serves(torch.empty(0, device=device)):
        return None
    return _active.replayer(function)


@contextlib.contextmanager
def using(kernels: KernelSet) -> Iterator[None]:
    """Send each operation to its form in this set, for as long as the block lasts."""
    global _active
    before, _active = _active, kernels
    try:
        yield
    finally:
        _active = before
