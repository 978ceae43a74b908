"""Trace the peak memory of the runs that must fit on small cards, beside what the planner calculates for them.

Each goes through the planner, the real sampler and the real learner on the stand-in for a GPU. The card has the size
of its row, less CUDA's context, which is added to every peak.
"""

import argparse
import json
from dataclasses import asdict

import strict_cuda
from benchmarks.roofline.__main__ import H100_MULTIPROCESSORS

ROWS = ("8B-nf4", "8B-bf16", "1.7B-whole", "8B-nf4-long")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.roofline.fits", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--json", action="store_true", help="end with one line that has every figure")
    asked = parser.parse_args()
    strict_cuda.install("trace", multiprocessors=H100_MULTIPROCESSORS)

    from benchmarks.roofline import fits_job  # It imports torch, which must come after the device.

    print(fits_job.HEADING)
    traced = {}
    for name in asked.rows:
        traced[name] = fits_job.trace(fits_job.CASES[name])
        print(fits_job.line(name, traced[name]), flush=True)
    if asked.json:
        print(json.dumps({name: asdict(figures) for name, figures in traced.items()}))


if __name__ == "__main__":
    main()
