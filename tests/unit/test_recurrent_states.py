"""A hybrid's recurrent states are cached, forked and bounded, and its C kernels give what their twins give."""

import gc
import math
import random
import weakref

import pytest
import torch

from burnish.core.targets import sampled_targets
from burnish.core.tree import build_tree, input_ids, pack
from burnish.kernels import cpu
from burnish.kernels.attention import PAGE
from burnish.kernels.cuda import recurrent_trials as trials
from burnish.kernels.plan import using_threads
from burnish.kernels.recurrent import DeltaShape, StepLayout, delta_scan, delta_step, gated_norm, segment_conv
from burnish.kernels.segments import Segments
from burnish.models import hybrid
from burnish.models.footprint import cache_bytes_per_token
from burnish.models.hybrid_decoder import MARGIN, State
from burnish.models.policy import Policy
from burnish.samplers.scheduler import tokens_for_states
from tests.support.numeric import change_device, engine, episode, gradient, relative_error, requests, sample, stock_logp
from tests.support.sampling import (
    OFTEN,
    assert_sampled_from,
    converse,
    count_rows,
    flat,
    grouped_prompts,
    pool_of,
    text,
)
from tests.support.tiny import slow_hybrid, tiny_network


@pytest.fixture(scope="module")
def stock():
    return slow_hybrid()


@pytest.fixture(scope="module")
def policy():
    return Policy(slow_hybrid())


@pytest.fixture(scope="module")
def rows(policy):
    return count_rows(policy)


@pytest.fixture
def native(library):
    with cpu.using(library):
        yield


@pytest.mark.parametrize(
    "shape", [DeltaShape(2, 4, 8, 5, 4), DeltaShape(1, 3, 128, 72, 2), DeltaShape(2, 2, 70, 128, 3)]
)
def test_the_c_kernels_match_their_twins(library, shape):
    x, weight, given = (
        torch.empty(0),
        torch.empty(shape.channels, shape.taps, requires_grad=True),
        torch.empty(1, shape.size),
    )

    def step(inputs, weight, log_decay, beta, layout, layer):  # A CPU has no rows of padding.
        return delta_step(inputs[:2], weight, log_decay[:2], beta[:2], layout, layer)

    def results():
        found = trials.segment_conv(segment_conv, x, weight)
        found += trials.delta_scan(delta_scan, x, x, x, shape.parts(given)[0], shape)
        draw = trials.Random(x)
        parts = [draw.like(x, *size) for size in ((99, 3, shape.key_dim), (99, 3 * shape.key_dim), (shape.key_dim,))]
        found += draw.with_gradients([gated_norm(*parts, 0.1)], parts)
        with torch.no_grad():
            return found + trials.delta_step(step, x, weight, x, x, StepLayout(shape, (), (), x))

    with cpu.using(library), using_threads(3):
        ours = results()
    with cpu.using(None):
        assert max(relative_error(a.detach(), b.detach()) for a, b in zip(ours, results(), strict=True)) < 1e-5


@pytest.mark.usefixtures("kernels")
def test_the_gradient_of_a_fast_decay_is_not_lost_in_rounding():
    draw, shape = trials.Random(torch.empty(0)), DeltaShape(1, 1, 8, 8, 4)
    qkv, weights, grads = draw(40, shape.channels), draw(40, 1, 8), []
    for rate in (12.0, 14.0):  # So little is remembered that the gradient is proportional to the decay.
        log_decay, segments = torch.full((40, 1), -rate, requires_grad=True), Segments([40], [0], 4, qkv.device)
        output, _ = delta_scan(qkv, log_decay, torch.full((40, 1), 0.5), torch.zeros(1, 1, 8, 8), shape, segments)
        grads.append(torch.autograd.grad(output, log_decay, weights)[0] * math.exp(rate))
    assert relative_error(*grads) < 1e-3


