"""Measures what the ceiling is made of: the machine's best matrix rate and bandwidth, and the model's size."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import child
from benchmarks.records import Job, Setting

# (rows, inputs, outputs)
CPU_SHAPES = ((512, 576, 3072), (512, 1536, 576), (2048, 2048, 2048))
CUDA_SHAPES = ((4096, 4096, 4096), (8192, 8192, 8192))
SECONDS_PER_PRODUCT = 0.5
COPIED_BYTES = 2**31


def products() -> Iterator[tuple[int, Callable[[], object]]]:
    """Each way of multiplying that may be this machine's fastest, with its count of operations."""
    device, shapes = ("cuda", CUDA_SHAPES) if torch.cuda.is_available() else ("cpu", CPU_SHAPES)
    for dtype in (torch.float32, torch.bfloat16) if child.native_bf16() else (torch.float32,):
        for rows, inputs, outputs in shapes:
            x, weight = (torch.randn(size, inputs, dtype=dtype, device=device) for size in (rows, outputs))
            operations = 2 * rows * inputs * outputs
            yield operations, partial(torch.nn.functional.linear, x, weight)
            if device == "cpu" and torch.backends.mkldnn.is_available():
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
                yield operations, partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")


def fastest_call(product: Callable[[], object]) -> float:
    """The minimum, not the mean: noise only ever slows a call, and a low rate would flatter our share."""
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds[1:]) < SECONDS_PER_PRODUCT:
        child.wait_for_device()
        start = time.perf_counter()
        product()
        child.wait_for_device()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def bandwidth() -> float | None:
    if not torch.cuda.is_available():
        return None
    source, copy = torch.zeros(2, COPIED_BYTES, dtype=torch.uint8, device="cuda")
    return 2 * COPIED_BYTES / fastest_call(partial(copy.copy_, source))


def measure(job: Job, folder: Path) -> Setting:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model))
    chats = [[{"role": "user", "content": task["prompt"]}] for task in job.tasks[:256]]
    rendered = AutoTokenizer.from_pretrained(job.model).apply_chat_template(chats, add_generation_prompt=True)
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    return Setting(
        device=f"{torch.cuda.get_device_name()} with {cpu}" if torch.cuda.is_available() else cpu,
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        threads=torch.get_num_threads(),
        native_bf16=child.native_bf16(),
        matrix_flops=max(operations / fastest_call(product) for operations, product in products()),
        bandwidth=bandwidth(),
        parameters=model.num_parameters(),
        prompt_tokens=statistics.fmean(map(len, rendered["input_ids"])),
    )


if __name__ == "__main__":
    child.answer(measure)
