"""The peer for sft and dpo: TRL's trainers, tuned for speed. Runs in TRL's own environment.

Its clock covers the steps and the reference's scores. Tokenising, which it does beforehand, is left out.
"""

import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks import child
from benchmarks.records import Job, Result

TUNED: dict[str, dict[str, Any]] = {
    "sft": {"per_device_train_batch_size": 1},
    "dpo": {"per_device_train_batch_size": 1, "precompute_ref_log_probs": True},
}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds = self.began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        child.wait_for_device()
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        child.wait_for_device()
        self.seconds += time.perf_counter() - self.began


def measure(job: Job, folder: Path) -> Result:
    clock, tuned = Clock(), TUNED[job.method] | job.trl

    class Timed(DPOTrainer):
        def _precompute_ref_logps(self, *arguments: Any, **keywords: Any) -> Any:
            clock.on_step_begin()
            scored = super()._precompute_ref_logps(*arguments, **keywords)
            clock.on_step_end()
            return scored

    settings = {
        "output_dir": str(folder / "run"),
        "seed": job.seed,
        "num_train_epochs": 1,
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": child.native_bf16(),
        "activation_checkpointing": False,
        "optim": "adamw_torch_fused",
        "gradient_accumulation_steps": max(job.groups // tuned["per_device_train_batch_size"], 1),
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    trainer, config = (SFTTrainer, SFTConfig) if job.method == "sft" else (Timed, DPOConfig)
    rows = Dataset.from_list(list(map(child.conversations, job.tasks)))
    trainer(model=job.model, args=config(**settings | tuned), train_dataset=rows, callbacks=[clock]).train()
    return Result(
        seconds=[clock.seconds / job.steps] * job.steps,
        sampled_tokens=child.tokens_by_step(job),
        unique_tokens=[],
        evals=[],
        peak_rss_bytes=child.peak_rss_bytes(),
        peak_cuda_bytes=child.peak_cuda_bytes(),
        versions=child.versions("trl"),
    )


if __name__ == "__main__":
    child.answer(measure)
