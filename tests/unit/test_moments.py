"""Adam's moments in 8 bits: their rounding has no bias, never stalls or blows up, and does not depend on a split."""

import pytest
import torch
from torch import nn

from burnish.kernels import cpu
from burnish.kernels.packed_adam import Key, pack, random_bits, unpack
from burnish.learner import moments
from burnish.learner.moments import moment_bytes
from burnish.learner.optimiser import Optimiser, Part
from burnish.learner.settings import OptimSettings


def optimised(weight, seed=0, name="weight", **settings):
    """A parameter, and the function that updates it by a gradient and returns its optimiser's tensors."""
    parameter = nn.Parameter(weight.clone())
    optimiser = Optimiser({"": Part(nn.ParameterDict({name: parameter}))}, OptimSettings(**settings), seed=seed)

    def update(grad, rate=1e-6):
        parameter.grad = grad.clone()
        optimiser.clip()
        optimiser.update(rate)
        return optimiser.tensors()

    return parameter, update


def test_rounding_has_no_bias_even_for_a_change_far_below_one_level():
    square = torch.tensor([1.0, 0.999, 1.001, 3e-30, 1e5, 0.3])[:, None].repeat(1, 2**16)
    mean = torch.tensor([0.0, 0.003, -0.1, 0.23, -6.5, 13.0])[:, None] * square.sqrt()
    means, squares = unpack(pack(mean, square, random_bits(Key(2**31 - 5, 2**16), mean)))
    torch.testing.assert_close(squares.double().mean(1), square[:, 0].double(), rtol=6e-4, atol=0)
    torch.testing.assert_close(squares[1:3].double().mean(1), square[1:3, 0].double(), rtol=1.5e-4, atol=0)
    torch.testing.assert_close(means.double().mean(1), mean[:, 0].double(), rtol=3e-2, atol=0)
    torch.testing.assert_close(means[2:].double().mean(1), mean[2:, 0].double(), rtol=2e-3, atol=0)


@pytest.mark.slow
def test_thousands_of_tiny_updates_track_those_of_fp32_moments(library):
    """The rows have pure noise, a weak signal, a constant and rare gradients. Neighbours differ by up to 10^8."""
    torch.manual_seed(0)
    size = torch.logspace(-9, -1, 1024)[torch.randperm(1024)]
    with cpu.using(library):
        pairs = [optimised(torch.zeros(4, 1024), moments=kind, max_grad_norm=None) for kind in ("fp32", "8bit")]
        for step in range(3000):
            noise, rare = torch.randn(3, 1024), torch.rand(1024) < 0.01
            grad = torch.stack([noise[0], noise[1] + 0.3, torch.ones(1024), (noise[2] + 1) * rare])
            # After the fall, a second moment that stalled would leave the updates far too small.
            exact, packed = (update(grad * size * (1 if step < 1000 else 0.3)) for _, update in pairs)
    expected, ours = (weight.detach() for weight, _ in pairs)
    assert ((ours * expected).sum(1) / expected.square().sum(1)).tolist() == pytest.approx([1.01] * 4, abs=0.025)
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1) < torch.tensor([0.25, 0.11, 0.11, 0.12])).all()
    assert float((unpack(packed["moments/weight"])[1] / exact["exp_avg_sq/weight"]).mean()) == pytest.approx(
        1, abs=0.015
    )


def test_moments_beyond_the_format_s_range_never_blow_an_update_up(kernels):
    grad = torch.tensor([[0, 1e-44, 1e-30, 1e-20, -1e-17, 1e-15, 1e-3, -1e4, 1e9, 1e18]])
    weight, update = optimised(torch.zeros_like(grad), moments="8bit", eps=1e-30, max_grad_norm=None)
    for step in range(40):
        before = weight.detach().clone()
        update(grad * (step < 5), rate=1.0)
        assert (weight - before).abs().max() < 2
    assert weight[0, 0] == 0 and (weight * grad.sign())[0, 2:].lt(0).all()


def after_updates(count=3, weight=None, **keywords):
    grads = torch.randn(count, 37, 3, 15, generator=torch.Generator().manual_seed(0))
    settings = {"moments": "8bit", "weight_decay": 0.5, "eps": 1e-3, "max_grad_norm": 2.0} | keywords
    _, update = optimised(torch.ones(37, 3, 15) if weight is None else weight, **settings)
    return [list(update(grad, 0.1).values()) for grad in grads][-1]


def test_the_first_update_is_exact_and_the_c_form_has_the_twin_s_moments(library):
    with cpu.using(library):
        torch.testing.assert_close(after_updates(1)[0], after_updates(1, moments="fp32")[0])
        ours = after_updates()
    torch.testing.assert_close(ours, after_updates())


def test_rounding_is_keyed_and_pieces_change_no_bit(kernels, monkeypatch):
    whole = after_updates()
    for other in (after_updates(seed=1), after_updates(name="other")):
        assert (other[1] != whole[1]).float().mean() > 0.3
    monkeypatch.setattr(moments, "PIECE", 230)
    monkeypatch.setattr("burnish.kernels.packed_adam.CACHED", 100)
    assert all(map(torch.equal, after_updates(), whole))


def test_a_weight_that_is_not_contiguous_is_updated_in_place(kernels):
    ours = after_updates(weight=torch.ones(15, 3, 37).permute(2, 1, 0), max_grad_norm=None)
    assert not ours[0].is_contiguous() and all(map(torch.equal, ours, after_updates(max_grad_norm=None)))


def test_the_size_of_the_moments():
    layers = nn.Sequential(nn.Linear(1024, 8192, device="meta"), nn.Linear(9, 9, device="meta").requires_grad_(False))
    sizes = [
        moment_bytes(layers.parameters(), OptimSettings(moments=kind, offload=offload))
        for kind, offload in ((None, None), ("8bit", False), ("fp32", True), ("8bit", True))
    ]
    bias = 8 * 8192
    assert sizes == [(2**26 + bias, 0), (2**24 + bias, 0), (2**25 + bias, 2**26), (2**23 + bias, 2**24)]


def test_a_first_beta_at_which_rounding_would_pile_up_is_refused():
    with pytest.raises(ValueError, match=r"first beta above 0\.95"):
        OptimSettings(moments="8bit", betas=(0.99, 0.999))
