"""Control runs, as a user makes them."""

import asyncio
import signal
import sys
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import burnish
from burnish import control
from burnish.config.layers import lookup, merge, nest
from burnish.control import commands as wiring
from burnish.control.config import PRESETS, ControlConfig
from burnish.control.demonstrations import read_demonstrations
from burnish.control.source import Collector, make_envs, summarise
from burnish.core.errors import BurnishError
from burnish.kernels.device import seeded
from burnish.kinds import validate
from tests.support.runs import command, files, in_process, killed_after, outcome, train_until


class Echo(gym.Env):
    """Pays 1 for repeating the bit that it shows, on a dial from 2 to 3 or by a choice. Chance earns about half."""

    observation_space = gym.spaces.Discrete(2)

    def __init__(self, dial=True, lengths=(3, 4)):
        self.action_space = gym.spaces.Box(2, 3, (1,)) if dial else gym.spaces.Discrete(2, start=2)
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.bit = self.np_random.integers(*self.lengths), self.np_random.integers(2)
        return self.bit, {}

    def step(self, action):
        assert action in self.action_space
        reward = 1 - abs(np.sum(action) - 2 - self.bit)
        self.left, self.bit = self.left - 1, self.np_random.integers(2)
        return self.bit, float(reward), not self.left, False, {}


SHOWN = [
    {"observations": [n % 2, n // 2, 1], "actions": [2 + n % 2, 2 + n // 2, 3], "rewards": [1] * 3} for n in range(4)
]
OWN = {
    "redq": {"replay": {"updates": 6, "batch_size": 16, "capacity": 64}, "redq": {"critics": 3}},
    "bc": {"replay": {"updates": 3, "batch_size": 16}, "tasks": SHOWN},
    "odt": {"replay": {"updates": 3, "batch_size": 16, "capacity": 64}, "tasks": SHOWN, "odt": {"target_return": 3}},
} | {method: {"optim": {"epochs": 2, "minibatches": 1}} for method in ("ppo", "ppo_kl", "rnd")}


def small(method, out=None, env=(), **changes):
    common = {
        "kind": "control",
        "env": {"name": "tests.integration.test_control_runs:Echo", **dict(env)},
        "method": method,
        "steps": 4,
        "quiet": True,
        "out": out,
        "network": {"width": 16, "depth": 1},
        "rollout": {"envs": 8},
        "eval": {"episodes": 4},
        "optim": {"lr": 0.02},
    }
    return merge(common, OWN.get(method, {}), changes)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "dial"), [(method, method in ("ppo_kl", "redq", "bc")) for method in PRESETS])
def test_every_loss_learns(tmp_path, method, dial):
    run = burnish.train(**small(method, tmp_path, {"dial": dial}, steps=15))
    assert run.metrics()[0]["reward"] < 2.2
    assert run.metrics()[-1]["reward"] > 2.4
    assert run.evals()[-1]["reward"] > 2.7
    assert run.metrics()[-1]["reward"] == pytest.approx(np.mean([row["reward"] for row in run.episodes(15)]))


def test_a_decision_transformer_learns_from_its_own_episodes_alone(tmp_path):
    own = {"tasks": None, "odt": {"target_return": 1}, "rollout": {"envs": 128}, "optim": {"lr": 0.01}}
    replay = {"updates": 20, "batch_size": 64, "capacity": 512}
    run = burnish.train(**small("odt", tmp_path, {"dial": False, "lengths": (1, 2)}, replay=replay, **own))
    assert run.metrics()[0]["reward"] < 0.65 < 0.9 < run.metrics()[-1]["reward"]


