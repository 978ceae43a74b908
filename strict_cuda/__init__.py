"""A strict stand-in for a CUDA card, on a CPU build of torch.

Tensors are plain ones on cuda:0, so the real CUDA branches run, through the real torch.compile and Triton. What a card
would refuse raises: mixed devices, a wait during a capture, a graph or a kernel that touches freed memory, a full card.
It cannot show speed, races, NCCL, or faults in CUDA's own kernels.

    python -m strict_cuda burnish train arithmetic
    pytest -p strict_cuda.plugin tests/gpu
"""

import os
import sys

from strict_cuda.state import Mode, card

__all__ = ["card", "install"]


def install(mode: Mode = "interpret", capability: int = 90, memory: int = 2**32, multiprocessors: int = 2) -> None:
    """Give this process a card, for as long as it lasts. Call this before torch is imported.

    - "interpret" computes everything, with Triton's kernels in its interpreter.
    - "trace" computes only integers. Every other tensor has a shape and no memory, so a model of any size fits.
    - "compile" is "trace", and it also builds each Triton kernel for the card, and refuses one that would not fit it.
    """
    if "torch" in sys.modules:
        raise RuntimeError("The strict device must be installed before torch is imported")
    card.mode, card.capability, card.multiprocessors = mode, capability, multiprocessors
    os.environ["TRITON_INTERPRET"] = str(int(mode != "compile"))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a worker process would have no card

    from strict_cuda import memory as allocator

    allocator.capacity.value, allocator.hollow.value = memory, card.hollow

    from strict_cuda import compilers, operators, runtime

    operators.register()
    runtime.register()
    compilers.register()
