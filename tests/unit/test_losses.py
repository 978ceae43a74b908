"""The policy loss and the masked reduction, on plain tensors."""

import math
from dataclasses import replace

import pytest
import torch

from burnish import BurnishError
from burnish.core.targets import Scores, Targets
from burnish.losses.policy import kl_estimate, value_error
from burnish.losses.reduce import masked_reduce
from tests.support.batches import EVERY_METHOD
from tests.support.methods import configure, evaluate_loss, loss_of

EPISODE = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2, 3, 3])
MASK = torch.tensor([1, 0, 1, 0, 0, 1, 1, 0, 1, 1, 0], dtype=torch.bool)  # episode 1 is wholly masked
EVERYTHING = {
    "method": "ppo",
    "teacher": "t",
    "loss": {
        **{"kl_mask_threshold": 0.3, "dppo_mask": "kl", "denominator": "kept", "teacher_tau": 0.5, "entropy_coef": 0.1},
        **{"kl": {"coef": 0.1, "ratio_weighted": True}, "correction": {"mode": "truncate", "level": "sequence"}},
    },
}
SUPERVISED = {"sft": {"method": "sft"}, "distill": {"method": "distill", "teacher": "t"}}
SETTINGS = EVERY_METHOD | SUPERVISED | {"everything": EVERYTHING}


def outcome(settings, mask=MASK, junk=None, rows=slice(None)):
    """The loss, its gradient for each of the head's vectors, and the sums of its statistics."""
    columns = -torch.rand(11, len(EPISODE), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    columns[3] += 0.5
    columns = (columns if junk is None else torch.where(mask, columns, junk))[:, rows]
    vectors, episode, mask = columns[[0, 1, 2, 10]].requires_grad_(), EPISODE[rows], mask[rows]
    targets = Targets([], episode, episode, episode, episode, mask.double(), *columns[3:10])
    terms = evaluate_loss(loss_of(configure(**settings)), Scores(*vectors), targets)
    terms.loss.sum().backward()
    sums = {
        name: masked_reduce(values.detach().double(), mask, reduction="sum")
        for name, values in terms.statistics.items()
    }
    return terms.loss.sum().detach(), vectors.grad, sums


@pytest.mark.parametrize("name", SETTINGS)
def test_what_is_masked_reaches_no_value_gradient_or_divisor(name):
    loss, grad, sums = outcome(SETTINGS[name], rows=MASK)
    assert grad.abs().sum() > 0
    for junk in (math.nan, math.inf, -math.inf):
        padded_loss, padded_grad, padded_sums = outcome(SETTINGS[name], junk=junk)
        torch.testing.assert_close((padded_loss, padded_grad[:, MASK], padded_sums), (loss, grad, sums))
        assert not padded_grad[:, ~MASK].any()


@pytest.mark.parametrize("name", SETTINGS)
def test_a_wholly_masked_batch_gives_zero_with_a_zero_gradient(name):
    loss, grad, sums = outcome(SETTINGS[name], torch.zeros_like(MASK), math.nan)
    assert loss == 0 and not grad.any() and not any(sums.values())


def test_entropy_has_a_gradient_only_when_it_earns_a_bonus():
    assert not outcome({})[1][1].any()
    torch.testing.assert_close(outcome({"loss": {"entropy_coef": 0.6}})[1][1], -0.1 * MASK.double())


def test_a_regulariser_stays_on_tokens_that_a_mask_drops():
    regularised = {"kl": {"coef": 1}, "kl_mask_threshold": 1e-12, "denominator": "kept"}
    torch.testing.assert_close(
        outcome({"loss": regularised})[:2], outcome({"loss": {"kl": {"coef": 1}, "adv_tau": 0}})[:2]
    )


def terms_at(ratios, advantages, **loss):
    logp, zeros = torch.tensor(ratios).log().sub(5).requires_grad_(), torch.zeros(len(ratios))
    episode = zeros.long()
    targets = Targets([], episode, episode, episode, episode, zeros + 1, torch.tensor(advantages), zeros - 5)
    policy_loss = loss_of(configure(loss={"anchor": "sampler", "aggregation": "none"} | loss))
    terms = evaluate_loss(policy_loss, Scores(logp, zeros), replace(targets, start_logp=logp.detach()))
    terms.loss.sum().backward()
    return terms, logp.grad


def test_clipped_means_that_a_token_lost_its_gradient():
    ratios, advantages = [2.0, 2.0, 0.5, 0.5, 4.0, 2.0], [1.0, -1.0, 1.0, -1.0, -1.0, 0.0]
    assert terms_at(ratios, advantages, dual_clip=3)[0].statistics["clipped"].tolist() == [1, 0, 0, 1, 1, 0]
    assert not terms_at(ratios, advantages, objective="cispo")[0].statistics["clipped"].any()
    assert not terms_at(ratios, advantages, anchor="start")[0].statistics["clipped"].any()


def test_a_capped_ratio_keeps_its_gradient_in_both_forms():
    for form in ("ratio", "score"):
        _, grad = terms_at([2.0, 50.0], [1.0, 1.0], objective="ratio", ratio_cap=20, form=form)
        torch.testing.assert_close(grad, torch.tensor([-2.0, -20.0]))


def test_an_extreme_token_neither_overflows_nor_escapes_its_penalty():
    logp = torch.tensor([-200.0], requires_grad=True)
    kl_estimate("k3", logp, torch.zeros(1)).backward()
    assert -math.inf < logp.grad < -1e6


def test_the_value_loss_is_clipped_only_on_the_way_to_the_return():
    value = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    error = value_error(value, torch.zeros(3), torch.ones(3), 0.2)
    error.sum().backward()
    torch.testing.assert_close(error, torch.tensor([0.9, 0.8, 1.5]).square() / 2)
    torch.testing.assert_close(value.grad, torch.tensor([-0.9, 0, -1.5]))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda tokens: tokens.logp.mean(), r"shape \(\) for 2 tokens"),
        (lambda tokens: tokens.logp.sqrt(), "not finite"),
        (lambda tokens: 1.0, "a float"),
        (lambda tokens: tokens.advantage, "no gradient"),
        (lambda tokens: tokens.log_prob, "AttributeError.*log_prob"),
    ],
)
def test_a_faulty_objective_is_explained(objective, message):
    with pytest.raises(BurnishError, match=message):
        terms_at([1.0, 1.0], [1.0, 1.0], objective=objective)