def learned(settings, spoil=lambda episodes: episodes):
    """The metrics and the learner's state after two steps, with no run folder."""

    async def compute(function, *arguments):
        return function(*arguments)

    async def step(number):
        episodes = spoil(collector.collect(policy.actor(collector.count, False), number, config.rollout.min_steps))
        return summarise(episodes) | await learner.step(await wiring._credit(config, learner)(episodes))

    config = validate(settings)
    collector = Collector(make_envs(Echo, {"lengths": (1, 5)}, config.rollout.envs, config.rollout.max_episode_steps))
    shown = config.tasks and read_demonstrations(config.tasks, collector.spaces, True)
    with seeded(0):
        policy = wiring._policy(config, collector.spaces)
        learner = wiring._learner(config, policy, shown, compute)
    metrics = [asyncio.run(step(number)) for number in range(2)]
    return metrics, {name: x.tolist() for name, x in learner.state_dict().items() if torch.is_tensor(x)}


@pytest.mark.parametrize("method", PRESETS)
def test_more_padding_full_of_nan_changes_no_metric_statistic_or_weight(method):
    def spoil(episodes):
        wider = {name: torch.cat([x, torch.zeros_like(x)], 1) for name, x in vars(episodes).items() if x is not None}
        for column in wider.values():
            if column is not wider["mask"]:
                column[~wider["mask"]] = torch.nan
        return replace(episodes, **wider)

    assert learned(small(method), spoil) == learned(small(method))


CHANGES = {
    "a2c": {
        "rollout": {"envs": 3, "min_steps": 4, "max_episode_steps": 2},
        "network": {"width": 8, "depth": 2},
        "optim": {"lr": 0.1, "minibatches": 2, "warmup_steps": 2},
        "loss": {"entropy_weight": 0.1},
        "advantage": {"gamma": 0.5, "lam": 0.5},
    },
    "ppo_kl": {"loss": {"kl_target": 9}, "optim": {"epochs": 1}},
    "rnd": {"loss": {"clip": 0.01}, "rnd": {"weight": 9, "fraction": 1}},
    "redq": {
        "redq": {"critics": 2, "subset": 1, "tau": 1, "actor_every": 1},
        "replay": {"capacity": 4, "batch_size": 4, "updates": 2},
        "loss": {"target_entropy": 0.6},
        "advantage": {"gamma": 0.5},
    },
    "odt": {"odt": {"target_return": 9, "context": 1, "offline_steps": 1}, "loss": {"target_entropy": 0.6}},
}


@pytest.mark.parametrize("method", CHANGES)
def test_each_setting_changes_what_is_learned(method):
    usual = learned(small(method))[0]
    for name, _ in ControlConfig.leaves():
        if (value := lookup(CHANGES[method], name)) is not None:
            assert learned(merge(small(method), nest(name, value)))[0] != usual, name


@pytest.mark.parametrize("method", ["ppo_kl", "rnd", "bc", "odt"])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, method):
    burnish.train(**small(method, tmp_path / "whole"))
    train_until(2, **small(method, tmp_path / "broken"))
    assert command("resume", tmp_path / "broken") == 0
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_killed_run_exports_and_resumes(tmp_path):
    run = partial(small, "redq", checkpoint={"every": 2})
    whole = burnish.train(**run(tmp_path / "whole", steps=2))
    assert in_process(tmp_path / "log", killed_after, 3, run(tmp_path / "broken")).status == -signal.SIGKILL
    assert command("export", tmp_path / "broken", tmp_path / "export") == 0
    assert files(tmp_path / "export") == files(whole.model)
    assert command("resume", tmp_path / "broken") == command("resume", tmp_path / "whole", "--steps", 4) == 0
    resumed, extended = outcome(tmp_path / "broken"), outcome(tmp_path / "whole")
    assert [resumed[part] == extended[part] for part in ("metrics", "model", "state")] == [True] * 3


