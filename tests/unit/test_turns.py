"""Many turns: the sampler reuses what it has computed, and the cost follows the tree's unique tokens."""

import asyncio
import collections
import random

import numpy as np
import pytest

from burnish.core.records import Call, Episode, Sampling
from burnish.core.targets import sampled_targets
from burnish.core.tree import build_tree, input_ids
from burnish.kernels import paged
from burnish.kernels.attention import PAGE
from burnish.kernels.cache import Pool, slots_of
from burnish.learner.microbatch import READ_AGAIN, Budget, MicrobatchRunner, Models
from burnish.models.decoder import PrefixCache
from burnish.models.policy import Policy
from burnish.samplers.embedded import EmbeddedSampler
from tests.support.marks import slow_except
from tests.support.numeric import change_device, engine, requests, sample
from tests.support.sampling import (
    OFTEN,
    assert_sampled_from,
    converse,
    count_rows,
    flat,
    following,
    grouped_prompts,
    pool_of,
    run_out_of_memory,
    text,
)
from tests.support.tiny import FAST, tiny_network


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", slow_except([*FAST, "lfm2"], "llama", "lfm2"))
def test_contexts_that_extend_and_fork_match_stock(family):
    sampler = engine(Policy(tiny_network(family)), OFTEN)
    assert_sampled_from(tiny_network(family), flat(converse(sampler, grouped_prompts(2, 2), 4, forks=0.4, delay=2)))


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("delay", [0, 30])
def test_the_sampler_computes_each_token_of_the_tree_once(delay):
    policy = Policy(tiny_network())
    rows = count_rows(policy)
    calls = flat(converse(engine(policy), grouped_prompts(2, 3), 8, longest=6, delay=delay))
    sequences = [input_ids(call) for call in calls]
    assert sum(rows) == len(build_tree(sequences).ids) < sum(map(len, sequences)) / 6
    assert_sampled_from(tiny_network(), calls)


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("burst", [1, 16])
def test_long_replies_small_passes_and_bursts_match_stock(monkeypatch, burst):
    change_device(monkeypatch, prefill_tokens=20, burst=burst)
    monkeypatch.setattr(paged, "EXTEND_KEYS", 300)
    monkeypatch.setattr(paged, "DECODE_KEYS", 100)
    policy = Policy(tiny_network("qwen2", sliding_window=40))
    sampler = engine(policy, OFTEN[:4])
    calls = flat(converse(sampler, grouped_prompts(2, 2), 3, forks=0.4, longest=40, delay=1))
    calls += sample(sampler, requests([calls[0].context_ids + text(random.Random(0), size) for size in (130, 7)]))
    assert_sampled_from(tiny_network("qwen2", sliding_window=40), calls)


def test_contexts_that_arrive_together_may_fork_from_each_others_copies():
    sampler, trunk = engine(Policy(tiny_network())), [50] * 10 + [60] * 70
    prompts = [[50] * 20, trunk, [*trunk[:70], 70], [*trunk[:15], 80]]
    cached = sample(sampler, requests([[50] * 3]))[0]
    assert_sampled_from(tiny_network(), sample(sampler, requests(prompts) + following(cached)))


def test_an_arrival_shares_the_pass_of_the_replies_in_flight_and_a_late_member_reads_nothing():
    policy, (prompt, other) = Policy(tiny_network()), grouped_prompts(2, 1)
    rows, sampler = count_rows(policy), engine(policy)
    sampler.step(requests([prompt], max_tokens=2))
    sampler.step(requests([other], max_tokens=1))
    assert rows == [67, 1 + 30]
    sample(sampler, requests([prompt, other], max_tokens=1))
    assert rows[2:] == []


def test_the_learner_computes_little_more_than_the_tree():
    policy = Policy(tiny_network())
    episodes = [Episode({}, 0, calls=calls) for calls in converse(engine(policy), grouped_prompts(3, 4), 8, longest=6)]
    targets, rows = sampled_targets(episodes), count_rows(policy)
    unique = len(build_tree([input_ids(call) for call in targets.calls]).ids)
    for saturating, passes in ((np.inf, 1), (512, 2)):
        rows.clear()
        scores = MicrobatchRunner(Models(policy), Budget(2**14, saturating=saturating), lambda: None).score(
            "policy", targets
        )
        np.testing.assert_allclose(scores.logp, targets.sampler_logp, atol=5e-5)
        assert len(rows) == passes and unique <= sum(rows) <= unique * (1 + READ_AGAIN * (passes > 1))


