"""Padding can touch no control loss."""

from dataclasses import replace

import pytest
import torch

from burnish import control
from burnish.control import Batch
from burnish.core.errors import BurnishError

LENGTHS = torch.tensor([4, 1, 3])
COLUMNS = ("action", "reward", "terminated", "sampler_logp", "advantage", "returns")
ENSEMBLES = ("q", "next_q", "policy_q")


def companions(x):
    return {"value": x["value"], "entropy": x["entropy"], "normalise": True}


LOSSES = {
    "nll": lambda b, x, **k: control.cloning_loss(b, x["logp"], **k),
    "l1": lambda b, x, **k: control.cloning_loss(b, x["vector"], distance="l1", action_mask=x["own"], **k),
    "cross_entropy": lambda b, x, **k: control.cloning_loss(
        replace(b, action=x["choice"]), x["vector"], distance="cross_entropy", **k
    ),
    "rnd": lambda b, x, **k: control.rnd_loss(
        b, x["vector"], x["target"], fraction=0.6, generator=torch.Generator().manual_seed(0), **k
    ),
    "reinforce": lambda b, x, **k: control.reinforce_loss(b, x["logp"], **companions(x), **k),
    "a2c": lambda b, x, **k: control.a2c_loss(b, x["logp"], **companions(x), **k),
    "ppo": lambda b, x, **k: control.ppo_loss(b, x["logp"], **companions(x), **k),
    "ppo_kl": lambda b, x, **k: control.ppo_kl_loss(b, x["logp"], x["kl"], **companions(x), **k),
    "redq": lambda b, x, **k: control.redq_loss(
        *(b, x["q"], x["next_q"], x["next_logp"], x["log_alpha"]),
        **{"policy_q": x["policy_q"], "logp": x["logp"], "target_entropy": -1, **k},
    ),
    "odt": lambda b, x, **k: control.odt_loss(b, x["logp"], x["entropy"], x["log_alpha"], target_entropy=-1, **k),
}
every_loss = pytest.mark.parametrize("name", LOSSES)
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def real_steps():
    """Every input that any loss has, for 8 steps. There are as many critics as episodes, to tempt a wrong broadcast."""
    generator = torch.Generator().manual_seed(1)
    scalars = ("logp", "value", "entropy", "kl", "next_logp", "reward", "sampler_logp", "advantage", "returns")
    shapes = dict.fromkeys(scalars, ()) | dict.fromkeys(("vector", "target", "action", *ENSEMBLES), (3,))
    steps = {name: torch.randn(8, *shape, generator=generator, dtype=torch.float64) for name, shape in shapes.items()}
    own = torch.rand(8, 3, generator=generator) < 0.7
    return steps | {"terminated": (torch.arange(8) % 4 == 3).double(), "choice": torch.arange(8) % 3, "own": own}


def pad(steps, mask, filler):
    def padded(values):
        junk = filler if values.is_floating_point() else 99
        return torch.full((*mask.shape, *values.shape[1:]), junk, dtype=values.dtype).index_put((mask,), values)

    return {name: padded(values) for name, values in steps.items()}


def outcome(name, steps, valid, **options):
    """The loss, and the gradient of each input, with any ensemble axis last."""
    leaves = {key: x.clone().requires_grad_(x.is_floating_point()) for key, x in steps.items()}
    leaves["log_alpha"] = torch.tensor(-0.5, dtype=torch.float64, requires_grad=True)
    given = {key: x.movedim(-1, 0) if key in ENSEMBLES else x for key, x in leaves.items()}
    loss = LOSSES[name](Batch(mask=valid, **{key: given[key] for key in COLUMNS}), given, **options)
    sum(term.sum() for term in loss.terms.values()).backward()
    return loss, {key: x.grad for key, x in leaves.items() if x.grad is not None}


def steps_first(key, term):
    return term.movedim(0, -1) if key in ("critic", "actor") else term


