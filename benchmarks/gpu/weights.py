"""Gives a model's folder random weights in bf16. They are drawn on the GPU, since a CPU takes minutes for 8B."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import child
from benchmarks.records import Job


def write(job: Job, folder: Path) -> None:
    torch.manual_seed(job.seed)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), dtype=torch.bfloat16)
    network.save_pretrained(job.model)


if __name__ == "__main__":
    child.answer(write)
