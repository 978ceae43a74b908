"""Pages on demand: a reply takes room as it grows, waits when there is none, and never loses a token."""

import numpy as np
import pytest
import torch

import burnish
from burnish.core.records import Episode, Group, Request, Sampling
from burnish.kernels import cpu
from burnish.kernels.attention import PAGE
from burnish.models.decoder import graph_size
from burnish.models.policy import Policy
from burnish.rollout.evaluation import summarise_step
from burnish.samplers import embedded as engine_module
from burnish.samplers.settings import SamplerSettings
from tests.support.numeric import change_device, engine, requests, sample
from tests.support.sampling import (
    OFTEN,
    PROMPTS,
    assert_sampled_from,
    count_rows,
    grouped_prompts,
    pool_of,
    run_out_of_memory,
)
from tests.support.tiny import save_tiny_model, tiny_network


def batch_of(calls):
    metrics = summarise_step([Group(0, [Episode({}, 0, calls=[call], reward=0) for call in calls])], 0)
    return metrics["decode_batch"], metrics["decode_batch_max"]


def count_draws(monkeypatch):
    """The rows of each pass that draws, from now on."""
    rows, draw = [], engine_module.draw
    monkeypatch.setattr(
        engine_module, "draw", lambda logits, *others: rows.append(len(logits)) or draw(logits, *others)
    )
    return rows


def test_short_replies_decode_together_whatever_their_limit(settings, tmp_path):
    model = save_tiny_model(tmp_path / "long", max_position_embeddings=4096)
    rollout = {"groups": 8, "group_size": 8, "max_tokens": 2048, "stop": list("abcdefghijklmnopqrstuvwxyz")}
    run = burnish.train(**settings | {"model": model, "steps": 1, "rollout": rollout}, sampler={"cache_tokens": 8192})
    (row,) = run.metrics()
    lengths = [episode.sampled_tokens for episode in run.episodes(1)]
    assert row["decode_batch_max"] == 64 and row["decode_batch"] == pytest.approx(sum(lengths) / max(lengths))


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss", "lfm2"])
@pytest.mark.parametrize("burst", [1, 16])
def test_a_cache_far_too_small_gives_the_replies_of_a_roomy_one(monkeypatch, family, burst):
    change_device(monkeypatch, burst=burst)
    policy = Policy(tiny_network(family))
    asked = requests(PROMPTS, 3, max_tokens=100) + requests(PROMPTS[:2], max_tokens=77, top_k=30, top_p=0.9)
    roomy, small = (sample(engine(policy, OFTEN[:2], cache_tokens=tokens), asked) for tokens in (10**5, 8 * PAGE))
    assert [(call.sampled_ids, call.kept_ids) for call in small] == [
        (call.sampled_ids, call.kept_ids) for call in roomy
    ]
    assert 1 < batch_of(small)[0] < batch_of(roomy)[0] and batch_of(small)[1] > 8 * PAGE / 100
    assert_sampled_from(tiny_network(family), small)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_with_the_c_kernels_a_reply_that_waited_has_the_same_bits(library, family, dtype):
    """In bf16 any other order of sums would flip a rounding, and before long a token."""
    with cpu.using(library):
        policy, asked = Policy(tiny_network(family), dtype), requests(grouped_prompts(3, 3), max_tokens=120)
        rows = count_rows(policy)
        roomy = sample(engine(policy), asked)
        once, sampler = sum(rows), engine(policy, cache_tokens=16 * PAGE)
        small = sample(sampler, asked)
    assert [call.sampler_logp for call in small] == [call.sampler_logp for call in roomy]
    assert sum(rows) - once > 1.1 * once and pool_of(sampler).pages - 1 <= 16


def test_the_youngest_reply_waits_and_keeps_its_tokens(monkeypatch):
    sampler, drawn = engine(Policy(tiny_network()), cache_tokens=6 * PAGE), count_draws(monkeypatch)
    asked, order = [Request([token], Sampling(40), token) for token in (7, 8, 9)], []
    ended = sampler.step(asked)
    while len(ended) < 3:
        ended |= sampler.step([])
        order.append(list(sampler.scheduler.running))
    assert order[PAGE - 2] == asked and order[PAGE - 1] == asked[:2] and list(ended) == asked
    assert sum(drawn) == 3 * 40


def test_a_cpu_takes_memory_for_the_tokens_that_there_are_and_not_for_their_limit(monkeypatch):
    sampler, pages = engine(Policy(tiny_network()), OFTEN, cache_tokens=10**6), []
    monkeypatch.setattr(pool_of(sampler), "clear", lambda: pages.append(pool_of(sampler).pages))
    calls = sample(sampler, requests(PROMPTS, 2, max_tokens=20_000))
    used = sum(len(call.context_ids) + len(call.sampled_ids) + 2 * PAGE for call in calls)
    assert 0 < PAGE * max([pool_of(sampler).pages, *pages]) <= 4 * used


