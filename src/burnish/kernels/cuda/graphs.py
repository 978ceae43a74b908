"""This module records a forward pass as a CUDA graph, whose replay replaces hundreds of launches by one."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.cuda.checked import Disagreement, disagreement, report_fallback
from burnish.kernels.device import is_out_of_memory


class Graphs:
    """Graphs keeps a CUDA graph for each shape of a function's inputs. If recording fails, it calls the function.

    A graph holds the addresses of all that it reads, so it must be dropped when any of that moves.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._graphs: dict[tuple[torch.Size, ...], tuple[list[Tensor], Callable[[], Tensor]]] = {}
        self._memory: Any = None
        self._checked = False
        self.failed = False

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._graphs and not self.failed:
            own = [tensor.clone() for tensor in inputs]
            # A plain call first builds whatever is built on first use. Repeating a pass only rewrites the same keys.
            expected = self._function(*own)
            try:
                self._graphs[shapes] = own, self._record(lambda: self._function(*own), expected)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                report_fallback("CUDA graphs", error)
                self.failed = True
        if shapes not in self._graphs:
            return self._function(*inputs)
        buffers, replay = self._graphs[shapes]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        return replay().clone()

    def drop(self) -> None:
        self._graphs.clear()
        self._memory = None

    def _record(self, run: Callable[[], Tensor], expected: Tensor) -> Callable[[], Tensor]:
        if not self._checked:
            with _refusing_waits():  # A wait would also fail the capture, but leave its stream in an unknown state.
                run()
        graph, self._memory = torch.cuda.CUDAGraph(), self._memory or torch.cuda.graph_pool_handle()
        # The outer context puts the stream back even if the capture fails. A reward may use the GPU meanwhile.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"),
        ):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        if not self._checked and (fault := disagreement([replay()[:1]], [expected[:1]], torch.bfloat16)):
            raise Disagreement(fault)
        self._checked = True
        return replay


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise at any operator that makes the host wait for the device, as dynamic RoPE scaling does."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
