"""Measuring a phase of a step, and tracing one."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from burnish.core.records import Metrics
from burnish.kernels.heap import bytes_in_use

SAMPLE_SECONDS = 0.05


@contextlib.contextmanager
def measuring(device: torch.device, name: str, into: Metrics) -> Iterator[None]:
    """Note a phase's time, and the most bytes that were allocated during it."""
    began, peaks = time.perf_counter(), [0]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield
        torch.cuda.synchronize(device)
        peaks[0] = torch.cuda.max_memory_allocated(device)
    else:
        ended = threading.Event()
        sampler = threading.Thread(target=_sample, args=(peaks, ended), daemon=True)
        sampler.start()
        try:
            yield
        finally:
            ended.set()
            sampler.join()
    into[f"seconds/{name}"], into[f"memory/{name}"] = time.perf_counter() - began, peaks[0]


def _sample(peaks: list[int], ended: threading.Event) -> None:
    peaks[0] = bytes_in_use()
    while not ended.wait(SAMPLE_SECONDS):
        peaks[0] = max(peaks[0], bytes_in_use())


class Trace:
    """Of torch's operators and the C kernels. Start and stop it on the thread that runs them."""

    def __init__(self) -> None:
        self._profile = torch.profiler.profile()

    def start(self) -> None:
        self._profile.start()

    def stop(self, path: Path | None) -> None:
        self._profile.stop()
        if path is not None:
            self._profile.export_chrome_trace(str(path))
