"""What the GPU's tests share. Models have one shape wherever they can, since each other one is more to compile."""

import functools
import importlib.util
import sys
import zlib

import pytest
import torch

from burnish.core.targets import sampled_targets
from burnish.kernels.cuda import kernel_set as fresh_kernel_set
from burnish.kernels.recurrent import delta_scan
from burnish.models.policy import Policy
from tests.support.numeric import episode
from tests.support.tiny import FAST, save_tiny_model, tiny_network

__all__ = ["fresh_kernel_set"]

GPU = torch.device("cuda")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
STRICT = "strict_cuda.runtime" in sys.modules
HAS_FLA = not STRICT and bool(importlib.util.find_spec("fla"))  # The strict device cannot run its kernels.
strict_only = pytest.mark.skipif(not STRICT, reason="needs the strict device's counts or its limit on memory")
PROMPT = list(range(40, 140))
# More rows than one of FlexAttention's blocks, with a fork inside a reply.
TARGETS = sampled_targets([episode(PROMPT, reply) for reply in (range(9, 39), [9, 10, 200, 201], range(150, 160))])
ROWS = [
    {"prompt": f"task {number}", "completion": "an answer", "chosen": "yes", "rejected": "no"} for number in range(4)
]


@functools.cache
def shared_kernel_set(native):
    """A process checks each kernel once, and not in each test. Without its extra, a hybrid's scan is the twin."""
    kernels = fresh_kernel_set(native)
    if not HAS_FLA:
        kernels.tuned.pop(delta_scan, None)
    return kernels


def shape_of(family):
    """FlexAttention takes no head narrower than 16. GPT-2, if it had a padding id, would wait to look for that."""
    return {"pad_token_id": None} if family == "gpt2" else {"head_dim": 16} if family in FAST else {}


def network_of(family="qwen3", **overrides):
    return tiny_network(family, **shape_of(family) | overrides)


def policy_of(family="qwen3", dtype=BF16, **overrides):
    policy = Policy(network_of(family, **overrides).to(GPU), dtype)
    assert family not in FAST or (policy.tier.name, policy.tier_reason) == ("fast", "")
    return policy


def saved_model(folder, family="qwen3", **overrides):
    return save_tiny_model(folder, family, **shape_of(family) | overrides)


def error_of(ours, expected):
    ours, expected = (torch.as_tensor(each).detach().cpu().double() for each in (ours, expected))
    assert ours.shape == expected.shape and expected.norm() > 0
    assert ours.isfinite().all()  # `max` would pass over a NaN.
    return float((ours - expected).norm() / expected.norm())


def hashed(reply, task):
    return zlib.crc32(reply.encode()) / 2**32


def quick(model, folder, **changes):
    """Keywords for a run with as few tokens as still fill a graph, since the strict device interprets each kernel."""
    rollout = {"groups": 1, "group_size": 2, "max_tokens": 3} | changes.pop("rollout", {})
    settings = {"tasks": [row["prompt"] for row in ROWS], "reward": hashed, "steps": 2, "optim": {"lr": 1e-3}}
    return {"model": model, "out": str(folder / "run"), "rollout": rollout, "quiet": True} | settings | changes
