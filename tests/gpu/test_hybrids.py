"""A hybrid decodes in graphs, and neither a recording nor a burst spoils a state that is kept."""

import sys

import numpy as np
import pytest
import torch

from burnish.kernels.cuda.graphs import _refusing_waits
from burnish.kernels.recurrent import DeltaShape, delta_scan
from burnish.models import hybrid_decoder
from burnish.models.policy import Policy
from tests.support.gpu import BF16, GPU, HAS_FLA, PROMPT, error_of, fresh_kernel_set
from tests.support.numeric import change_device, engine, requests, sample, stock_logp
from tests.support.sampling import count_rows, following
from tests.support.tiny import slow_hybrid


@pytest.mark.usefixtures("tuned")
@torch.no_grad()
def test_a_later_turn_resumes_from_before_the_burst_that_ended_the_reply(monkeypatch):
    change_device(monkeypatch, "cuda", burst=3)
    monkeypatch.setattr(hybrid_decoder, "MARGIN", 2)
    policy, stock = Policy(slow_hybrid().to(GPU), BF16), slow_hybrid()
    sampler, rows = engine(policy), count_rows(policy)
    monkeypatch.setattr(type(sampler.stops), "reason", lambda _, call: "stop" if len(call.sampled_ids) == 4 else None)
    (first,) = sample(sampler, requests([PROMPT[:9]]))
    rows.clear()
    ended = sampler.step(following(first))
    assert rows == [4] and len(sampler._decoder._graphs._graphs) == 1  # Of those rows, one is read again.
    ended |= sampler.step([])
    calls = [first, *ended.values()]
    sampled = np.concatenate([call.sampler_logp for call in calls])
    assert error_of(sampled, torch.cat([stock_logp(stock, call) for call in calls])) < 0.01
    sampler.step(requests([[8]]))
    ids = torch.tensor([9], device=GPU)
    with policy.decoding(), _refusing_waits():
        sampler._decoder.advance(ids)


def scan_call():
    shape = DeltaShape(1, 2, 32, 32, 4)
    qkv, gates = torch.zeros(1, shape.channels, device=GPU, dtype=BF16), torch.zeros(1, 2, device=GPU)
    return qkv, gates, gates, torch.zeros(1, 2, 32, 32, device=GPU), shape, None


@pytest.mark.skipif(not HAS_FLA, reason="needs a real card and the extra hybrid")
def test_flash_linear_attention_passes_its_trial(tuned):
    assert tuned.tuned[delta_scan].check(*scan_call()) is not delta_scan.twin


@pytest.mark.falls_back
@torch.no_grad()
def test_the_missing_extra_names_itself(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    assert fresh_kernel_set(True).tuned[delta_scan].check(*scan_call()) is delta_scan.twin
    assert "runs without flash-linear-attention" in caplog.text and "pip install '.[hybrid]'" in caplog.text
