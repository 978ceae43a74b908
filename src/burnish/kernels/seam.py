"""This module dispatches each operation to a device's tuned kernel, or else to plain torch.

Each operation is written once in plain torch, and marked with `@Kernel`. That reference implementation is called its
twin. A device's faster implementation is called a tuned form, and is checked against the twin.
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
    """A Kernel is an operation that may have a tuned form. Its first argument, a tensor, says on which device."""

    def __init__(self, twin: Callable[P, T]) -> None:
        self.twin = twin
        functools.update_wrapper(self, twin)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        tuned = _active.tuned.get(self)
        form = tuned if tuned is not None and _active.serves(args[0]) else self.twin  # type: ignore[arg-type]
        return form(*args, **kwargs)

    @property
    def is_tuned(self) -> bool:
        """Return whether the active set has a tuned form of this operation that has not fallen back to the twin."""
        return self in _active.tuned and not getattr(_active.tuned[self], "fell_back", False)


class Replayer(Protocol):
    """A Replayer calls a function of tensors by replaying a recording of it, such as a CUDA graph."""

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor: ...

    def drop(self) -> None:
        """Forget every recording. A recording holds the address of all that it reads, and is stale if that moves."""


@dataclass(frozen=True)
class KernelSet:
    """A KernelSet holds the tuned forms of one device, and its way to record a function, if it has one."""

    tuned: Mapping[Kernel[..., Any], Callable[..., Any]] = field(default_factory=dict)
    serves: Callable[[Tensor], bool] = lambda _: False  # whether the tuned forms take a tensor's device and dtype
    replayer: Callable[[Callable[..., Tensor]], Replayer] | None = None


TWINS = KernelSet()  # With no tuned forms, every operation runs in plain torch.
_active = TWINS  # Like torch's number of threads, this is a setting of the whole process.


def replayed(function: Callable[..., Tensor], device: torch.device) -> Replayer | None:
    """Wrap a function in a Replayer, or return None if the active set makes no recordings on this device."""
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
