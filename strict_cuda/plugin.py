"""Gives each of pytest's processes a strict device: `pytest -p strict_cuda.plugin tests/gpu`."""

import os

from strict_cuda import install

os.environ["OMP_NUM_THREADS"] = "1"  # Each worker has one core.
install()
