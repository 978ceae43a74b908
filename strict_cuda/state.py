"""The card's description, and what has happened on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Mode = Literal["interpret", "trace", "compile"]
SHARED_BYTES = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448}  # the most for one block of threads


@dataclass(frozen=True)
class Launch:
    """One kernel that the card was asked to run."""

    name: str
    read: list[Any]  # the tensors that it was given
    written: list[Any]  # those that it makes or changes, if that is known
    named: dict[str, Any]  # a Triton kernel's arguments


@dataclass
class Card:
    mode: Mode = "interpret"
    capability: int = 90
    multiprocessors: int = 2
    capture: Any = None  # the graph that is being recorded
    waits_raise: bool = False  # as after torch.cuda.set_sync_debug_mode("error")
    counts: Counter[str] = field(default_factory=Counter)  # of waits, uploads, captures and replays
    launches: Counter[str] = field(default_factory=Counter)  # by the kernel's name
    built: list[Any] = field(default_factory=list)  # the kernels that Triton has compiled
    # If set, this is shown each launch, and what it gives back is called whenever that launch runs or is replayed.
    meter: Callable[[Launch], Callable[[], None]] | None = None

    @property
    def hollow(self) -> bool:
        return self.mode != "interpret"

    def stall(self, kind: str, what: object) -> None:
        """Count a wait or an upload. The host stands still for both, which no capture allows."""
        if self.capture is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
        if self.waits_raise:
            raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
        self.counts[kind] += 1

    def submit(self, launch: Launch, work: Callable[[], object] | None) -> None:
        """Run a launch now, or record it if a graph is being captured."""
        steps = [step for step in (work, self.meter and self.meter(launch)) if step is not None]
        if self.capture is not None:
            self.capture.record(launch, steps)
            return
        self.launches[launch.name] += 1
        for step in steps:
            step()


card = Card()
