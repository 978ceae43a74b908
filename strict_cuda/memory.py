"""The card's memory. Importing this builds and loads memory.cpp, and only then imports torch."""

import ctypes
import hashlib
import importlib.util
import subprocess
from pathlib import Path

from filelock import FileLock

from burnish.runtime.system import cache_folder


def _load() -> ctypes.CDLL:
    source, root = Path(__file__).with_suffix(".cpp"), Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha256(source.read_bytes() + bytes(root) + (root / "version.py").read_bytes()).hexdigest()[:16]
    built = cache_folder() / f"strict-cuda-{key}.so"
    built.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            paths = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            partial = built.with_suffix(".partial")
            subprocess.run(["g++", "-std=c++20", "-O1", "-shared", "-fPIC", source, "-o", partial, *paths], check=True)
            partial.rename(built)
    return ctypes.CDLL(str(built))


library = _load()
used, peak, capacity, allocations, hollow = (
    ctypes.c_int64.in_dll(library, f"strict_{name}") for name in ("used", "peak", "capacity", "allocations", "hollow")
)
pinned, pinned_peak = (ctypes.c_int64.in_dll(library, f"strict_{name}") for name in ("pinned", "pinned_peak"))
library.strict_number.argtypes, library.strict_number.restype = [ctypes.c_uint64], ctypes.c_int64
library.strict_allocated.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
library.strict_allocated.restype = ctypes.c_bool
library.strict_resize.argtypes = [ctypes.c_void_p, ctypes.c_int64]

import torch  # noqa: E402

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor over the same memory, which does not keep that memory alive."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    held = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), CPU, held.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def allocation_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the address and the serial number of the block that holds a tensor."""
    start = tensor.untyped_storage().data_ptr()
    return start, library.strict_number(start)
