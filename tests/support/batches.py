"""The settings of every RL method, and a sampled batch to train on with them."""

import torch

from burnish.core.records import Episode, Group
from burnish.credit.rewards import RewardCredit
from burnish.learner.microbatch import Models
from burnish.models.policy import Critic, Policy
from tests.support.methods import FROM_REWARDS, learner_of
from tests.support.numeric import engine, requests, sample
from tests.support.tiny import tiny_network

REWARDS = [[1, 0, 0.5, 0], [1, 1, 1, 1], [0, 2, 0, 1]]
EXTRAS = {
    "kept": {"loss": {"kl_mask_threshold": 0.05, "denominator": "kept"}},
    "kept_by_sequence": {"loss": {"dppo_mask_low": 0.01, "denominator": "kept", "aggregation": "sequence_mean"}},
    "regularised": {"loss": {"kl": {"coef": 0.1}, "entropy_coef": 0.1, "aggregation": "none"}},
    "corrected": {"loss": {"correction": {"mode": "mask", "level": "geometric", "low": 0.9}}},
    "custom": {"loss": {"objective": lambda tokens: tokens.ratio * (tokens.advantage - tokens.log_ratio.mean())}},
    "taught": {"teacher": "another", "loss": {"teacher_tau": 1}},
    "own_critic": {"method": "ppo", "critic": {"model": "another"}},
}
EVERY_METHOD = {name: {"method": name} for name in FROM_REWARDS} | EXTRAS


def play(policy):
    calls = iter(sample(engine(policy, range(10, 40)), requests([[7, 20, 31, 42], [7, 20, 99], [8]], 4, max_tokens=12)))
    return [Group(0, [Episode({}, 0, calls=[next(calls)], reward=reward) for reward in row]) for row in REWARDS]


@torch.no_grad()
def disturb(module, size=0.03):
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        parameter += size * torch.randn(parameter.shape, generator=generator)


def prepare(config, family="llama", stale=True):
    """Models, and the targets of a batch that was sampled before the weights changed."""
    policy = Policy(tiny_network(family))
    groups, critic = play(policy), None
    if stale:
        disturb(policy)
    if config.has_critic:
        critic = Critic(Policy(tiny_network("qwen3")) if config.critic.model else policy, not config.critic.model)
        disturb(critic.head, 1)
    frozen = {"reference": Policy(tiny_network(family))} if config.loss.kl.coef else {}
    models = Models(policy, critic, frozen | ({"teacher": Policy(tiny_network("qwen3"))} if config.teacher else {}))
    learner, run = learner_of(config, models)
    return models, run(RewardCredit(config.advantage, config.loss, learner.score)(groups))
