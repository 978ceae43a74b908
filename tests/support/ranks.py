"""Ranks in processes that serve one test after another, since starting one takes seconds."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from burnish.core.records import Call, Episode, Group, Sampling
from burnish.credit.rewards import RewardCredit
from burnish.kernels.shards import whole
from burnish.language.model import open_companions, open_files
from burnish.language.workers import spawn_learner
from burnish.runtime.threads import Compute, Stop
from tests.support.methods import configure
from tests.support.wiring import learner_setup, plan_of


class RankHolder:
    """Holds whichever rank was last moved in."""

    def __init__(self, compute, _):
        self._compute, self._stack, self._rank = compute, ExitStack(), None

    def move_in(self, factory):
        if dist.is_initialized():
            dist.destroy_process_group()
            _clear_sharding_prop_cache()  # It holds meshes, whose groups' names the next layout gives to others.
        self._stack.close()
        self._rank = factory(self._compute, self._stack)

    def run(self, function, *args):
        return function(self._rank, *args)

    def __getattr__(self, name):
        return getattr(self._rank, name)


class Reused:
    """A Spawn."""

    def __init__(self, spawn):
        self._spawn, self._remotes, self.ranks = spawn, [], []

    def start(self, count):
        self._remotes += [self._spawn("learner", index, RankHolder) for index in range(len(self._remotes), count)]

    def __call__(self, role, index, factory):
        self.start(index + 1)
        self._remotes[index].submit("move_in", factory)()
        self.ranks = self._remotes[: index + 1]
        return self._remotes[index]

    def on_each(self, function, *args):
        return [result() for result in [rank.submit("run", function, *args) for rank in self.ranks]]

    def forget(self):
        """Give up the last ranks, which are about to end. Idle processes take their places."""
        self._remotes = self._remotes[len(self.ranks) :]
        for index, remote in enumerate(self._remotes):
            remote.name = f"learner {index}"
        return self.ranks


def config_of(model, out, learners=1, tensor_parallel=1, offload=False, **settings):
    cluster = {"learners": learners, "tensor_parallel": tensor_parallel, "offload": offload}
    fixed = {"model": model, "out": str(out), "precision": "fp32", "device": "cpu", "threads": 1, "kernels": "native"}
    Path(out).mkdir(exist_ok=True)
    return configure(**fixed | {"cluster": cluster, "learner": {"token_budget": 40}} | settings)


def on_ranks(config, spawn, stop=None):
    return spawn_learner(config, plan_of(config), spawn, Path(config.out), stop or Stop())


def alone(config):
    """The learner in this process, and the function that runs one of its coroutines."""
    files, compute, setup = open_files(config), Compute(), learner_setup(config)
    return setup.build(setup.load_models(files, open_companions(config, files)), compute, Stop()), compute.run


def uneven_groups(sizes=(4, 2, 3)):
    """Prompts and replies of many lengths. Every third episode has a second call, on a history of its own."""
    random = np.random.default_rng(0)

    def ids(least, most):
        return random.integers(6, 260, random.integers(least, most)).tolist()

    def call(context):
        reply = ids(1, 14)
        logp = random.normal(-6, 0.3, len(reply)).tolist()
        return Call(context, Sampling(16), reply, logp, [0] * len(reply))

    def episode(prompt, member):
        return Episode({}, 0, calls=[call(prompt), *[call(ids(2, 6))] * (member % 3 == 2)], reward=random.random())

    prompts = [ids(2, 20) for _ in sizes]
    return [Group(0, [episode(prompt, n) for n in range(size)]) for prompt, size in zip(prompts, sizes, strict=True)]


def targets_of(config, learner, run=asyncio.run, groups=None):
    return run(RewardCredit(config.advantage, config.loss, learner.score)(groups or uneven_groups()))


def gradients(learner, targets):
    """The metrics, with the norms, and every tensor's whole gradient."""
    slots = {name: slot for each in learner._optimisers.values() for name, slot in each._slots.items()}
    if "critic/head.weight" in slots:  # at 0 it would pass no gradient to the body
        slots["critic/head.weight"].weight.data.copy_(slots["critic/head.weight"].weight.new_tensor(range(32)).sin())
    learner.load_state_dict(learner.state_dict())  # This drops the gradient of an earlier call.
    metrics = learner.backward(targets)[0] | learner.clip()
    return metrics, {name: whole(slot.weight.grad).detach().clone() for name, slot in slots.items()}


def rank_gradients(rank, targets):
    return gradients(rank._learner, targets.map(np.copy))