def test_a_small_cache_stays_within_its_budget_and_changes_no_reply():
    policy, sizes, costs, replies = Policy(tiny_network()), [], [], []
    rows = count_rows(policy)
    for tokens in (10**5, 12 * PAGE):
        sampler = engine(policy, cache_tokens=tokens)
        calls = flat(converse(sampler, grouped_prompts(3, 2), 4, longest=6))
        sizes.append(pool_of(sampler).pages - 1)
        costs.append(sum(rows) - sum(costs))
        replies.append([call.sampled_ids for call in calls])
    assert sizes[1] <= 12 < sizes[0] and costs[0] < costs[1] and replies[0] == replies[1]
    assert_sampled_from(tiny_network(), calls)


def test_the_least_recently_used_call_is_evicted_first():
    prefixes = PrefixCache(Pool(), 3 * PAGE)
    prefixes.grows = True

    def finish(token):
        call = Call([token] * 9, Sampling(0))
        computed = prefixes.allocate([call])
        prefixes.leave(call, keep=True)
        return bool(computed)

    assert [finish(token) for token in (1, 2, 3, 1, 4, 3, 1, 2)] == [True, True, True, False, True, False, False, True]


def test_admission_counts_a_shared_prefix_once():
    prompts = [[7] * 4 * PAGE + [token] for token in (8, 9, 10, 11)]
    ended = engine(Policy(tiny_network()), cache_tokens=10 * PAGE).step(requests(prompts, max_tokens=1))
    assert len(ended) == 3


def test_one_turn_tasks_neither_grow_the_cache_nor_feel_what_came_before():
    policy, prompts = Policy(tiny_network()), grouped_prompts(12, 1)
    fresh, used = engine(policy, max_batch=2), engine(policy, max_batch=2)
    sample(used, requests(prompts[::-1]))  # an evaluation, which a resumed run would not have had
    used.sleep()
    first, second = ([call.sampler_logp for call in sample(each, requests(prompts))] for each in (fresh, used))
    assert first == second
    assert pool_of(used).pages - 1 <= 2 * 4


@pytest.mark.usefixtures("kernels")
def test_nothing_from_older_weights_is_reused():
    policy, other = Policy(tiny_network()), tiny_network(seed=1)
    sampler, prompts = engine(policy), grouped_prompts(2, 1)
    finished = converse(sampler, prompts[:1], 2)[0][-1]
    ended = sampler.step(in_flight := requests(prompts[1:]))
    sampler.update_weights(dict(other.named_parameters()), 1)
    while not ended:
        ended = sampler.step([])
    for call in (ended[in_flight[0]], finished):
        sampler._multi_turn = True  # or the cache would be dropped for another reason
        assert_sampled_from(other, sample(sampler, following(call)))
    sampler.sleep()
    assert pool_of(sampler).pages == 1 and not pool_of(sampler)._layers


def test_running_out_of_memory_drops_the_cache_and_goes_on(caplog):
    policy, faults = Policy(tiny_network()), []
    rows, sampler = count_rows(policy), engine(policy)
    run_out_of_memory(policy, lambda _: faults and faults.pop())
    last = converse(sampler, grouped_prompts(1, 1), 2)[0][-1]
    rows.clear()
    faults.append(True)
    (call,) = sample(sampler, following(last))
    assert rows[:2] == [3, len(call.context_ids)] and "ran out of memory" in caplog.text
    assert_sampled_from(tiny_network(), [call])


