"""What the GPU's tests share. Models have one shape wherever they can, since each other one is more to compile."""

import sys

import pytest
import torch

from burnish.kernels.cuda import kernel_set as fresh_kernel_set
from burnish.models.policy import Policy
from tests.tiny import FAST, save_tiny_model, tiny_network

__all__ = ["fresh_kernel_set"]

GPU = torch.device("cuda")
BF16, FP32 = torch.bfloat16, torch.float32
STRICT = "strict_cuda.runtime" in sys.modules
strict_only = pytest.mark.skipif(not STRICT, reason="needs the strict device's counts or its limit on memory")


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
