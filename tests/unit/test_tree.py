"""A token tree gives the log-probabilities and gradients of stock transformers run on each sequence alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from burnish.core.records import Call, Sampling
from burnish.core.targets import sampled_targets
from burnish.core.tree import build_tree, pack
from burnish.kernels import pointwise
from burnish.models import fast
from burnish.models.policy import Policy
from tests.support.numeric import episode, gradient, relative_error, stock_logp
from tests.support.tiny import END, FAMILIES, FAST, tiny_network

PROMPT = [7, 20, 31, 42, 53, 64, 75]
SHAPES = [
    (PROMPT, [11, 12, 13, 14, 15, 16, 17]),
    (PROMPT, [11, 12, 13, 90, 91]),  # a fork inside a reply
    (PROMPT, [11, 12, 13, 90, 91]),  # the same reply again
    (PROMPT, [11, 12]),  # a prefix of another
    (PROMPT, [END]),
    ([7, 20, 99], [100, END]),
    ([8], list(range(120, 240))),  # longer than a block of the attention
]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tree_matches_stock(family):
    stock, policy = tiny_network(family), Policy(tiny_network(family))
    assert policy.tier.name == ("fast" if family in FAST else "general"), policy.tier_reason
    targets = sampled_targets([episode(*shape) for shape in SHAPES])
    weights = torch.randn(len(targets.call), generator=torch.Generator().manual_seed(0))
    expected = torch.cat([stock_logp(stock, call) for call in targets.calls])
    (expected @ weights).backward()
    expected_gradient = gradient(stock)
    for recompute in (False, True):
        logp = policy(pack(targets), recompute=recompute).logp
        (logp @ weights).backward()
        torch.testing.assert_close(logp, expected, atol=5e-5, rtol=0)
        assert relative_error(gradient(policy.network), expected_gradient) < 5e-5


def test_the_parity_check_catches_a_layer_that_bypasses_the_hook():
    assert "outside the attention function" in Policy(tiny_network("lfm2")).tier_reason


def test_a_neighbour_changes_nothing():
    policy = Policy(tiny_network())
    first, second = (
        policy(pack(sampled_targets([episode(PROMPT, [50, 51, 52]), episode(PROMPT, other)]))).logp[:3]
        for other in ([9, 9, 9, 9], [50, 200])
    )
    torch.testing.assert_close(first, second, atol=1e-5, rtol=0)


def test_the_first_and_last_reply_tokens_are_targets_and_the_end_token_is_not_padding():
    batch = pack(sampled_targets([episode([END, 6], [30, END])]))
    assert batch.tree.ids.tolist() == [END, 6, 30]
    assert (batch.rows.tolist(), batch.labels.tolist()) == ([1, 2], [30, END])


sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6)


@given(sequences)
def test_a_tree_holds_each_distinct_prefix_once(sequences):
    tree = build_tree(sequences)
    assert len(tree.ids) == len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tree.ids[path].tolist() == ids
        assert tree.depth[path].tolist() == list(range(len(ids)))
        assert np.flatnonzero(tree.end[: path[-1] + 1] > path[-1]).tolist() == path.tolist()


@given(sequences, sequences)
def test_a_call_that_follows_another_keeps_its_context(contexts, replies):
    calls = [Call(context, Sampling(9), reply) for context, reply in zip(contexts, replies, strict=False)]
    for parent, call in zip(calls, calls[1:], strict=False):  # noqa: RUF007
        call.follow(parent)
    assert [call.context_ids for call in calls] == contexts[: len(calls)]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_tuned_layers_are_used_and_leave_the_parameters_as_they_were(family):
    policy = Policy(tiny_network(family))
    assert isinstance(policy.network.model.layers[0].self_attn, fast.Attention), policy.tier_reason
    torch.testing.assert_close(policy.network.state_dict(), tiny_network(family).state_dict(), atol=0, rtol=0)


def test_a_tuned_layer_that_is_wrong_gives_way_to_the_stock_one(monkeypatch):
    monkeypatch.setattr(pointwise, "rotated", lambda x, cos, sin: x)
    policy = Policy(tiny_network())
    assert policy.tier.name == "fast" and "tuned layers failed" in policy.tier_reason
    assert not isinstance(policy.network.model.layers[0].self_attn, fast.Attention)
