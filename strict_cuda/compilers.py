"""Triton and torch.compile, for the card. A kernel is interpreted, or only counted, or compiled and not launched."""

import os
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
import triton
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler
from triton.runtime.interpreter import InterpretedFunction

from burnish.runtime.system import cache_folder
from strict_cuda import interpreter
from strict_cuda.state import SHARED_BYTES, Launch, card

LARGEST_BLOCK = 2**16  # numbers


def _interpret(kernel: InterpretedFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    named = dict(zip(kernel.arg_names, args, strict=False))
    named |= {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    tensors = [value for value in named.values() if isinstance(value, torch.Tensor)]
    if not all(tensor.is_cuda for tensor in tensors):
        raise ValueError(f"A pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
    work = None if card.hollow else interpreter.prepared(kernel, grid, named)
    card.submit(Launch(kernel.__name__, tensors, [], named), work)


def _in_few_programs(run: Callable[..., Any]) -> Callable[..., Any]:
    """Give torch.compile's kernels blocks of many rows. The interpreter's time goes by programs, and not by sizes."""

    def launch(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = tuner.configs[0].kwargs
        if "XBLOCK" in blocks and "YBLOCK" not in blocks:
            rows = dict(zip(tuner.fn.arg_names, args, strict=False))["xnumel"]
            width = blocks.get("R0_BLOCK") or tuner.size_hints.get("r0_", 1)
            blocks["XBLOCK"] = max(min(triton.next_power_of_2(rows), TRITON_MAX_BLOCK["X"], LARGEST_BLOCK // width), 1)
        return run(tuner, *args, **kwargs)

    return launch


def _driver() -> Any:
    """Return what Triton asks about the card. With it, Triton itself refuses a kernel that would not fit."""
    return types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        launcher_cls=lambda *_: lambda *_: None,
        utils=types.SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES[card.capability]},
            load_binary=lambda *_: (1, 1, 32, 0, 1024),
            unload_module=lambda _: None,
        ),
    )


def _note_what_is_built() -> None:
    """FlexAttention takes LLVM and ptxas up to minutes, so they are skipped for it on every card but the H100.

    A kernel's shared memory is known before those two.
    """
    backend, optimise = compiler.CUDABackend, compiler.llvm.optimize_module
    lower, to_ptx, assemble = backend.make_llir, backend.make_ptx, backend.make_cubin

    def make_llir(self: Any, source: Any, metadata: dict[str, Any], *others: Any) -> str:
        metadata["name"] = source.get_entry_func_name()
        compiler.llvm.optimize_module = (lambda *_, **__: None) if _is_slow(metadata) else optimise
        return lower(self, source, metadata, *others)

    backend.make_llir = make_llir
    backend.make_ptx = lambda self, code, about, *more: "" if _is_slow(about) else to_ptx(self, code, about, *more)
    backend.make_cubin = lambda self, ptx, about, *more: b"" if _is_slow(about) else assemble(self, ptx, about, *more)
    initialise = triton.compiler.CompiledKernel.__init__

    def noting(kernel: Any, *arguments: Any) -> None:
        initialise(kernel, *arguments)
        card.built.append(kernel)

    triton.compiler.CompiledKernel.__init__ = noting


def _is_slow(metadata: dict[str, Any]) -> bool:
    return metadata["name"].startswith("triton_tem_") and card.capability != 90


def register() -> None:
    # What is built for this card must never reach a real one.
    caches = cache_folder() / f"strict-cuda-{torch.__version__}-{card.mode}-{card.capability}-{card.multiprocessors}"
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(caches), TRITON_CACHE_DIR=str(caches / "triton"))
    triton.runtime.driver.set_active(_driver())
    InterpretedFunction.run = _interpret
    _note_what_is_built()
    if not card.hollow:
        triton_heuristics.CachingAutotuner.run = _in_few_programs(triton_heuristics.CachingAutotuner.run)
    triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.CachingAutotuner.bench = lambda *_, **__: 1.0
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    interface = torch._dynamo.device_interface.CudaInterface
    interface.get_raw_stream = staticmethod(lambda _: 0)
    names = "current_device device_count synchronize get_device_properties _exchange_device _maybe_exchange_device"
    for name in names.split():
        setattr(interface, name.lstrip("_"), staticmethod(getattr(torch.cuda, name)))
    for probe in (torch.utils._triton.has_triton, torch.utils._triton.triton_backend):
        probe.cache_clear()
    config = torch._inductor.config
    config.use_static_cuda_launcher, config.triton.autotune_pointwise = False, False
    if hasattr(config.triton, "dynamic_disable_pipelining"):  # torch 2.12 and earlier do not try a smaller kernel
        config.triton.dynamic_disable_pipelining = False
