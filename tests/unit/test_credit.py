"""From rewards to advantages."""

import asyncio

import numpy as np
import pytest

from burnish import BurnishError
from burnish.core.targets import Scores
from burnish.credit.estimators import gae
from burnish.credit.rewards import RewardCredit
from burnish.rollout.source import fill_batch
from tests.support.methods import call, configure, credit, group, scored

RAW = {"mean": "none", "scale": "none"}
WITH_GROUP_BASELINE = [
    *({"method": method} for method in ("grpo", "dr_grpo", "lite_ppo", "rloo", "step_reinforce", "gigpo")),
    {"advantage": {"estimator": "reinforce_pp_baseline"}},
    {"advantage": {"estimator": "rloo", "scale": "group", "eps_mode": "floor"}},
    {"advantage": {"mean": "batch", "scale": "group"}},
]


def advantages(groups, score=None, **settings):
    return credit(configure(**settings), groups, score).advantage


def test_unscorable_is_not_zero():
    groups = [group(1, None, 0, 1), group(None, None), group(None, 5)]
    np.testing.assert_allclose(advantages(groups, advantage={"scale": "none"}), [1 / 3, -2 / 3, 1 / 3, 0])


@pytest.mark.parametrize("settings", WITH_GROUP_BASELINE, ids=str)
def test_equal_rewards_give_exactly_zero_and_near_equal_ones_stay_bounded(settings):
    assert not advantages([group(*[0.35] * 8), group(*[0.1] * 3), group(7)], **settings).any()
    for odd in (0, 0.35 + 1e-12):
        assert 0 < np.abs(advantages([group(*[0.35] * 7, odd)], **settings)).max() < 6


@pytest.mark.parametrize("mean", ["group", "batch", "running", "none"])
@pytest.mark.parametrize("scale", ["group", "batch", "running", "none"])
def test_mean_and_spread_are_chosen_independently(mean, scale):
    config, earlier, rewards = (
        configure(advantage={"mean": mean, "scale": scale}),
        [9, 4, 7],
        np.array([[1, 0, 3], [5, 2, 2]]),
    )
    first, resumed = (RewardCredit(config.advantage, config.loss, None) for _ in range(2))
    asyncio.run(first([group(*earlier)]))
    resumed.load_state_dict(first.state_dict())
    pools = {"group": rewards, "batch": rewards.reshape(1, -1), "running": np.append(rewards, earlier)[None]}
    centre = 0 if mean == "none" else pools[mean].mean(1, keepdims=True)
    spread = 1 if scale == "none" else pools[scale].std(1, ddof=1, keepdims=True) + 1e-6
    targets = asyncio.run(resumed([group(*row) for row in rewards]))
    np.testing.assert_allclose(targets.advantage, ((rewards - centre) / spread).ravel())


def test_whitening_and_clipping_ignore_filtered_episodes_whose_rewards_still_count():
    def groups():
        cut = scored(30, call(4))
        cut.outcome = "truncated"
        return [group(scored(0, call(3)), scored(3), cut)]

    targets = credit(configure(advantage={"scale": "none", "overlong_filter": True}), groups())
    assert (targets.weight.tolist(), targets.advantage.tolist()) == ([1] * 4 + [0] * 4, [-11] * 3 + [-8] + [0] * 4)
    whitened = advantages(groups(), advantage={"whiten": True, "clip": 1, "overlong_filter": True})
    np.testing.assert_allclose(whitened, [-0.5] * 3 + [1] + [0] * 4, rtol=1e-5)


def test_an_overlong_buffer_below_one_is_a_share_of_the_limit():
    episodes = [scored(1, call(length, 20), call(1, 20)) for length in (16, 17, 20)]
    targets = credit(configure(advantage=RAW | {"overlong_buffer": 0.2}), [group(*episodes)])
    assert targets.advantage[targets.position == 0][::2].tolist() == [1, 0.75, 0]