@every_loss
@every_reduction
@pytest.mark.parametrize(("width", "filler"), [(4, 7.0), (6, float("nan")), (4, float("inf"))])
def test_padding_changes_nothing(name, reduction, width, filler):
    mask = torch.arange(width) < LENGTHS[:, None]
    bare, bare_grads = outcome(name, real_steps(), None, reduction=reduction)
    padded, grads = outcome(name, pad(real_steps(), mask, filler), mask, reduction=reduction)
    torch.testing.assert_close(padded.metrics, bare.metrics)
    assert bare.terms.keys() == padded.terms.keys()
    assert any(grad.any() for grad in bare_grads.values())
    for key, term in padded.terms.items():
        if reduction == "none":
            torch.testing.assert_close(steps_first(key, term)[mask], steps_first(key, bare.terms[key]))
            assert not steps_first(key, term)[~mask].any()
        else:
            torch.testing.assert_close(term, bare.terms[key])
    torch.testing.assert_close({key: grad[mask] if grad.ndim else grad for key, grad in grads.items()}, bare_grads)
    assert not any(grad[~mask].any() for grad in grads.values() if grad.ndim)


@every_loss
@every_reduction
def test_a_wholly_masked_batch_gives_zero(name, reduction):
    mask = torch.zeros(3, 4, dtype=torch.bool)
    nothing = pad({key: x[:0] for key, x in real_steps().items()}, mask, float("nan"))
    loss, grads = outcome(name, nothing, mask, reduction=reduction)
    assert not any(x.any() for x in (loss.total, *loss.terms.values(), *loss.metrics.values(), *grads.values()))
    for key, term in loss.terms.items():
        assert (steps_first(key, term).shape[:2] if term.ndim else ()) == ((3, 4) if reduction == "none" else ())


@every_loss
def test_the_reductions_agree(name):
    mask = torch.arange(4) < LENGTHS[:, None]
    steps = pad(real_steps(), mask, 7.0)
    mean, total, each = (outcome(name, steps, mask, reduction=how)[0].terms for how in ("mean", "sum", "none"))
    for key, term in each.items():
        torch.testing.assert_close(total[key], term.sum())
        torch.testing.assert_close(mean[key], term.sum() / term.count_nonzero())


@every_loss
def test_the_mask_can_be_replaced_or_turned_off(name):
    steps, other = real_steps(), torch.arange(8) > 1
    own = ~other
    for choice, meant in [(other, other), (other[:, None], other), (False, None), (None, None)]:
        torch.testing.assert_close(
            outcome(name, steps, own, mask=choice)[0].terms, outcome(name, steps, meant)[0].terms
        )
    assert outcome(name, steps, own)[0].total != outcome(name, steps, None)[0].total


def test_a_losss_own_mask_combines_with_the_batchs():
    batch = Batch(mask=torch.tensor([True, True, False]), action=torch.tensor([[1.0, torch.nan], [2, 3], [50, 50]]))
    loss = control.cloning_loss(batch, torch.zeros(3, 2), distance="l1", action_mask=~batch.action.isnan())
    assert loss.total == 2

    batch, generator = Batch(mask=torch.arange(4000) < 2000), torch.Generator().manual_seed(0)
    chosen = control.rnd_loss(batch, torch.ones(4000, 1), torch.zeros(4000, 1), generator=generator, reduction="none")
    assert chosen.total[:2000].mean().item() == pytest.approx(0.25, abs=0.03)
    assert not chosen.total[2000:].any()


def test_the_clip_fraction_counts_steps_that_lost_their_gradient():
    logp = torch.tensor([1.0, 1.0, -1.0, -1.0, 0.0], requires_grad=True)
    loss = control.ppo_loss(Batch(sampler_logp=torch.zeros(5), advantage=torch.tensor([1.0, -1, 1, -1, 1])), logp)
    loss.total.backward()
    assert (logp.grad == 0).tolist() == [True, False, False, True, False]
    assert loss.metrics["clip_fraction"].item() == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: control.a2c_loss(Batch(advantage=x[:, None]), x), r"advantage has shape \(4, 1\).*make it \(4,\)"),
        (lambda x: control.ppo_loss(Batch(advantage=x), x), "The batch has no sampler_logp"),
        (lambda x: control.a2c_loss(Batch(advantage=x), x, reduction="avg"), "Use 'mean', 'sum' or 'none'"),
        (lambda x: control.a2c_loss(Batch(advantage=x), x, mask=[True, False] * 2), "Give a tensor"),
        (lambda x: control.cloning_loss(Batch(action=x), x, distance="mse"), "Choose from l1, l2"),
        (lambda x: control.redq_loss(Batch(), x[None], x[None], x, x[0], logp=x), "both policy_q and logp"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(BurnishError, match=words):
        call(torch.zeros(4))
