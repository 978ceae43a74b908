"""What the child processes share, in either environment."""

import json
import resource
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.records import Job, Result, Score, Setting, Turns


def answer(measure: Callable[[Job, Path], Result | Score | Setting | Turns]) -> None:
    """Run the job in the folder named on the command line, which is also the child's scratch space."""
    folder = Path(sys.argv[1])
    job = Job(**json.loads((folder / "job.json").read_text()))
    (folder / "answer.json").write_text(json.dumps(asdict(measure(job, folder))))


def native_bf16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def peak_rss_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_cuda_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None


def versions(trainer: str) -> str:
    return ", ".join(f"{name} {version(name)}" for name in (trainer, "torch", "transformers"))