@pytest.mark.parametrize("method", ["bc", "odt"])
def test_a_saved_policy_acts_as_it_did_in_its_evaluation(tmp_path, method):
    run = burnish.train(**small(method, tmp_path / "run"))
    agent = control.load(run.model)
    for episode in run.episodes(4, evaluation=True):
        agent.reset()
        actions = list(map(agent.act, episode["observations"], [0, *episode["rewards"]]))
        np.testing.assert_allclose(actions, episode["actions"], atol=1e-5)
    assert burnish.evaluate(run)["reward"] == run.evals()[-1]["reward"]
    assert burnish.evaluate(run, eval={"greedy": False})["reward"] != run.evals()[-1]["reward"]
    with pytest.raises(BurnishError, match="knows 2 states, but was shown 7"):
        agent.act(7)


def test_a_checkpoint_is_evaluated_as_it_was_in_the_run(tmp_path):
    run = burnish.train(**small("bc", tmp_path / "run", eval={"every": 1}, checkpoint={"every": 1, "keep": 4}))
    assert burnish.evaluate(run, step=1)["reward"] == run.evals()[1]["reward"] != run.evals()[-1]["reward"]
    with pytest.raises(BurnishError, match="began with random weights"):
        burnish.evaluate(run, step=0)
    with pytest.raises(BurnishError, match="this is a control run"):
        burnish.evaluate(run, rows=tmp_path / "rows.jsonl")


def test_one_run_leads_to_another(tmp_path):
    first = burnish.train(**small("bc", tmp_path / "first"))
    sizeless = small("ppo", tmp_path / "second", model=first.model, steps=1) | {"network": {}}
    second = burnish.train(**sizeless)
    assert burnish.train(**sizeless, resume=True).config.network == first.config.network
    assert second.evals()[0]["reward"] == first.evals()[-1]["reward"]
    burnish.train(**small("bc", tmp_path / "third", tasks=second.folder / "episodes" / "eval-000001.jsonl", steps=1))
    for settings, words in [
        (small("bc", model=first.model, network={"depth": 3}), "network.depth is 3, but the policy in .* has 1"),
        (small("redq", model=first.model), "not the kind of policy that redq trains"),
        (small("ppo", env={"dial": False}, model=first.model), "trained on other observations or actions"),
        (small("bc", first.folder, tasks=SHOWN[1:], resume=True), "The tasks have changed"),
    ]:
        with pytest.raises(BurnishError, match=words):
            burnish.train(**settings)


def test_demonstrations_may_come_from_a_function(tmp_path):
    listed = burnish.train(**small("bc", tmp_path / "listed", steps=2))
    burnish.train(**small("bc", tmp_path / "made", steps=1, tasks=lambda: iter(SHOWN)))
    assert command("resume", tmp_path / "made", "--steps", 2) == 0
    assert files(tmp_path / "made" / "model") == files(listed.model)


def test_without_gymnasium_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(BurnishError, match=r"needs gymnasium.*\[control]"):
        burnish.dry_run("cartpole")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cartpole --rollout.max-tokens 8", "rollout.max_tokens is a setting of language runs"),
        ("arithmetic --redq.critics 2", "redq is a setting of control runs"),
        ("cartpole --redq.critics 4", "applies only when method is redq"),
        ("cartpole --method grpo", "a control run has none called grpo"),
        ("cartpole --method redq", "redq needs continuous actions"),
        ("cartpole --method bc", "bc needs demonstrations"),
        ("cartpole --method odt", "Set odt.target_return"),
        ("cartpole --env CartPol-v1", "Did you mean: `CartPole`"),
        ("cartpole --env.gravity 3", "unexpected keyword argument 'gravity'"),
        ("cartpole --env Blackjack-v1", "FlattenObservation"),
        ("cartpole --env builtins:dict", "return one gymnasium.Env"),
        ("cartpole --model nowhere", "holds no control policy"),
        ("cartpole --device cuda", "trained on the CPU"),
        ("pendulum --redq.subset 11", "only 10 critics"),
        ("--kind control", "env is not set"),
    ],
)
def test_mistakes_are_named(tmp_path, capsys, words, message):
    assert command("train", *words.split(), "--out", tmp_path / "run") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
