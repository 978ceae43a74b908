"""Replicas whose processes are only pretended, so that a test can look inside them and have them die at any point."""

import asyncio
import os
from functools import partial

import torch

from burnish.cluster.rollouts import Replica
from burnish.cluster.transfer import Receiver
from burnish.language.workers import open_pool


class Pretended:
    """A Remote. As Ray does, it repeats the open calls when its object has been replaced."""

    name = "sampler 0"

    def __init__(self, make):
        self._make, self._open, self.held = make, set(), make()
        self.before = lambda method, *args: None

    def die(self):
        self.held = self._make()
        for task in self._open:
            task.cancel()

    async def call(self, method, *args):
        self.before(method, *args)
        while True:
            held = self.held
            self._open.add(task := asyncio.ensure_future(getattr(held, method)(*args)))
            try:
                return await task
            except asyncio.CancelledError:
                if held is self.held or asyncio.current_task().cancelling():
                    raise
            finally:
                self._open.discard(task)

    def weights(self):
        return self.held._sampler.engine.policy.weights()


def embedded_replicas(setup, count, folder, compute, stack):
    """Return a pool of pretended replicas, and those."""

    def make():
        return Receiver(setup.open_replica(compute), compute, folder, setup.plan.cluster.takes_turns)

    remotes = [Pretended(make) for _ in range(count)]
    return open_pool(setup, list(map(Replica, remotes)), folder, compute, stack), remotes


def as_in_bf16(weights, transfer):
    """What a bf16 replica of a tiny dense model should hold. Only by disk are the embedding and head rounded."""
    rounded = {name for name, x in weights.items() if x.ndim > 1 and (transfer == "disk" or ".layers." in name)}
    return {name: weight.bfloat16().float() if name in rounded else weight for name, weight in weights.items()}


def meeting_in(folder):
    """Return a stand-in for TCPStore, which would ask the name server about its address."""
    return partial(_file_store, folder)


def _file_store(folder, host, port, *_, master_listen_fd=None):
    if master_listen_fd is not None:
        os.close(master_listen_fd)
    return torch.distributed.FileStore(str(folder / f"{host}-{port}"))