@pytest.mark.slow
def test_a_reply_longer_than_the_whole_cache_still_ends():
    calls = sample(engine(Policy(tiny_network()), cache_tokens=1), requests(PROMPTS, max_tokens=70))
    assert [len(call.sampled_ids) for call in calls] == [70] * 3 and batch_of(calls) == (1, 1)
    assert_sampled_from(tiny_network(), calls)


@pytest.mark.parametrize("burst", [1, 16])
def test_the_batch_counts_only_the_replies_that_go_on(monkeypatch, burst):
    change_device(monkeypatch, burst=burst)
    calls = sample(engine(Policy(tiny_network()), OFTEN), requests(PROMPTS, 4, max_tokens=60))
    lengths = [len(call.sampled_ids) for call in calls]
    assert batch_of(calls) == (pytest.approx(sum(lengths) / max(lengths)), 12)


def test_running_out_of_memory_discards_nothing_and_the_batch_grows_again(monkeypatch, caplog):
    policy, asked, passes = Policy(tiny_network()), requests(PROMPTS, 16, max_tokens=10), []
    expected = [call.sampled_ids for call in sample(engine(policy), asked)]
    run_out_of_memory(policy, lambda _: passes.append(1) or len(passes) == 6)
    sampler, drawn = engine(policy, max_batch=8), count_draws(monkeypatch)
    assert [call.sampled_ids for call in sample(sampler, asked)] == expected
    assert sum(drawn) == 48 * 10 and drawn[:5] == [8] * 5 and drawn[5] <= 4 and 8 in drawn[6:]
    assert "at most 4 replies" in caplog.text and sampler.scheduler.limits[0] == 8
    sampler.sleep()
    assert not sampler.scheduler.lowered


def test_a_lasting_shortage_halves_the_batch_until_the_next_step_and_one_reply_is_the_last_resort():
    policy, asked, most = Policy(tiny_network()), requests([[8]], 40, max_tokens=3), [24]
    expected = [call.sampled_ids for call in sample(engine(policy), asked)]
    run_out_of_memory(policy, lambda rows: rows > most[0])
    sampler = engine(policy)
    assert [call.sampled_ids for call in sample(sampler, asked)] == expected
    most[0] = 99
    sampler.sleep()
    assert batch_of(sample(sampler, asked)) == (40, 40)
    most[0] = 0
    with pytest.raises(burnish.BurnishError, match="even one reply"):
        sample(sampler, asked)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_arrivals_cancellations_and_rests_loses_a_page_or_a_token(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    change_device(monkeypatch, burst=int(rng.choice([1, 5, 16])))
    policy, prompts = Policy(tiny_network()), grouped_prompts(2, 1) + PROMPTS
    asked = [Request(prompts[rng.integers(5)], Sampling(int(rng.integers(1, 90))), number) for number in range(14)]
    expected = dict(zip(asked, sample(engine(policy, OFTEN[:2]), asked), strict=True))
    sampler, ended, open_ = engine(policy, OFTEN[:2], cache_tokens=int(rng.integers(6, 14)) * PAGE), {}, set()
    while asked or open_:
        count = rng.choice([0, 0, 0, 1, 4])
        arrived, asked = asked[:count], asked[count:]
        cancelled = {request for request in sorted(open_, key=lambda each: each.seed) if rng.random() < 0.003}
        ended |= sampler.step(arrived, cancelled)
        open_ = (open_ | set(arrived)) - cancelled - ended.keys()
        if rng.random() < 0.02:
            sampler.sleep()
    assert len(ended) > 7 and all(call.sampled_ids == expected[each].sampled_ids for each, call in ended.items())
    assert not sampler._decoder._prefix_cache.live and not sampler.scheduler._pages and not sampler.scheduler._begun


def test_few_graphs_serve_every_batch():
    assert all(size <= graph_size(size) < 1.5 * size for size in range(2, 513))
    assert len({graph_size(size) for size in range(1, 513)}) == 17


def test_a_run_of_format_1_that_sampled_from_an_engine_still_opens():
    """It stored the embedded sampler's default of that release."""
    assert SamplerSettings(kind="vllm", max_batch=256).kind == "vllm"
    with pytest.raises(ValueError, match="max_batch is for the embedded sampler"):
        SamplerSettings(kind="vllm", max_batch=64)
