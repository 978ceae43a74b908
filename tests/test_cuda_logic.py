"""What CUDA does differently, run on a CPU: bursts, graphs over fixed buffers, and FlexAttention's masks."""

import pytest
import torch
from burnish.kernels.flex import BLOCK, FlexTreeLayout
from burnish.kernels.graphs import HostReads, graph_size

from burnish.core.records import Call, Sampling
from burnish.core.tree import build_tree
from burnish.kernels.attention import TreeLayout
from burnish.kernels.draw import draw
from burnish.kernels.layout import Rule
from burnish.models.decoder import LONGEST_BURST
from burnish.models.policy import Policy
from tests.numeric import engine, requests, sample
from tests.test_sampler import OFTEN, PROMPTS, assert_sampled_from
from tests.tiny import tiny_network

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "lfm2"])
@pytest.mark.parametrize("graphs", [False, True])
def test_bursts_and_graphs_give_the_same_replies(family, graphs):
    policy = Policy(tiny_network(family))
    asked = requests(PROMPTS, 3, max_tokens=70) + requests(PROMPTS[:2], max_tokens=37, top_k=30, top_p=0.9)
    plain = sample(engine(policy, OFTEN[:8], max_batch=7), asked)
    policy.tier.graphs, bursting = graphs, engine(policy, OFTEN[:8], max_batch=7)
    bursting.burst = LONGEST_BURST
    calls = sample(bursting, asked)
    assert [(call.sampled_ids, call.kept_ids) for call in calls] == [
        (call.sampled_ids, call.kept_ids) for call in plain
    ]
    assert_sampled_from(tiny_network(family), calls)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
@torch.no_grad()
def test_a_token_inside_a_burst_never_waits_for_the_host(family):
    policy = Policy(tiny_network(family))
    policy.tier.graphs = True
    decoder, ids, uniform = policy.tier.decoder(), torch.tensor([9, 9, 9]), torch.rand(3, dtype=torch.float64)
    decoder.step([Call(prompt, Sampling(20)) for prompt in PROMPTS])
    decoder.advance(ids)
    with HostReads() as reads:
        for sampling in (Sampling(1), Sampling(1, 0.5, 9, 0.8), Sampling(1, 0)):
            ids = draw(policy.logits(decoder.advance(ids)), uniform, sampling).ids
        assert not reads.seen
        int(ids[0])
        assert reads.seen


def test_few_graphs_serve_every_batch():
    assert all(size <= graph_size(size) < 1.5 * size for size in range(1, 1025))
    assert len({graph_size(size) for size in range(1, 1025)}) == 20


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("rule", [Rule(0.3), Rule(0.3, window=50, softcap=2.0)])
def test_flex_attention_matches_the_twin_and_skips_only_hidden_blocks(rule):
    tree = build_tree([[0] * shared + [shared] * own for shared, own in ((100, 300), (130, 5), (20, 290))])
    rows, layout = len(tree.ids), FlexTreeLayout(tree, CPU, torch.float32)
    parts = torch.randn(rows, 8, 16).split([4, 2, 2], 1)
    torch.testing.assert_close(layout.attend(0, *parts, rule), TreeLayout(tree, CPU).attend(0, *parts, rule))
    # Without its compiler, FlexAttention applies the mask to every block, so the list of blocks is checked apart.
    blocks = layout._mask(rule.reach).to_dense()[0, 0].bool()
    row, key = (layout.bias(slice(0, rows), torch.arange(rows), rule.window) == 0).nonzero().T
    assert blocks[row // BLOCK, key // BLOCK].all()
    assert blocks.sum() < len(blocks) * (len(blocks) + 1) / 2


def test_a_model_that_waits_for_the_device_is_not_recorded():
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    networks = tiny_network(), tiny_network(**dynamic), tiny_network("qwen3_moe")
    assert [Policy(network).tier.can_be_recorded() for network in networks] == [True, False, False]
