"""Trains on the two nodes of two_nodes.sh, is killed, and resumes. Its arguments are a model and a run folder."""

import os
import signal
import sys

import burnish
from burnish.cluster.ray import Cluster
from tests.support.runs import small_run, varied


def network(process):
    return os.stat(f"/proc/{process}/ns/net").st_ino  # noqa: PTH116


async def env(chat, task):
    return varied(await chat.ask(task["prompt"]), task)


def on_step(metrics):
    if metrics["step"] == 3 and "kill" in sys.argv:
        ranks = [process for remote in learners[-2:] for process in remote._processes]
        print("networks of the ranks:", len({network(process) for process in ranks}))
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGKILL)


def noted(cluster, role, *arguments, spawn=Cluster.spawn):
    remote = spawn(cluster, role, *arguments)
    learners.extend([remote] * (role == "learner"))
    return remote


if __name__ == "__main__":
    learners, Cluster.spawn = [], noted
    rollout = {"groups": 2, "group_size": 3, "max_tokens": 4, "max_lag": 2}
    cluster = {"address": "10.77.0.1:6379", "learners": 2, "samplers": 1, "env_workers": 1}
    settings = small_run(sys.argv[1], reward=None, env=env, steps=5, rollout=rollout, eval={}, cluster=cluster)
    burnish.train(**settings, out=sys.argv[2], resume=True, checkpoint={"every": 2}, on_step=on_step)