@pytest.mark.parametrize("seed", range(8))
def test_no_page_is_leaked_or_used_twice(seed):
    """Each slot stands for the keys of a prefix. Whatever is shared, copied or evicted, every call finds its own."""
    rng, pool, memory, histories = random.Random(seed), Pool(), {}, [[1]]
    prefixes = PrefixCache(pool, rng.choice([8, 40, 400]) * PAGE)
    prefixes.grows = seed % 4 > 0
    pool.copy_all_layers = lambda sources: memory.update({slot: memory[source] for slot, source in sources.items()})

    def arrival():
        base = rng.choice(histories[-12:])[:200]
        ids = base[: rng.choice([len(base), rng.randint(1, len(base))])] + rng.choices([1, 2], k=rng.choice([0, 5, 40]))
        histories.append(ids)
        return Call(ids, Sampling(rng.randint(1, 70)))

    for _ in range(40):
        arrivals = [arrival() for _ in range(rng.choice([0, 1, 3, 12]))]
        extensions = [(each, slots_of(each.prompt.pages).tolist()) for each in prefixes.allocate(arrivals, burst=71)]
        for each, own in extensions:
            memory.update((own[at], each.ids[: at + 1]) for at in range(each.start, len(each.ids)))
        pool.copy_all_layers({slot: source for each, _ in extensions for slot, source in each.copied.items()})
        for call in arrivals:
            call.sampled_ids = rng.choices([1, 2], k=rng.randint(1, call.sampling.max_tokens))
            for at, slot in enumerate(slots_of(prefixes.live[call].pages).tolist()):
                memory[slot] = (*call.new_ids, *call.sampled_ids[: at + 1])
        for call, entry in list(prefixes.live.items()):
            ids = (*call.new_ids, *call.sampled_ids)
            slots = [*slots_of(entry.prompt.pages)[: len(call.new_ids)], *slots_of(entry.pages)][: len(ids)]
            assert [memory[slot] for slot in slots] == [ids[: at + 1] for at in range(len(ids))]
            if rng.random() < 0.5:
                prefixes.leave(call, keep=rng.random() < 0.8)
                histories.append(list(ids))
        if rng.random() < 0.05:
            drop_finished(prefixes)
        entries = [*prefixes.live.values(), *prefixes._finished]
        held = collections.Counter(page for entry in entries for page in entry.prompt.pages + entry.pages)
        assert sorted([*held, *pool._free]) == list(range(1, len(pool._ref_counts)))
        assert len(pool._ref_counts) <= pool.pages
        assert all(pool._ref_counts[page] == count for page, count in held.items())


def drop_finished(prefixes):
    for entry in list(prefixes._finished):
        prefixes._drop(entry)


async def slowly(function, *arguments):
    """As the compute thread does, it lets the loop run before and after a job."""
    await asyncio.sleep(0)
    result = function(*arguments)
    await asyncio.sleep(0)
    return result


def test_a_request_may_be_cancelled_and_asked_again_at_any_moment():
    inner, (asked, other) = engine(Policy(tiny_network())), requests(grouped_prompts(2, 1), max_tokens=3)
    expected, sampler = [call.sampled_ids for call in sample(inner, [asked, other])], EmbeddedSampler(inner, slowly)

    async def cancel_after(pauses):
        tasks = [asyncio.create_task(sampler.sample(request)) for request in (asked, other)]
        for _ in range(pauses):
            await asyncio.sleep(0)
        tasks[0].cancel()
        calls = await asyncio.gather(sampler.sample(asked), tasks[1])
        assert [call.sampled_ids for call in calls] == expected
        drop_finished(inner._decoder._prefix_cache)
        assert pool_of(inner).used == 0

    for pauses in range(10):
        asyncio.run(cancel_after(pauses))


def test_a_cancelled_request_frees_its_pages():
    sampler = engine(Policy(tiny_network()))
    sampler.step(asked := requests(grouped_prompts(2, 2)))
    sampler.step([])
    before = pool_of(sampler).used
    sampler.step([], asked[1:])
    assert (before, pool_of(sampler).used) == (1 + 2 * 2 + 4, 3 + 1)


def test_a_failure_reaches_every_open_request_and_the_sampler_goes_on():
    sampler = EmbeddedSampler(engine(Policy(tiny_network()), max_batch=1), slowly)

    async def main():
        asked = requests([[10**6], [7], [8]])
        tasks = [asyncio.create_task(sampler.sample(request)) for request in asked[:2]]
        await asyncio.sleep(0)
        tasks.append(asyncio.create_task(sampler.sample(asked[2])))  # while the failing step is under way
        assert [type(error) for error in await asyncio.gather(*tasks, return_exceptions=True)] == [IndexError] * 3
        return await sampler.sample(asked[1])

    assert_sampled_from(tiny_network(), [asyncio.run(main())])
