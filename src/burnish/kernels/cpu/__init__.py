"""The CPU's set of kernels, which are C. They take fp32 tensors, and leave any other to the twins."""

import contextlib
from collections.abc import Iterator

from burnish.kernels import seam
from burnish.kernels.cpu import native
from burnish.kernels.cpu.catalogue import TUNED
from burnish.kernels.cpu.native import Library


@contextlib.contextmanager
def using(library: Library | None) -> Iterator[None]:
    """Within this, fp32 work on the CPU goes to the library; with None, to the twins."""
    with native.calling(library), seam.using(seam.KernelSet(TUNED, native.serves) if library else seam.TWINS):
        yield
