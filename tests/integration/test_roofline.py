"""The counts of a full-size job on an 80 GB card are budgets. They are traced, so no clock is read."""

import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.long]
# The most GB moved for a token, the most launches in a pass, and the least bound on MFU.
BUDGETS = {"0.6B": (0.17, 420, 0.33), "1.7B": (0.185, 420, 0.45), "8B-lora": (0.32, 820, 0.42)}


@pytest.fixture(scope="module")
def traced():
    # The learner's micro-batches are alike, and tracing all of them takes minutes.
    command = [sys.executable, "-m", "benchmarks.roofline", "--json", "--learn-from", "12"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("size", BUDGETS)
def test_a_step_is_within_its_budgets(traced, size):
    figures, (gb_per_token, launches, mfu_bound) = traced[size], BUDGETS[size]
    assert figures["decoded_together"] >= 180
    assert figures["gb_per_token"] <= gb_per_token and figures["launches"] <= launches
    assert figures["mfu_bound"] >= mfu_bound
    assert figures["graphs"] <= 17 and figures["waits_per_burst"] <= 2
    assert max(figures["sampling_peak_gb"], figures["learning_peak_gb"]) < 76


@pytest.mark.parametrize("size", BUDGETS)
def test_the_meter_misses_none_of_the_work_that_arithmetic_says_there_is(traced, size):
    figures = traced[size]
    assert 1 < figures["sampling_seconds"] / figures["sampling_floor_seconds"] < 1.3
    assert figures["mfu_bound"] < 700 / 989 * (figures["learning_shares"]["products"] + 0.1)
