"""These tests need a CUDA device: a real card, or the strict stand-in that `make test-strict` gives them."""

import logging

import pytest
import torch

from burnish.kernels import cuda
from tests.support.gpu import GPU, shared_kernel_set


@pytest.fixture(autouse=True, scope="session")
def _needs_a_device():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or -p strict_cuda.plugin")


@pytest.fixture(autouse=True)
def _no_kernel_falls_back(request, monkeypatch, caplog):
    """A kernel that gave way to its twin would leave a test passing, with nothing tested."""
    if request.node.get_closest_marker("falls_back"):
        yield
        return
    monkeypatch.setattr(cuda, "kernel_set", shared_kernel_set)
    yield
    fallen = [each.name for each in shared_kernel_set(True).tuned.values() if each.fell_back]
    if fallen:
        shared_kernel_set.cache_clear()  # so that only the tests which need that kernel fail
    said = [each.getMessage() for each in caplog.get_records("call") if each.levelno >= logging.WARNING]
    assert not [message for message in said if "runs without" in message]
    assert not fallen


@pytest.fixture
def tuned():
    """The GPU's kernels, in use."""
    with cuda.using(GPU, kernels := cuda.kernel_set(True)):
        yield kernels
