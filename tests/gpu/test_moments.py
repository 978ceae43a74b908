"""Adam's moments on a GPU: packed ones are the twin's, and in host memory they have the bits that they have on it."""

import pytest
import torch
from torch import nn

import burnish
from burnish import BurnishError
from burnish.kernels import cuda
from burnish.learner import moments
from burnish.learner.optimiser import Optimiser, Part
from burnish.learner.settings import OptimSettings
from tests.support.gpu import GPU, ROWS, fresh_kernel_set, saved_model, strict_only
from tests.support.runs import saved_state


def layer_with_gradient():
    torch.manual_seed(0)
    layer = nn.Linear(48, 70).to(GPU)
    for weight in layer.parameters():
        weight.grad = torch.randn(weight.shape).to(GPU)
    return layer


def after_updates(**settings):
    layer = layer_with_gradient()
    optimiser = Optimiser({"": Part(layer)}, OptimSettings(weight_decay=0.1, **settings))
    for _ in range(3):
        for weight in layer.parameters():
            weight.grad = torch.randn(weight.shape).to(GPU)
        optimiser.clip()
        optimiser.update(0.1)
    return optimiser.tensors()


def assert_same_bits(ours, expected):
    assert ours.keys() == expected.keys()
    assert all(torch.equal(ours[name].cpu(), expected[name].cpu()) for name in ours)


@pytest.mark.parametrize(("kind", "stored"), [("fp32", "exp_avg_sq/weight"), ("8bit", "moments/weight")])
def test_offloading_changes_no_bit(tuned, monkeypatch, kind, stored):
    on_card = after_updates(moments=kind)
    monkeypatch.setattr(moments, "PIECE", 32 * 48)
    offloaded = after_updates(moments=kind, offload=True)
    assert on_card[stored].is_cuda and offloaded[stored].is_cpu
    assert_same_bits(offloaded, on_card)


@strict_only
@pytest.mark.parametrize("kind", ["fp32", "8bit"])
def test_the_card_holds_one_piece_of_offloaded_moments_at_a_time(tuned, monkeypatch, kind):
    monkeypatch.setattr(moments, "PIECE", 32 * 48)
    layer, settings = layer_with_gradient(), OptimSettings(moments=kind, offload=True)
    before, optimiser = torch.cuda.memory_allocated(), Optimiser({"": Part(layer)}, settings)
    torch.cuda.reset_peak_memory_stats()
    optimiser.update(0.1)
    expected = moments.moment_bytes(layer.parameters(), settings).device
    assert torch.cuda.max_memory_allocated() - before == pytest.approx(expected, abs=64)


def test_a_host_with_no_room_is_refused(monkeypatch):
    monkeypatch.setattr(moments, "free_memory", lambda _: 8 * 48 * 70 - 1)
    with pytest.raises(BurnishError, match=r'host memory.*set optim.moments to "8bit"'):
        after_updates(offload=True)


@pytest.mark.falls_back
def test_the_kernel_has_the_twin_s_moments_and_gives_way_to_it_before_an_update(caplog):
    with cuda.using(GPU, kernels := fresh_kernel_set(True)):
        ours = after_updates(moments="8bit")
    checked = kernels.tuned[moments.packed_adamw_]
    assert checked.chosen and not checked.fell_back
    checked.forms, checked.chosen = [lambda *_: None], {}
    with cuda.using(GPU, kernels):
        Optimiser({"": Part(layer_with_gradient())}, OptimSettings(moments="8bit"))
        assert "runs without the fused 8-bit Adam" in caplog.text
        expected = after_updates(moments="8bit")
    assert torch.equal(ours["moments/weight"], expected["moments/weight"])
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-7)  # The strict device's sqrt may be off by a last bit.


def test_a_run_resumes_exactly_with_its_moments_moved_to_the_host(tmp_path):
    tasks = [{name: row[name] for name in ("prompt", "completion")} for row in ROWS[:1]]
    settings = {"model": saved_model(tmp_path / "model"), "tasks": tasks, "method": "sft", "quiet": True}
    settings |= {"kernels": "torch", "rollout": {"groups": 1}}

    def train(folder, steps, offload):
        optim = {"lr": 1e-2, "moments": "8bit", "offload": offload, "schedule": "constant"}
        return burnish.train(**settings, optim=optim, steps=steps, out=tmp_path / folder, resume=True).folder

    train("moved", 1, False)
    assert saved_state(train("moved", 2, True), 2) == saved_state(train("whole", 2, False), 2)
