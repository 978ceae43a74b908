"""A decoding graph reports the experts that it chose, and the learner replays them."""

import pytest
import torch

from benchmarks.replay import compare
from burnish.core.records import Episode
from burnish.models.replay import RouterReplay, find_routing
from tests.support.gpu import FP32, PROMPT, network_of, policy_of
from tests.support.numeric import change_device, requests, sample
from tests.support.routes import assert_stock_routes, reporting_engine


@pytest.mark.usefixtures("tuned")
@torch.no_grad()
def test_a_padded_graph_reports_each_token_of_a_burst(monkeypatch):
    change_device(monkeypatch, "cuda", burst=3)
    policy, stock = policy_of("qwen3_moe", FP32), network_of("qwen3_moe")
    engine = reporting_engine(policy, stock)
    (call,) = sample(engine, requests([PROMPT[:5]], max_tokens=5))
    assert len(engine._decoder._graphs._graphs) == 1
    assert_stock_routes(stock, call)
    policy.replay = RouterReplay(find_routing(stock)[0], policy.network)
    assert compare(policy, [Episode({}, 0, calls=[call])], replays=True)["drift"] < 1e-4
