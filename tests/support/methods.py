"""Building a method's loss, credit and learner from settings, as training does."""

import asyncio

from burnish.core.records import Call, Episode, Group, Sampling
from burnish.credit.rewards import RewardCredit
from burnish.kinds import validate
from burnish.language.presets import METHODS, SUPERVISED
from burnish.learner.ladder import Ladder
from burnish.learner.learner import TreeLearner
from burnish.learner.microbatch import Budget
from burnish.models.rungs import Rung
from burnish.runtime.threads import Compute, Stop
from tests.support.wiring import build_loss

FROM_REWARDS = [name for name in METHODS if name not in (*SUPERVISED, "on_policy_distill")]


def configure(method="grpo", **settings):
    reward = {} if method in SUPERVISED else {"reward": "r.py:f"}
    return validate({"model": "m", "tasks": "t", "method": method} | reward | settings)


def loss_of(config):
    return build_loss(config)


def evaluate_loss(loss, scores, targets):
    """On one micro-batch that is the whole update."""
    return loss(scores, targets, loss.divisors(targets, scores.logp.detach() if loss.needs_preview else None))


def credit(config, groups, score=None):
    return asyncio.run(RewardCredit(config.advantage, config.loss, score)(groups))


def learner_of(config, models, tokens=10**6, recompute_above=float("inf"), ladder=None):
    """The learner, and the function that runs one of its coroutines."""
    compute, budget = Compute(), Budget(tokens, ladder or Ladder({Rung.RECOMPUTE: recompute_above}))
    arguments = {"budget": budget, "seed": 0, "compute": compute, "stop": Stop()}
    return TreeLearner(models, loss_of(config), config.optim, config.critic, **arguments), compute.run


def call(length=1, limit=100, **fields):
    return Call([1], Sampling(limit), [2] * length, [-1.0] * length, [0] * length, **fields)


def scored(reward, *calls):
    return Episode({}, 0, calls=list(calls) or [call()], reward=reward)


def group(*rewards):
    return Group(0, [reward if isinstance(reward, Episode) else scored(reward) for reward in rewards])
