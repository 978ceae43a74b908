"""This module builds the C kernels for this processor, once on each machine, and calls them."""

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.runtime.system import cache_folder

SOURCES = Path(__file__).with_name("c")
FLAGS = ("-O2", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi", "-shared", "-fPIC")
_EXPORT = re.compile(r"^void (\w+)\(([^)]*)\)", re.MULTILINE)


class BuildFailed(Exception):
    """BuildFailed is raised when the C kernels cannot be built, and its message says why."""


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    compile_seconds: float  # 0 if it came from the cache


def build(*defines: str) -> Library:
    """Load the library from the cache, or compile it. If the cache is not writable, only this process gets it."""
    sources = {path: path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.[ch]"))}
    capabilities = sorted(torch.cpu.get_capabilities().items())
    key = repr((list(sources.values()), FLAGS, defines, platform.platform(), capabilities))
    cached = cache_folder() / f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    try:
        functions, seconds = _open(cached), 0.0
    except OSError:
        began = time.perf_counter()
        functions = _compile([path for path in sources if path.suffix == ".c"], defines, cached)
        seconds = time.perf_counter() - began
    for name, parameters in _EXPORT.findall("".join(sources.values())):
        function = getattr(functions, name)
        function.argtypes, function.restype = [_ctype(parameter) for parameter in parameters.split(",")], None
    return Library(functions, seconds)


def _open(cached: Path) -> ctypes.CDLL:
    """Load a library, having checked the checksum at its end. A truncated library would crash the loader."""
    contents = cached.read_bytes()
    if hashlib.sha256(contents[:-32]).digest() != contents[-32:]:
        raise OSError(f"{cached} is damaged")
    return ctypes.CDLL(str(cached))


def _compile(files: list[Path], defines: tuple[str, ...], cached: Path) -> ctypes.CDLL:
    # gcc comes first because its OpenMP is torch's, so the two share one pool of threads.
    compiler = shlex.split(os.environ.get("CC", "")) or [shutil.which("gcc") or shutil.which("cc") or ""]
    if not compiler[0]:
        raise BuildFailed("there is no C compiler")
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        scratch, keep = tempfile.TemporaryDirectory(dir=cached.parent), True
    except OSError:
        scratch, keep = tempfile.TemporaryDirectory(), False
    with scratch as folder:
        built = Path(folder, cached.name)
        command = [*compiler, *FLAGS, *(f"-D{define}" for define in defines), *map(str, files), "-lm", "-o", str(built)]
        try:
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if result.returncode:
                lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
                raise BuildFailed(f"{compiler[0]} failed: {next((x for x in lines if 'error' in x), lines[-1])}")
            contents = built.read_bytes()
            built.write_bytes(contents + hashlib.sha256(contents).digest())
            return _open(built.replace(cached) if keep else built)
        except OSError as error:
            raise BuildFailed(f"{compiler[0]} could not build them: {error}") from None


def _ctype(parameter: str) -> type:
    if "*" in parameter:
        return ctypes.c_void_p
    return ctypes.c_double if "double" in parameter else ctypes.c_long


_library: Library | None = None  # Like torch's number of threads, this is a setting of the whole process.


@contextlib.contextmanager
def calling(library: Library | None) -> Iterator[None]:
    """Send each `call` to this library, for as long as the block lasts."""
    global _library
    before, _library = _library, library
    try:
        yield
    finally:
        _library = before


def serves(tensor: Tensor) -> bool:
    """Return whether the kernels can read a tensor."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0


def call(name: str, *arguments: Any) -> None:
    """Call a C kernel. A tensor is passed as its address, so the caller must get its dtype and strides right."""
    assert _library is not None
    raw = [x if x is None or isinstance(x, (int, float)) else x.data_ptr() for x in arguments]
    function = getattr(_library.functions, name)
    if not torch.autograd._profiler_enabled():
        return function(torch.get_num_threads(), *raw)
    with torch.profiler.record_function(name):
        return function(torch.get_num_threads(), *raw)


def packed_rows(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy, with each row contiguous. The rows themselves may lie apart."""
    return tensor if tensor.is_contiguous() or tensor[0].is_contiguous() else tensor.contiguous()