def test_masks_combine_and_broadcast_and_are_counted_afterwards():
    values = torch.arange(12.0).view(2, 2, 3)
    rows, cells = torch.tensor([[True, False], [True, True]]), torch.tensor([True, True, False]).expand(2, 2, 3)
    assert masked_reduce(values, rows) == values[rows].mean()
    assert masked_reduce(values, rows[..., None, None], None, cells) == values[rows][:, :2].mean()
    assert masked_reduce(values, rows, weights=torch.tensor([0.0, 2.0])) == values[1].mean()
    assert masked_reduce(values, rows, reduction="none").equal(values * rows[..., None])
    with pytest.raises(ValueError, match="does not fit"):
        masked_reduce(values, torch.ones(2, 2, 3, 2))


def test_with_no_advantage_from_rewards_a_mask_follows_the_teachers():
    logp, zeros = torch.tensor([0.9, 0.1]).log().requires_grad_(), torch.zeros(2)
    columns = zeros + 1, zeros - 1, (zeros + 0.5).log()
    targets = Targets([], *[zeros.long()] * 4, *columns, teacher_logp=(zeros + 0.99).log())
    loss = loss_of(configure("dppo", teacher="t", loss={"teacher_tau": 1, "adv_tau": 0, "kl_tau": 0}))
    terms = evaluate_loss(loss, Scores(logp, zeros), targets)
    terms.loss.backward()
    assert terms.statistics["masked/dppo/positive"].tolist() == [True, False]
    assert logp.grad[0] == 0 > logp.grad[1]
