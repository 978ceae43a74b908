"""Ranks on real Ray and gloo: every layout gives one process's gradient."""

import numpy as np
import pytest

from burnish.kernels import native
from tests.clusters import cluster  # noqa: F401
from tests.ranks import Reused, alone, config_of, gradients, on_ranks, rank_gradients, targets_of
from tests.tiny import save_tiny_model

TWO, SPLIT, BOTH = {"learners": 2}, {"tensor_parallel": 2}, {"learners": 2, "tensor_parallel": 2}
RECOMPUTE = {"learner": {"token_budget": 40, "recompute": True}}
KL = {"loss": {"kl": {"coef": 0.1}, "entropy_coef": 0.1, "aggregation": "sequence_mean"}}
KEPT = {"loss": {"kl_mask_threshold": 1.0, "denominator": "kept"}}
ODD = {"intermediate_size": 46, "vocab_size": 267}  # no rank's part divides evenly
CASES = {
    "two: tied, with a reference": ("llama", TWO | KL),
    "two: untied, recomputed, a shared critic": ("qwen3", TWO | RECOMPUTE | {"method": "ppo"}),
    "two: experts, offloaded": ("qwen3_moe", TWO | KEPT | {"offload": True}),
    "two: sinks, a constant divisor": ("gpt_oss", TWO | {"loss": {"aggregation": "constant"}}),
    "two: general tier": ("qwen3_next", TWO | KL),
    "two: general critic, recomputed": ("gpt2", TWO | RECOMPUTE | {"method": "ppo", "critic": "lfm2"}),
    "split: tied": ("llama", SPLIT),
    "split: stock layers with biases, plain torch": ("phi", SPLIT | KEPT | {"kernels": "torch"}),
    "both: norms on heads, with a reference": ("qwen3", BOTH | KL | RECOMPUTE),
    "both: biases, a critic, offloaded": ("qwen2", BOTH | {"method": "ppo", "offload": True}),
    "both: soft caps": ("gemma2", BOTH),
    "both: general tier": ("qwen3_5_text", BOTH),
}


@pytest.fixture(scope="module")
def spawn(cluster):  # noqa: F811
    reused = Reused(cluster.spawn)
    reused.start(4)
    return reused


@pytest.fixture(autouse=True)
def _native(library):
    with native.using(library):
        yield


def assert_same_gradient(spawn, learner, targets):
    metrics, expected = gradients(learner, targets)
    for their_metrics, theirs in spawn.on_each(rank_gradients, targets):
        assert their_metrics == pytest.approx(metrics, rel=1e-4, abs=1e-6)
        assert theirs.keys() == expected.keys()
        for name, tensor in expected.items():
            assert (theirs[name] - tensor).norm() <= 1e-4 * tensor.norm(), name
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("case", CASES)
def test_every_gradient_matches_one_process(spawn, tmp_path, case):
    family, settings = CASES[case]
    if "critic" in settings:
        settings = settings | {"critic": {"model": save_tiny_model(tmp_path / "critic", settings["critic"])}}
    model = save_tiny_model(tmp_path / "model", family, **ODD if "tensor_parallel" in settings else {})
    config = config_of(model, tmp_path / "run", **settings)
    proxy, (learner, run, _) = on_ranks(config, spawn), alone(config)
    targets, theirs = targets_of(config, learner, run), targets_of(config, proxy)
    for column in ("reference_logp", "value"):
        if getattr(targets, column) is not None:
            np.testing.assert_allclose(getattr(theirs, column), getattr(targets, column), atol=1e-4)
    assert_same_gradient(spawn, learner, targets)
    assert_same_gradient(spawn, learner, targets.select(targets.episode_rows()[2]))  # one rank has nothing
    weights = proxy.weights()
    assert list(weights) == list(learner.weights())
    assert all(weights[name].equal(weight) for name, weight in learner.weights().items())
