"""What users meet first loads nothing heavy."""

import os
import subprocess
import sys

import pytest

OPTIONAL = """av datasets diffusers ftfy gem gguf gymnasium langdetect mcp numba openai openpyxl peft pyarrow ray
reasoning_gym sglang tensorboard vllm wandb"""
PROGRAM = """
import sys
import burnish
from burnish.cli.main import main

assert all(hasattr(burnish, name) for name in burnish.__all__)
assert [main(words.split()) for words in ("--help", "train --help", "eval -h", "resume -h", "--version")] == [0] * 5
assert main(["train", "arithmetic", "--tasks", "missing.jsonl"]) == 2
assert not {"torch", "transformers"} & set(sys.modules)
"""


def test_import_help_and_an_early_mistake_load_no_torch(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "burnish resume RUN" in done.stdout
    assert "--rollout.max-tokens" in done.stdout


def test_help_into_a_closed_pipe_shows_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        done = subprocess.run([sys.executable, "-m", "burnish", "--help"], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_a_broken_optional_package_cannot_break_training(model, tmp_path):
    for name in OPTIONAL.split():
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('broken')")
    script = f"import burnish; burnish.train(model={model!r}, tasks=['a'], reward=lambda r, t: len(r), steps=1)"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
