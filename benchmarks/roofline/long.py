"""Trace one very long episode through the real sampler and learner, with no GPU, and count the memory that it takes.

`python -m benchmarks.roofline.long` samples and trains Qwen3-8B with LoRA and YaRN on 128,000 tokens. With `--rungs`
it traces one micro-batch on each rung of the memory ladder instead, beside what the footprint calculates.
"""

import argparse

import strict_cuda
from benchmarks.qwen3 import SIZES
from benchmarks.roofline.__main__ import H100_MULTIPROCESSORS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.roofline.long", description=__doc__)
    parser.add_argument("--size", choices=list(SIZES), default="8B-lora")
    parser.add_argument("--tokens", type=int, default=128_000, help="of the episode (default 128000)")
    parser.add_argument("--memory", type=float, default=80.0, metavar="GB", help="of the card (default 80)")
    parser.add_argument("--host", type=float, default=128.0, metavar="GB", help="of the host (default 128)")
    parser.add_argument("--layers", type=int, help="fewer are quicker (default all)")
    parser.add_argument("--base", choices=["nf4"], help="how a size with LoRA holds its base (default bf16)")
    parser.add_argument("--rungs", action="store_true", help="trace each rung; give it the memory for the first")
    asked = parser.parse_args()
    strict_cuda.install("trace", memory=int(asked.memory * 1e9), multiprocessors=H100_MULTIPROCESSORS)

    from benchmarks.roofline import long_job  # It imports torch, which must come after the device.

    long_job.trace(asked.size, asked.tokens, asked.layers, int(asked.host * 1e9), asked.rungs, asked.base)


if __name__ == "__main__":
    main()
