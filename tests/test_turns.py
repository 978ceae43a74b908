"""Many turns: the sampler reuses what it has computed, and the cost follows the tree's unique tokens."""

import random

import pytest

from burnish.core.records import Request, Sampling
from burnish.core.tree import build_tree, input_ids
from burnish.models.policy import Policy
from tests.numeric import engine
from tests.test_sampler import OFTEN, assert_sampled_from
from tests.tiny import FAST, tiny_network


def text(rng, length):
    return [rng.randrange(40, 250) for _ in range(length)]


def count_rows(policy):
    """The number of tokens in each pass through the model, from now on."""
    rows = []
    policy.network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(ids[0].numel()))
    return rows


def converse(sampler, prompts, turns, *, forks=0.0, longest=12, delay=6, seed=0, watch=lambda: None):
    """Each episode's calls. A turn comes up to `delay` steps after the last, and `forks` of them cut it anywhere."""
    rngs, episodes = [random.Random(f"{seed} {number}") for number in range(len(prompts))], [[] for _ in prompts]
    due, owners, step = {number: (0, prompt) for number, prompt in enumerate(prompts)}, {}, 0
    while due or owners:
        asked = {
            Request(due.pop(number)[1], Sampling(longest), rngs[number].getrandbits(32)): number
            for number in [number for number, (at, _) in due.items() if at <= step]
        }
        owners |= asked
        step += 1
        for request, call in sampler.step(list(asked)).items():
            number = owners.pop(request)
            episodes[number].append(call)
            rng, history = rngs[number], call.context_ids + call.sampled_ids
            if rng.random() < forks:
                history = history[: rng.randint(1, len(history))] + text(rng, rng.choice([0, 9]))
            else:
                history += text(rng, rng.randint(1, 15))
            if len(episodes[number]) < turns:
                due[number] = step + rng.randint(0, delay), history
        watch()
    return episodes


def grouped_prompts(groups, members):
    rng = random.Random(1)
    system = text(rng, 37)
    return [prompt for prompt in (system + text(rng, 30) for _ in range(groups)) for _ in range(members)]


def flat(episodes):
    return [call for calls in episodes for call in calls]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", [*FAST, "lfm2"])
def test_contexts_that_extend_and_fork_match_stock(family):
    sampler = engine(Policy(tiny_network(family)), OFTEN)
    assert_sampled_from(tiny_network(family), flat(converse(sampler, grouped_prompts(2, 2), 4, forks=0.4, delay=2)))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("delay", [0, 30])
def test_the_sampler_computes_each_token_of_the_tree_once(delay):
    policy = Policy(tiny_network())
    rows = count_rows(policy)
    calls = flat(converse(engine(policy), grouped_prompts(2, 3), 8, longest=6, delay=delay))
    sequences = [input_ids(call) for call in calls]
    assert sum(rows) == len(build_tree(sequences).ids) < sum(map(len, sequences)) / 6
    assert_sampled_from(tiny_network(), calls)
