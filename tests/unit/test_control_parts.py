"""The collector, the credit, the networks and the replay buffer of control runs."""

import asyncio
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import distributions as stock

from burnish.control import Batch
from burnish.control.credit import GaeCredit, HindsightCredit
from burnish.control.demonstrations import read_demonstrations
from burnish.control.learner import Replay
from burnish.control.policies import Categorical, Critics, Curiosity, Gaussian, Normaliser, Shape, Squashed, make_policy
from burnish.control.source import Collector, make_envs
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError
from burnish.kernels.device import seeded

CHOICES = Spaces(2, None, 3, 1)
DIALS = Spaces(2, None, 2, None, [0.0, -4.0], [10.0, 4.0])


class Clock(gym.Env):
    """Shows the time, pays it, and stops by itself at `end`."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2, start=5)

    def __init__(self, end=9999, pay=1.0):
        self.end, self.pay = end, pay

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        self.time += 1
        return np.full(1, self.time, np.float32), self.pay * self.time, self.time == self.end, False, {}


def idle(observation, reward, begins):
    return np.zeros(len(observation), np.int64)


def clocks(mode="NextStep", min_steps=1, act=idle):
    """One that terminates after 2 steps, and one that is cut off after 3."""
    makers = [lambda: Clock(2), lambda: gym.wrappers.TimeLimit(Clock(), 3)]
    return Collector(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)).collect(act, 0, min_steps)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_episodes_are_whole_and_hold_no_auto_reset_step(mode):
    def act(observation, reward, begins):
        assert (begins == (observation[:, 0] == 0)).all()
        return idle(observation, reward, begins)

    batch = clocks(mode, min_steps=4, act=act)
    assert batch.mask.tolist() == [[True, True, False]] * 2 + [[True] * 3] * 2
    assert batch.observation[..., 0].tolist() == [[0, 1, 0]] * 2 + [[0, 1, 2]] * 2
    assert batch.reward.tolist() == batch.next_observation[..., 0].tolist() == [[1, 2, 0]] * 2 + [[1, 2, 3]] * 2
    assert batch.terminated.tolist() == [[False, True, False]] * 2 + [[False] * 3] * 2


@pytest.mark.parametrize(
    ("env", "limit", "length"),
    [
        (Clock, None, 1000),
        (Clock, 4, 4),
        (lambda: gym.wrappers.TimeLimit(Clock(), 1002), None, 1002),
        ("CartPole-v1", 3, 3),
        ("MountainCar-v0", None, 200),
    ],
)
def test_every_episode_has_a_limit(env, limit, length):
    batch = Collector(make_envs(env, {}, 1, limit)).collect(idle, 0)
    assert batch.mask.shape == (1, length)
    assert not batch.terminated.any()


def test_a_reward_that_is_not_finite_stops_the_run():
    with pytest.raises(BurnishError, match="not finite, in rewards"):
        Collector(make_envs(Clock, {"pay": float("nan")}, 1, 2)).collect(idle, 0)


def altered(**attributes):
    return type("Altered", (Clock,), attributes)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (lambda one=Clock(): one, "the same environment twice"),  # noqa: B008
        (lambda: {}["size"], r"cannot be made. KeyError \(test_control_parts.py, line \d+\): 'size'"),
        (altered(step=lambda *_: 1 / 0), r"env raised ZeroDivisionError \(test_control_parts.py, line \d+\)"),
        (altered(step=lambda *_: (np.zeros(1), 0, True, {})), "expected 5, got 4.*check_env"),
        (altered(reset=lambda *_, **__: np.zeros(1)), "env raised ValueError.*check_env"),
        (altered(action_space=gym.spaces.Box(0, 5, (1,), int)), "Box of floats"),
    ],
)
def test_a_faulty_environment_is_named(env, words):
    with pytest.raises(BurnishError, match=words):
        Collector(make_envs(env, {}, 2, 2)).collect(idle, 0)


def test_only_a_truncated_episode_is_bootstrapped():
    async def score(quantity, observation):
        return 10 + observation[..., 0]

    episodes = clocks()
    episodes.reward[0, 2] = episodes.observation[0, 2] = episodes.next_observation[0, 2] = torch.nan
    returns = asyncio.run(GaeCredit(gamma=0.5, lam=1, curiosity=0, score=score)(episodes)).real().returns
    assert returns.tolist() == [1 + 2 / 2, 2, 1 + 2 / 2 + 3 / 4 + 13 / 8, 2 + 3 / 2 + 13 / 4, 3 + 13 / 2]
    advantage = asyncio.run(GaeCredit(gamma=0.5, lam=0, curiosity=0, score=score)(episodes)).real().advantage
    assert advantage.tolist() == [1 + 11 / 2 - 10, 2 - 11, 1 + 11 / 2 - 10, 2 + 12 / 2 - 11, 3 + 13 / 2 - 12]
    assert asyncio.run(HindsightCredit()(episodes)).real().returns.tolist() == [3, 2, 6, 5, 3]


def test_the_replay_keeps_the_newest_real_steps_and_no_window_leaves_its_episode():
    replay = Replay(7, Spaces(1, None, 2, 5))
    for pay in (1, 10):
        episodes = clocks()
        replay.add(replace(episodes, reward=pay * episodes.reward))
    with seeded(0):
        assert set(replay.sample(200).reward.tolist()) == {2, 3, 10, 20, 30}
        windows = replay.windows(200, 3)
    found = {tuple(rewards[mask].tolist()) for rewards, mask in zip(windows.reward, windows.mask, strict=True)}
    assert found == {(2, 3), (3,), (10, 20), (20,), (10, 20, 30), (20, 30), (30,)}


def test_the_normaliser_has_the_statistics_of_the_real_steps():
    values, normaliser = 5 + 3 * torch.randn(3, 9, 2, generator=torch.Generator().manual_seed(0)), Normaliser(2)
    mask = torch.arange(9) < torch.tensor([[4], [0], [9]])
    for part, real in zip(values.masked_fill(~mask[..., None], torch.nan), mask, strict=True):
        normaliser.update(part, real)
    wanted = (values[mask] - values[mask].mean(0)) / values[mask].std(0, correction=0)
    torch.testing.assert_close(normaliser(values[mask]), wanted)
    torch.testing.assert_close(normaliser.undo(wanted), values[mask])


NETWORKS = {
    "perceptron": (
        lambda: make_policy(Shape(DIALS, 8, 1)),
        lambda net, b: net(b.observation, b.mask).entropy(),
    ),
    "transformer": (lambda: make_policy(Shape(DIALS, 8, 1, context=3)), lambda net, b: net(b).entropy()),
    "critics": (lambda: Critics(2, 4, 8, 1), lambda net, b: net(b.observation, b.action, b.mask).sum(0)),
    "curiosity": (lambda: Curiosity(2, 8, 1), lambda net, b: net(b.observation, b.mask)[0].sum(-1)),
    "your own": (lambda: torch.nn.Linear(2, 1), lambda net, b: net(b.scrubbed().observation)[..., 0]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_nan_in_padded_observations_reaches_no_weight(name):
    make, forward = NETWORKS[name]
    with seeded(0):
        network, mask = make(), torch.tensor([[True, True, False], [True, False, False]])
        columns = {"observation": torch.randn(2, 3, 2), "action": torch.rand(2, 3, 2), "returns": torch.randn(2, 3)}
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    clean = torch.autograd.grad(forward(network, Batch(**columns))[mask].sum(), weights)
    for column in columns.values():
        column[~mask] = torch.nan
    grads = torch.autograd.grad(forward(network, Batch(mask=mask, **columns))[mask].sum(), weights)
    torch.testing.assert_close(grads, clean)


@pytest.mark.parametrize("spaces", [CHOICES, DIALS])
@pytest.mark.parametrize("context", [None, 3])
@torch.no_grad()
def test_the_policy_that_plays_is_the_one_that_is_trained(spaces, context):
    with seeded(0):
        policy = make_policy(Shape(spaces, 8, 2, context=context, target_return=9))
        act, observation, reward = policy.actor(2, greedy=True), 3 * torch.randn(2, 7, 2), torch.randn(2, 7)
        policy.normalise.update(observation[:, :2])
        for weight in policy.parameters():
            weight.normal_(std=0.5)
    first = torch.tensor([[0] * 7, [0] * 4 + [4] * 3])  # of the episode that each step is in
    actions = [act(observation[:, t].numpy(), reward[:, t].numpy(), first[:, t].numpy() == t) for t in range(7)]
    action, paid = torch.from_numpy(np.stack(actions, 1)), reward.cumsum(1)
    steps = Batch(observation=observation, action=action, returns=9 - paid + paid.gather(1, first))
    for env, time in np.ndindex(2, 7):
        window = steps.take((slice(env, env + 1), slice(max(first[env, time], time - 2), time + 1)))
        choices = policy(window) if context else policy(window.observation)
        torch.testing.assert_close(choices.mode()[0, -1], action[env, time], atol=1e-4, rtol=1e-4)


def test_the_distributions_are_torchs():
    with seeded(0):
        one, other, action = torch.randn(5, 4) / 2, torch.randn(5, 4) / 2, torch.rand(5, 2) - 0.5
        counts = Categorical(one[0].expand(20_000, 4)).sample().bincount()
        drawn, logp = Squashed(one).draw()
    torch.testing.assert_close(counts / 20_000, one[0].softmax(0), atol=0.01, rtol=0)

    def normal(outputs):
        return stock.Independent(stock.Normal(outputs[:, :2], outputs[:, 2:].exp()), 1)

    pairs = [(Gaussian, normal, action), (Categorical, lambda x: stock.Categorical(logits=x), torch.arange(5) % 4)]
    for ours, theirs, taken in pairs:
        torch.testing.assert_close(ours(one).log_prob(taken), theirs(one).log_prob(taken))
        torch.testing.assert_close(ours(one).entropy(), theirs(one).entropy())
        torch.testing.assert_close(ours(one).kl(ours(other)), stock.kl_divergence(theirs(one), theirs(other)))
    squashed = stock.TransformedDistribution(normal(one), stock.TanhTransform())
    torch.testing.assert_close(Squashed(one).log_prob(action), squashed.log_prob(action))
    torch.testing.assert_close(logp, squashed.log_prob(drawn), atol=1e-3, rtol=0)


STEP_ROWS = 'Episode,Observation,Action,Reward\na,"[1, 2]",[0 4],1\nb,[ 5.  6.],"(5, 0)",7\na,[3 4e0],[10 -4],2\n'
EPISODE_ROWS = (
    '{"observations": [[1, 2], [3, 4], [9, 9]], "actions": [[0, 4], [10, -4]], "rewards": [1, 2]}\n'
    '{"observations": [[5, 6]], "actions": [[5, 0]], "rewards": [7]}\n'
)


@pytest.mark.parametrize(("name", "text"), [("steps.csv", STEP_ROWS), ("episodes.jsonl", EPISODE_ROWS)])
def test_demonstrations_have_a_step_or_an_episode_in_each_row(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    shown = read_demonstrations(str(tmp_path / name), DIALS, with_rewards=True)
    assert shown.steps.observation.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert shown.steps.action.tolist() == [[-1, 1], [1, -1], [0, 0]]
    assert (shown.steps.returns.tolist(), shown.left.tolist()) == ([3, 2, 7], [2, 1, 1])


@pytest.mark.parametrize(
    ("spaces", "change", "words"),
    [
        (CHOICES, {"observation": [1, 2, 3]}, "observation has 3 numbers, but this environment needs 2"),
        (CHOICES, {"observation": "0,5"}, "observation is '0,5'"),
        (CHOICES, {"observation": [1, None]}, "Write a finite number"),
        (CHOICES, {"action": 0}, "action has 0. Use whole numbers from 1 to 3"),
        (CHOICES, {"reward": "(1.5)"}, "Write a finite number"),
        (CHOICES, {"action": ""}, "there is no action"),
        (CHOICES, {"episode": None}, "there is no episode"),
        (DIALS, {"action": [1, 4.5]}, "4.5 is outside the environment's bounds"),
    ],
)
def test_a_bad_demonstration_is_named_with_its_row(spaces, change, words):
    row = {"episode": 0, "observation": [1, 2], "action": 1 if spaces.discrete else [1, 1], "reward": 0}
    with pytest.raises(BurnishError, match=rf"tasks\[1\]: .*{words}"):
        read_demonstrations([row, row | change], spaces, with_rewards=True)
