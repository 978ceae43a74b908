"""Playing an environment with scripted replies."""

from tests.support import scripted
from tests.support.scripted import Scripted


def play(env, *replies, tasks=({"seed": 1},), **settings):
    """The episodes, and the prompts that they were sampled after."""
    sampler = Scripted(*replies)
    return scripted.play(sampler, env=env, tasks=list(tasks), context=None, **settings), sampler.prompts


def shown(episode):
    return [message["content"] for message in episode.messages if message["role"] == "user"]


class Echo:
    def reset(self, seed):
        return str(seed)

    def step(self, action):
        return "", 0, True
