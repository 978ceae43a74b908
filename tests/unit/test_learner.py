"""The learner on a tiny model: any layout gives the same gradient, and nothing is computed that is not needed."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from burnish import BurnishError, OptimSettings
from burnish.core.tree import pack
from burnish.learner.microbatch import micro_batches, mini_batches
from burnish.learner.optimiser import Optimiser, Part
from burnish.models.policy import Policy
from tests.support.batches import EVERY_METHOD, EXTRAS, disturb, prepare
from tests.support.marks import slow_except
from tests.support.methods import configure, learner_of
from tests.support.numeric import gradient, relative_error, stock_logp
from tests.support.tiny import tiny_network

pytestmark = pytest.mark.usefixtures("kernels")


def backward(config, models, targets, **budget):
    metrics, _ = learner_of(config, models, **budget)[0].backward(targets)
    modules = [models.policy, *([models.critic.head, models.critic.body] if models.critic else [])]
    return metrics, torch.cat([gradient(module) for module in modules])


def count_passes(policy):
    """A list that gains (rows, whether with a gradient) for each pass."""
    passes = []
    embedding = policy.network.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: passes.append((ids[0].numel(), torch.is_grad_enabled())))
    return passes


@pytest.mark.parametrize(
    "method", slow_except(EVERY_METHOD, "grpo", "dapo", "ppo", "gspo", "kept", "regularised", "corrected", "custom")
)
def test_any_split_gives_the_same_gradient_and_metrics(method):
    config = configure(**EVERY_METHOD[method])
    models, targets = prepare(config)
    targets = replace(
        targets, start_logp=targets.sampler_logp + np.random.default_rng(0).normal(0, 0.1, len(targets.call))
    )
    metrics, whole = backward(config, models, targets)
    for budget in ({"tokens": 1}, {"tokens": 30, "recompute_above": 0}):
        split_metrics, split = backward(config, models, targets, **budget)
        assert relative_error(split, whole) < 1e-5
        assert split_metrics == pytest.approx(metrics, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_gradient_is_that_of_stock_transformers_and_a_constant_group_counts_with_no_pass(family):
    config, stock = configure(), tiny_network(family)
    models, targets = prepare(config, family, stale=False)
    logp = torch.cat([stock_logp(stock, call) for call in targets.calls])
    (-(logp * torch.tensor(targets.advantage)).mean()).backward()
    expected, passes = gradient(stock), count_passes(models.policy)
    assert relative_error(backward(config, models, targets, tokens=1)[1], expected) < 1e-5
    assert [with_gradient for _, with_gradient in passes] == [True] * 8


def test_a_micro_batch_holds_whole_episodes_within_the_budget():
    _, targets = prepare(configure())
    parts = list(micro_batches(targets, 25, shares_prefixes=True))
    assert np.concatenate([rows for rows, _ in parts]).tolist() == list(range(len(targets.call)))
    assert sum(len(set(targets.episode[rows])) for rows, _ in parts) == 12 > len(parts) > 2
    assert all(len(pack(targets.select(rows)).tree.ids) == tokens <= 25 for rows, tokens in parts)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 5, 40])
def test_mini_batches_share_out_every_episode_once(count):
    _, targets = prepare(configure())
    parts = mini_batches(targets, count, seed=0)
    assert sorted(np.concatenate(parts)) == list(range(len(targets.call)))
    sizes = [len(set(targets.episode[rows])) for rows in parts]
    assert (len(sizes), sum(sizes)) == (min(count, 12), 12) and max(sizes) - min(sizes) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [True]),
        ({"optim": {"epochs": 2}}, [True, True]),
        ({"method": "dppo", "optim": {"minibatches": 2}}, [True, True]),
        ({"optim": {"minibatches": 2}}, [False, True, True]),
        ({"loss": {"kl_mask_threshold": 0.1}}, [True]),
        (EXTRAS["kept"], [False, True]),
    ],
)
def test_an_extra_pass_is_made_only_when_needed(settings, expected):
    config = configure(**settings)
    models, targets = prepare(config)
    passes, (learner, run) = count_passes(models.policy), learner_of(config, models)
    run(learner.step(targets))
    assert [with_gradient for _, with_gradient in passes] == expected


@pytest.mark.slow
@pytest.mark.parametrize("loss", [{}, EXTRAS["kept"]["loss"] | {"correction": {"mode": "reject", "low": 0.9}}])
def test_later_updates_are_clipped_against_the_starting_policy(loss):
    config, results = configure(loss=loss, optim={"lr": 1e-2, "eps": 1e-3, "epochs": 2, "minibatches": 3}), []
    for given in (False, True):
        models, targets = prepare(config)
        learner, run = learner_of(config, models)
        targets = replace(targets, start_logp=run(learner.score("policy", targets)).logp) if given else targets
        assert run(learner.step(targets))["clipped"] > 0
        assert learner.updates == 6
        results.append(learner.weights())
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


def expected_drops(name, p, q, advantage):
    coins = q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p))
    return {
        "kl_mask": np.abs(np.log(p / q)) > 0.3,
        "tv": np.where(advantage > 0, p - q > 0.002, q - p > 0.004),
        "kl": np.where(advantage > 0, (p > q) & (coins > 1e-4), (p < q) & (coins > 2e-4)),
        "ipo": (p - q > 0.002) | (q - p > 0.004),
        "reject": (p / q < 0.8) | (p / q > 1.3),
    }[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric", "loss"),
    [
        ("kl_mask", "kl", {"kl_mask_threshold": 0.045}),
        ("tv", "dppo", {"dppo_mask_low": 0.004, "dppo_mask_high": 0.002}),
        ("kl", "dppo", {"dppo_mask": "kl", "dppo_mask_low": 2e-4, "dppo_mask_high": 1e-4}),
        ("ipo", "dppo", {"dppo_mask": "ipo", "dppo_mask_low": 0.004, "dppo_mask_high": 0.002}),
        ("reject", "correction", {"correction": {"mode": "reject", "low": 0.8, "high": 1.3}}),
    ],
)
def test_on_stale_samples_each_mask_drops_the_right_tokens(name, metric, loss):
    config, stock = configure(loss=loss | {"kl_tau": 0}), tiny_network()
    models, targets = prepare(config)
    disturb(stock)
    logp, advantage = torch.cat([stock_logp(stock, call) for call in targets.calls]), targets.advantage
    dropped = expected_drops(name, logp.detach().double().exp().numpy(), np.exp(targets.sampler_logp), advantage)
    (-(logp * torch.tensor(advantage * ~dropped)).mean()).backward()
    metrics, ours = backward(config, models, targets)
    assert relative_error(ours, gradient(stock)) < 1e-5
    for sign, side in (("positive", advantage > 0), ("negative", advantage < 0)):
        assert 0 < metrics[f"masked/{metric}/{sign}"] == pytest.approx((dropped & side).mean())
        assert not dropped[side].all()
    fresh, _ = backward(config, *prepare(config, stale=False))
    assert fresh[f"masked/{metric}/positive"] == fresh[f"masked/{metric}/negative"] == 0
    assert metrics["ess"] < fresh["ess"] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "ppo", "kept"])
def test_a_wholly_masked_batch_is_a_step_with_no_gradient(method):
    config = configure(**EVERY_METHOD[method], optim={"minibatches": 2})
    models, targets = prepare(config)
    learner, run = learner_of(config, models)
    metrics = run(learner.step(replace(targets, weight=0 * targets.weight)))
    assert metrics["loss"] == metrics["grad_norm"] == metrics["trained_tokens"] == 0
    assert np.isfinite(list(metrics.values())).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "own_critic"])
def test_the_critic_learns_the_returns(method):
    config = configure(**EVERY_METHOD[method], optim={"lr": 0})
    models, targets = prepare(config)
    learner, run = learner_of(config, models)
    body, errors = torch.cat([p.flatten() for p in models.critic.body.parameters()]), []
    for _ in range(25):
        targets = replace(targets, value=run(learner.score("critic", targets)).value)
        errors.append(run(learner.step(targets))["value_loss"])
    assert errors[-1] < errors[0] / 2
    moved = not torch.equal(body, torch.cat([p.flatten() for p in models.critic.body.parameters()]))
    assert moved == (method == "own_critic")


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    config = configure(loss={"objective": lambda tokens: (tokens.logp - tokens.logp.detach()).sqrt()})
    models, targets = prepare(config)
    learner, run = learner_of(config, models)
    with pytest.raises(BurnishError, match="not finite"):
        run(learner.step(targets))
    assert all(weight.isfinite().all() for weight in learner.weights().values())


def test_tiny_updates_accumulate_in_bf16_also_across_a_resume():
    state = None
    for _ in range(2):
        norm = Policy(tiny_network(), torch.bfloat16).network.model.norm
        optimiser = Optimiser({"": Part(norm)}, OptimSettings())
        for name, tensor in optimiser.tensors().items() if state else ():
            tensor.copy_(state[name])
        for _ in range(500):
            norm.weight.grad = torch.ones_like(norm.weight)
            optimiser.update(1e-6)
        state = optimiser.tensors()
    torch.testing.assert_close(norm.weight.detach(), torch.full((32,), 0.999), atol=2e-5, rtol=0)


def test_updates_are_those_of_stock_adamw_with_clipping():
    torch.manual_seed(0)
    ours = torch.nn.Linear(300, 70)
    stock, settings = copy.deepcopy(ours), {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01}
    optimiser = Optimiser({"": Part(ours)}, OptimSettings(max_grad_norm=20, weight_decay=0.5, **settings))
    adam = torch.optim.AdamW(
        [{"params": [stock.weight], "weight_decay": 0.5}, {"params": [stock.bias]}], weight_decay=0, **settings
    )
    for size in (1, 0.01, 3):
        for own, other in zip(ours.parameters(), stock.parameters(), strict=True):
            own.grad = size * torch.randn_like(own)
            other.grad = own.grad.clone()
        assert optimiser.clip() == pytest.approx(float(torch.nn.utils.clip_grad_norm_(stock.parameters(), 20)))
        optimiser.update(0.1)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_the_schedule():
    optim = OptimSettings(lr=4, warmup_steps=2, decay_steps=2, final_lr=1)
    assert [optim.rate(step) for step in range(6)] == [2, 4, 4, 2.5, 1, 1]