@pytest.mark.parametrize(
    ("target", "role", "estimator", "each"),
    [
        ("reference", "reference", "k1", 2),
        ("reference", "reference", "k2", 2),
        ("reference", "reference", "k3", np.exp(-2) + 1),
        ("sampler", "policy", "k1", -2),
        ("sampler", "policy", "abs", 2),
    ],
)
def test_a_kl_penalty_in_the_reward(target, role, estimator, each):
    async def score(asked, targets):
        assert asked == role
        return Scores(np.full(len(targets.call), -3.0))

    loss = {"kl": {"coef": 0.1, "where": "reward", "target": target, "estimator": estimator}}
    by_episode, by_token = (
        advantages([group(scored(1, call(3)))], score, loss=loss, advantage=advantage)
        for advantage in (RAW, {"estimator": "reinforce_pp", "whiten": False})
    )
    np.testing.assert_allclose(by_episode, 1 - 0.1 * each * np.array([3, 3, 3]))
    np.testing.assert_allclose(by_token, 1 - 0.1 * each * np.array([3, 2, 1]))


def test_gae_bootstraps_at_a_cut_and_stops_at_an_end():
    rewards, values = np.ones((3, 2)), np.zeros((3, 2))
    next_values, continues = np.array([[0, 0], [10, 0], [0, 0]]), np.array([[1, 1], [0, 1], [0, 0]], dtype=bool)
    assert gae(rewards, values, next_values, continues, 0.5, 1).T.tolist() == [[4, 6, 1], [1.75, 1.5, 1]]


def test_a_last_reply_with_no_score_takes_the_episodes_reward():
    episodes = [scored(8, call(reward=1), call(), call()), scored(8, call(), call(reward=2))]
    settings = {"estimator": "step_reinforce", "normalize": "identity", "gamma": 0.5}
    assert advantages([group(*episodes)], advantage=settings).tolist() == [3, 4, 8, 1, 2]


def test_a_function_of_ones_own_gets_each_groups_scored_rewards():
    def above(rewards, quantile):
        return rewards > np.quantile(rewards, quantile)

    def ramp(rewards, episodes):
        return [reward * np.arange(episode.sampled_tokens) for reward, episode in zip(rewards, episodes, strict=True)]

    groups = [group(1, None, scored(3, call(2))), group(9, 8)]
    assert advantages(groups, advantage={"estimator": above, "args": {"quantile": 0.5}}).tolist() == [0, 1, 1, 1, 0]
    assert advantages(groups, advantage={"estimator": ramp}).tolist() == [0, 0, 3, 0, 0]


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lambda rewards: rewards.mean(), "for 2 episodes"),
        (lambda rewards: rewards[:1], "for 2 episodes"),
        (lambda rewards: rewards * np.inf, "not finite"),
        (lambda rewards: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_estimator_is_explained(estimator, message):
    with pytest.raises(BurnishError, match=message):
        advantages([group(1, 2)], advantage={"estimator": estimator})


def rounds(script, **rollout):
    supply, asked = iter(script), []

    async def play(count):
        asked.append(count)
        return [group(*next(supply)) for _ in range(count)]

    groups = asyncio.run(fill_batch(play, configure("dapo", rollout={"groups": 3} | rollout).rollout))
    return asked, [each.episodes[0].dropped for each in groups]


def test_dynamic_sampling_fills_the_batch_within_bounded_rounds():
    good, flat = (0, 1), (1, 1)
    assert rounds([good] * 3) == ([3], [None] * 3)
    assert rounds([good, flat, good, good, good]) == ([3, 2], [None, "constant", None, None, "surplus"])
    assert rounds([good, *[flat] * 5], max_rounds=2) == ([3, 3], [None, *["constant"] * 5])
    with pytest.raises(BurnishError, match="all 12 groups of 4 rounds had equal rewards"):
        rounds([flat] * 12, max_rounds=4)


def test_a_kl_penalty_does_not_blow_up_a_constant_group():
    async def score(_, targets):
        return Scores(-1 - 1e-3 * np.arange(len(targets.call)))

    assert not advantages([group(1, 1, 1)], score, loss={"kl": {"coef": 0.01, "where": "reward"}}).any()


def test_step_rewards_that_differ_make_a_group_informative():
    assert not group(scored(0, call(reward=1)), scored(0, call(reward=2))).constant
