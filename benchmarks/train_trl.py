"""The peer: TRL's GRPO trainer, tuned for speed. Runs in TRL's own environment."""

import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback, TrainerControl, TrainerState
from trl import GRPOConfig, GRPOTrainer

from benchmarks import child, launch
from benchmarks.records import Job, Result, Task
from benchmarks.rewards import load_function

MICRO_BATCH = 4


def as_chat(task: Task) -> list[dict[str, str]]:
    return [{"role": "user", "content": task["prompt"]}]


def tuned_config(job: Job, folder: Path) -> GRPOConfig:
    # bf16 weights round small updates away, so a run that has to learn keeps fp32 weights and uses autocast.
    bf16, must_learn = child.native_bf16(), job.held_out is not None
    # Newer releases of transformers have the first name for it.
    names = {each.name for each in fields(GRPOConfig)}
    checkpointing = "activation_checkpointing" if "activation_checkpointing" in names else "gradient_checkpointing"
    batches = {
        "per_device_train_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": job.groups * job.group_size // MICRO_BATCH,
    }
    return GRPOConfig(
        output_dir=str(folder / "run"),
        seed=job.seed,
        max_steps=job.steps,
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": "bfloat16" if bf16 and not must_learn else "float32"},
        bf16=bf16 and must_learn,
        # One batch is sampled for each optimiser step, which also spares TRL a pass for the starting log-probabilities.
        num_iterations=1,
        num_generations=job.group_size,
        max_completion_length=job.max_tokens,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        beta=0.0,
        learning_rate=job.lr,
        lr_scheduler_type="constant",
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **{checkpointing: False} | batches | job.trl,
    )


class Recorder(TrainerCallback):
    """Scores replies, times whole steps (TRL samples inside them) and evaluates off the clock."""

    def __init__(self, job: Job, saved: Path) -> None:
        self.job, self.saved = job, saved
        self.reward = load_function(job.reward)
        self.started = 0.0
        self.seconds: list[float] = []
        self.sampled_tokens: list[int] = []
        self.evals: list[tuple[int, float]] = []

    def score(self, completions: list[Any], completion_ids: list[list[int]], row: list[int], **_: Any) -> list[float]:
        # These ids run up to and including the end token, without padding.
        self.sampled_tokens[-1] += sum(map(len, completion_ids))
        return [self.reward(reply[0]["content"], self.job.tasks[i]) for reply, i in zip(completions, row, strict=True)]

    def on_train_begin(self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if self.job.held_out:
            self.evaluate(0, parts["model"], parts["processing_class"])

    def on_step_begin(self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self.sampled_tokens.append(0)
        child.wait_for_device()
        self.started = time.perf_counter()

    def on_step_end(self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        child.wait_for_device()
        self.seconds.append(time.perf_counter() - self.started)
        job, step = self.job, state.global_step
        print(f"trl step {step}: {self.sampled_tokens[-1]} tokens in {self.seconds[-1]:.1f} s", flush=True)
        if job.held_out and (step % job.eval_every == 0 or step == job.steps):
            reward = self.evaluate(step, parts["model"], parts["processing_class"])
            control.should_training_stop |= reward >= job.target

    def evaluate(self, step: int, model: Any, tokenizer: Any) -> float:
        model.save_pretrained(self.saved)
        tokenizer.save_pretrained(self.saved)
        reward = launch.evaluate(replace(self.job, model=str(self.saved)))
        self.evals.append((step, reward))
        print(f"trl step {step}: held-out reward {reward:.3f}", flush=True)
        return reward


def measure(job: Job, folder: Path) -> Result:
    recorder = Recorder(job, folder / "weights")
    GRPOTrainer(
        model=job.model,
        args=tuned_config(job, folder),
        train_dataset=Dataset.from_list([{"prompt": as_chat(task), "row": i} for i, task in enumerate(job.tasks)]),
        reward_funcs=recorder.score,
        callbacks=[recorder],
    ).train()
    return Result(
        seconds=recorder.seconds,
        sampled_tokens=recorder.sampled_tokens,
        unique_tokens=[],
        evals=recorder.evals,
        peak_rss_bytes=child.peak_rss_bytes(),
        peak_cuda_bytes=child.peak_cuda_bytes(),
        versions=child.versions("trl"),
    )


if __name__ == "__main__":
    child.answer(measure)
