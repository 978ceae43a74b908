"""The CPU's tuned kernels are written in C. They take fp32 tensors, and leave any other dtype to the twins."""

import contextlib
from collections.abc import Iterator

from burnish.kernels import seam
from burnish.kernels.cpu import native
from burnish.kernels.cpu.catalogue import TUNED


@contextlib.contextmanager
def using(library: native.Library | None) -> Iterator[None]:
    """Send fp32 work on the CPU to a library, or to the twins if it is None, for as long as the block lasts."""
    with native.calling(library), seam.using(seam.KernelSet(TUNED, native.serves) if library else seam.TWINS):
        yield
