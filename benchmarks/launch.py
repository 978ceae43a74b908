"""Starts each measurement in a process of its own, so that none inherits another's heap, caches or GPU memory."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.records import BenchmarkError, Cost, Job, Result, Score, Setting, Steps, Turns

ROOT = Path(__file__).resolve().parent.parent
TRL_ENVIRONMENT = ROOT / ".venv-trl"
TRL_PYTHON = TRL_ENVIRONMENT / "bin" / "python"
TRL_REQUIREMENTS = ROOT / "benchmarks" / "trl-requirements.txt"
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
# Keeps glibc from handing large blocks back to the kernel; faulting them in again can double TRL's time.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30), "MALLOC_TOP_PAD_": str(256 << 20)}


def probe(job: Job) -> Setting:
    return Setting(**_run_child(sys.executable, "probe", job, {}))


def run_ours(job: Job) -> Result:
    return Result(**_run_child(sys.executable, "train_ours" if job.method == "grpo" else "supervised_ours", job, {}))


def run_general(job: Job) -> Result:
    return run_ours(replace(job, general=True))


def run_turns(job: Job) -> Turns:
    return Turns(**{side: Cost(**cost) for side, cost in _run_child(sys.executable, "turns", job, {}).items()})


def evaluate(job: Job) -> float:
    return Score(**_run_child(job.our_python, "evaluate", job, {})).reward


def write_random_weights(job: Job) -> None:
    _run_child(sys.executable, "gpu.weights", job, {})


def run_steps(job: Job) -> Steps:
    return Steps(**_run_child(sys.executable, "gpu.steps", job, {}))


def run_trl(job: Job, python: str | Path = TRL_PYTHON) -> Result:
    return Result(**_run_child(python, "train_trl" if job.method == "grpo" else "supervised_trl", job, TUNED_ALLOCATOR))


def install_trl() -> None:
    """Build TRL's environment, unless it already holds the pinned requirements."""
    # Written last, so that an interrupted install is tried again.
    stamp = TRL_ENVIRONMENT / "installed-requirements.txt"
    wanted = TRL_REQUIREMENTS.read_text()
    if TRL_PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing TRL into {TRL_ENVIRONMENT}", file=sys.stderr)
    if not (TRL_PYTHON.exists() and TRL_PYTHON.with_name("pip").exists()):
        _call("creating TRL's environment", [sys.executable, "-m", "venv", "--clear", TRL_ENVIRONMENT], {})
    _call("installing TRL", [TRL_PYTHON, "-m", "pip", "install", "--quiet", "-r", TRL_REQUIREMENTS], {})
    stamp.write_text(wanted)


def _run_child(python: str | Path, module: str, job: Job, variables: Mapping[str, str]) -> Any:
    with tempfile.TemporaryDirectory(prefix="burnish-benchmark-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(asdict(job)))
        _call(f"benchmarks.{module}", [python, "-m", f"benchmarks.{module}", folder], variables)
        return json.loads((folder / "answer.json").read_text())


def _call(what: str, command: list[str | Path], variables: Mapping[str, str]) -> None:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    environment = {**inherited, **NO_TELEMETRY, **variables}
    status = subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr, check=False).returncode
    if status < 0:
        raise BenchmarkError(f"{what} was ended by signal {-status} (9 usually means that memory ran out)")
    if status > 0:
        raise BenchmarkError(f"{what} failed with exit status {status}; its output is above")