@pytest.mark.usefixtures("kernels")
def test_a_tree_is_read_once_and_every_parameter_has_the_stock_gradient(policy, stock, rows):
    rng = random.Random(0)
    prompt, reply = text(rng, 70), text(rng, 80)
    shapes = [
        (prompt, reply),
        (prompt, [*reply[:2], 9, 9]),
        (prompt, [reply[0], 8, 7]),
        (prompt[:1], [6, 7]),
        ([5], [6, 7]),
    ]
    targets = sampled_targets([episode(*shape) for shape in shapes])
    rows.clear()
    policy(pack(targets), recompute=True).logp.sum().backward()
    assert rows == [70 + 79 + 1 + 1 + 1 + 2]
    sum(stock_logp(stock, call).sum() for call in targets.calls).backward()
    for (name, ours), theirs in zip(policy.network.named_parameters(), stock.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4, name
    gradient(policy.network), gradient(stock)


@pytest.mark.usefixtures("native")
def test_the_sampler_computes_each_token_of_the_tree_once(policy, stock, rows):
    rows.clear()
    calls = flat(converse(engine(policy), grouped_prompts(2, 2), 3, longest=6, delay=3))
    assert sum(rows) == len(build_tree([input_ids(call) for call in calls]).ids)
    assert_sampled_from(stock, calls)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("burst", [1, 16])
def test_a_turn_that_leaves_a_reply_or_a_prompt_near_its_end_reads_little_again(
    monkeypatch, policy, stock, rows, burst
):
    change_device(monkeypatch, burst=burst)
    asked = requests([text(random.Random(0), 90)], max_tokens=80)
    whole = sample(engine(policy), asked)[0].sampled_ids
    end = next(at for at in range(52, 63) if whole[at] not in whole[:at])  # inside the fourth burst
    for dropped in (0, 3, MARGIN, end + 1 + 4):
        sampler = engine(policy, [whole[end]])
        (first,) = sample(sampler, asked)
        history = (first.context_ids + first.sampled_ids)[: 90 + end + 1 - dropped]
        rows.clear()
        assert_sampled_from(stock, sample(sampler, requests([[*history, 5, 6]], max_tokens=2)))
        assert rows[0] == 3 if (burst, dropped) == (1, 0) else 2 < rows[0] <= 2 + MARGIN + 1


def test_a_late_prompt_leaves_a_state_where_it_branches(policy, stock, rows):
    sampler, system = engine(policy), text(random.Random(0), 50)
    rows.clear()
    calls = [sample(sampler, requests([system + [token] * 30], max_tokens=1))[0] for token in (7, 8, 9, 9)]
    assert rows == [80, 80, 30]
    assert_sampled_from(stock, calls)


@pytest.mark.slow
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("burst", [1, 16])
def test_a_small_cache_bounds_states_and_pages_and_changes_no_reply(monkeypatch, policy, stock, burst):
    change_device(monkeypatch, prefill_tokens=40, burst=burst)
    monkeypatch.setattr(policy.tier, "state_tokens", 2 * PAGE)
    made, make, replies = [], State.values.func, []
    held = weakref.WeakSet()
    monkeypatch.setattr(State.values, "func", lambda state: held.add(state) or made.append(len(held)) or make(state))
    for tokens in (10**5, tokens_for_states(3, 2 * PAGE)):
        sampler, waited = engine(policy, OFTEN[:1], cache_tokens=tokens), []
        gc.collect()
        made.clear()

        def watch(scheduler=sampler.scheduler, waited=waited):
            waited.append((len(scheduler.running), len(scheduler._begun)))

        calls = flat(converse(sampler, grouped_prompts(2, 2), 3, forks=0.3, longest=50, delay=1, watch=watch))
        replies.append([call.sampled_ids for call in calls])
        most_states = max(made)
    batches, paused = zip(*waited, strict=True)
    assert (max(batches), most_states) == (3, 6) and any(paused) and pool_of(sampler).pages - 1 <= 12
    assert replies[0] == replies[1]
    assert_sampled_from(stock, calls)


def test_the_config_gives_the_size_of_a_state_and_of_a_token(policy):
    sampler, config = engine(policy), policy.network.config
    sampler.step(requests([[7, 8]]))
    (reply,), (pair,) = sampler._decoder._prefix_cache._replies.values(), pool_of(sampler)._layers.values()
    assert reply.state.values.nbytes == hybrid.state_bytes(config) == 4 * 2 * (4 * 8 * 8 + 3 * 64)
    assert cache_bytes_per_token(policy) == 2 * pair[0][0].nbytes // PAGE == 256
    assert policy.tier.state_tokens == 14 and hybrid.state_bytes(tiny_network("lfm2").config) == 0


def test_a_recurrent_layer_that_is_wrong_costs_the_model_its_tier(monkeypatch):
    monkeypatch.setattr(StepLayout, "mix", lambda self, layer, *rest: delta_step(*rest, self.read_only(), layer))
    monkeypatch.setattr(State.values, "func", lambda state: state.make().zero_())
    policy = Policy(slow_hybrid())
    assert policy.tier.name == "general" and policy.tier.state_tokens == 0
