"""The balancing loss is transformers' own, taken over each episode alone."""

import asyncio

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import burnish
from burnish import BurnishError
from burnish.core.records import Call, Episode, Group, Sampling
from burnish.core.targets import sampled_targets
from burnish.credit.rewards import RewardCredit
from burnish.learner.microbatch import Models
from burnish.models.files import ModelFiles
from burnish.models.policy import Policy
from tests.support.methods import configure, learner_of
from tests.support.numeric import flat_gradient
from tests.support.ranks import uneven_groups
from tests.support.runs import small_run
from tests.support.tiny import save_tiny_model, tiny_network

PROMPT, WEIGHT = [7, 30, 12, 99, 41], 0.3


def call(context, reply):
    return Call(context, Sampling(8), reply, [-5.0] * len(reply), [0] * len(reply))


def gradient(network, targets, **budget):
    learner, _ = learner_of(configure(), Models(Policy(network), balance=WEIGHT), **budget)
    metrics, _ = learner.backward(targets)
    return metrics, flat_gradient(network)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "recompute_above"), [("qwen3_moe", 0), ("gpt_oss", 999), ("qwen3_next", 999), ("jamba", 0)]
)
def test_each_episode_has_the_stock_loss_of_its_own_rows(family, recompute_above):
    stock = tiny_network(family)

    def run(ids):
        return stock(torch.tensor([ids]), output_router_logits=True, use_cache=False)

    episodes = [
        Episode({}, 0, calls=[call(PROMPT, [8, 9, 10])]),
        Episode({}, 0, calls=[call(PROMPT, [8, 50]), call([*PROMPT, 8, 50, 60], [61, 62])]),  # a second turn
        Episode({}, 0, calls=[call(PROMPT, [20, 21]), call([*PROMPT[:2], 70], [71, 72])]),  # a fork after two tokens
        Episode({}, 0, calls=[call(PROMPT, [90, 91])], dropped="failed"),
    ]
    forked = zip(run([*PROMPT, 20]).router_logits, run([*PROMPT[:2], 70, 71]).router_logits, strict=True)
    losses = [
        run([*PROMPT, 8, 9]).aux_loss,
        run([*PROMPT, 8, 50, 60, 61]).aux_loss,
        load_balancing_loss_func(tuple(torch.cat([first, second[2:]]) for first, second in forked), 4, 2),
    ]
    expected = torch.stack(losses).mean()
    (WEIGHT * expected).backward()
    # No token has an advantage, so the whole gradient is this loss's.
    metrics, ours = gradient(tiny_network(family), sampled_targets(episodes), recompute_above=recompute_above)
    assert metrics["balance"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["loss"] == pytest.approx(WEIGHT * expected.item(), rel=1e-5)
    assert (ours - flat_gradient(stock)).norm() < 1e-4 * flat_gradient(stock).norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "jamba"])
def test_no_split_changes_it(family):
    config, groups = configure(), uneven_groups((3, 2))
    constant = Group(1, [Episode({}, 1, calls=[call(PROMPT, [8, last])], reward=1.0) for last in (9, 10)])
    targets = asyncio.run(RewardCredit(config.advantage, config.loss, None)([*groups, constant]))
    (metrics, whole), *others = (gradient(tiny_network(family), targets, tokens=tokens) for tokens in (999, 45, 1))
    for their_metrics, theirs in others:
        assert their_metrics == pytest.approx(metrics, rel=1e-4, abs=1e-6)
        assert (theirs - whole).norm() < 1e-4 * whole.norm()


def test_the_setting_evens_out_the_routing(tmp_path):
    def stock_loss(folder):
        network = ModelFiles.open(str(folder)).load_network(torch.device("cpu"))
        return network(torch.tensor([run.episodes(1)[0].calls[0].context_ids]), output_router_logits=True).aux_loss

    mixture = save_tiny_model(tmp_path / "model", "qwen3_moe", num_experts=16)
    tasks = [{"prompt": "a" * 30}]  # equal tokens go to the same experts
    settings = small_run(mixture, tasks=tasks, steps=3, reward=lambda reply, task: 0.0, optim={"lr": 3e-3}, eval={})
    run = burnish.train(**settings, experts={"balance": 0.1}, out=tmp_path / "run")
    assert run.metrics()[-1]["balance"] < run.metrics()[0]["balance"]
    assert stock_loss(run.model) < stock_loss(mixture) - 0.05


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [
        ("llama", {}, "is dense"),
        ("jamba", {"num_experts": 1, "num_experts_per_tok": 1}, "is dense"),
        ("nemotron_h", {}, "has no balancing loss"),
    ],
)
def test_a_model_without_such_routers_is_refused_before_it_is_read(tmp_path, family, shape, message):
    model = save_tiny_model(tmp_path / "model", family, **shape)
    (tmp_path / "model/model.safetensors").unlink()
    with pytest.raises(BurnishError, match=f"experts.balance is set, but this {family} model {message}"):
        burnish.train(**small_run(model), experts={"balance": 0.1}, out=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "row", "more"),
    [
        ("sft", {"prompt": "ab", "completion": "cd"}, {"lora": {"rank": 2}}),
        ("dpo", {"prompt": "ab", "chosen": "cd", "rejected": "ef"}, {}),
        ("distill", {"prompt": "ab", "completion": "cd"}, {}),
    ],
)
def test_it_is_added_to_the_other_methods(tmp_path, method, row, more):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    settings = {"model": model, "method": method, "tasks": [row], "steps": 1, "precision": "fp32", "device": "cpu"}
    settings |= more | ({"teacher": model} if method == "distill" else {})
    (plain,), (balanced,) = (
        burnish.train(**settings, experts={"balance": weight}, out=tmp_path / str(weight)).metrics()
        for weight in (0, 2)
    )
    assert balanced["loss"] - plain["loss"] == pytest.approx(2 * balanced["balance"], rel=1e-4)
    assert balanced["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-4)
