"""What the child processes share, in either environment."""

import json
import resource
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.records import Job, Result, Score, Setting, Steps, Task, Turns

Answer = Result | Score | Setting | Steps | Turns | None


def answer(measure: Callable[[Job, Path], Answer]) -> None:
    """Run the job in the folder named on the command line, which is also the child's scratch space."""
    folder = Path(sys.argv[1])
    write_answer(folder, measure(Job(**json.loads((folder / "job.json").read_text())), folder))


def write_answer(folder: Path, measured: Answer) -> None:
    (folder / "answer.json").write_text(json.dumps(measured, default=asdict))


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


def conversations(row: Task) -> dict[str, list[dict[str, str]]]:
    """A row of sft or dpo, in TRL's form."""
    return {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in row.items()
    }


def tokens_by_step(job: Job) -> list[int]:
    """Of the whole conversations, two for a pair, with no padding. Both sides are credited with these."""
    rows = list(map(conversations, job.tasks))
    chats = [row["prompt"] + reply for row in rows for name, reply in row.items() if name != "prompt"]
    total = sum(map(len, AutoTokenizer.from_pretrained(job.model).apply_chat_template(chats)["input_ids"]))
    return [(total + step) // job.steps for step in range(job.steps)]


def versions(trainer: str) -> str:
    return ", ".join(f"{name} {version(name)}" for name in (trainer, "torch", "transformers"))
