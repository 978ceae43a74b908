"""Asynchronous rollouts: nothing is too stale, lost or trained twice, and nothing hangs."""

import asyncio
import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

import burnish
from burnish.core.records import Request, Sampling
from burnish.kinds import validate
from burnish.models.policy import Policy
from burnish.samplers.embedded import EmbeddedEngine
from burnish.samplers.stops import Stops
from tests.support.runs import audit, command, train_until, uneven, varied
from tests.support.scripted import Scripted, take
from tests.support.tiny import tiny_network


@pytest.mark.parametrize(
    "rollout",
    [{"max_lag": 1}, {"max_lag": 4, "spares": 1}, {"max_lag": 2, "groups": 7}, {"max_lag": 2, "dynamic": True}],
    ids=str,
)
def test_no_token_is_too_old_and_no_task_is_lost(rollout, settings):
    rollout = {"groups": 2, "group_size": 2, "max_tokens": 5} | rollout
    run = burnish.train(**settings | {"reward": uneven, "steps": 8, "rollout": rollout, "eval": {"hold_out": 1}})
    audit(run, 4)
    assert max(row["lag"] for row in run.metrics()) == rollout["max_lag"]
    assert (run.metrics()[0]["in_flight"], run.metrics()[-1]["in_flight"]) == (
        rollout["max_lag"] * rollout["groups"],
        0,
    )
    assert run.config.loss.anchor == "sampler"


@pytest.mark.slow
@pytest.mark.parametrize("then", [{}, {"steps": 4}])
def test_draws_in_flight_are_played_again_after_a_resume(then, settings):
    settings |= {"reward": uneven, "steps": 7, "rollout": settings["rollout"] | {"max_lag": 3}}
    train_until(3, **settings)
    run = burnish.train(**settings | then | {"resume": True})
    run = burnish.train(**settings | {"resume": True}) if then else run
    audit(run, 5)
    first = run.episodes(4)
    assert {version for episode in first for call in episode.calls for version in call.versions} == {3}


def test_a_step_passes_a_slow_group_by_until_its_deadline():
    members, finished, release = itertools.count(), [], asyncio.Event()

    async def env(chat, task):
        number = next(members)
        await chat.ask("hi")
        if number == 0:
            await release.wait()
        finished.append(number)
        if len(finished) == 4:  # all that can have started before step 3 ends
            asyncio.get_running_loop().call_later(0.05, release.set)
        return number

    groups = take(env=env, steps=5, rollout={"max_lag": 2})
    assert [group.episodes[0].reward for group in groups] == [1, 2, 0, 3, 4]


@pytest.mark.slow
def test_4096_episodes_are_in_flight_at_once():
    arrived, everyone = itertools.count(1), asyncio.Event()

    async def env(chat, task):
        await chat.ask("hi")
        if next(arrived) == 4096:
            everyone.set()
        await everyone.wait()
        return 1

    groups = take(env=env, steps=4, rollout={"max_lag": 3, "groups": 64, "group_size": 16})
    assert sum(len(group.scored) for group in groups) == 4096


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_new_weights_reach_a_reply_in_flight_and_each_token_records_its_version(family):
    networks = [tiny_network(family, seed) for seed in range(3)]
    engine = EmbeddedEngine(Policy(tiny_network(family)), Stops((), str), 8, 999)
    requests = [Request([5, 6, 7], Sampling(9), seed) for seed in range(2)]
    ended = engine.step(requests)
    for step in range(1, 9):
        if step % 3 == 0:
            engine.vacate()
            engine.update_weights(
                {name: weight.detach() for name, weight in networks[step // 3].named_parameters()}, step // 3
            )
        ended |= engine.step([])
    for call in map(ended.get, requests):
        assert (call.context_ids, call.versions) == ([5, 6, 7], [0, 0, 0, 1, 1, 1, 2, 2, 2])
        with torch.no_grad():
            logits = [network(torch.tensor([[5, 6, 7, *call.sampled_ids]])).logits[0, 2:] for network in networks]
        tokens = enumerate(zip(call.versions, call.sampled_ids, strict=True))
        expected = [logits[version][at].log_softmax(-1)[id_].item() for at, (version, id_) in tokens]
        assert call.sampler_logp == pytest.approx(expected, abs=1e-4)


def test_in_one_process_every_token_is_from_the_weights_that_it_names(settings, tmp_path):
    """The sampler reads the learner's own weights, so it must not run between an update and its announcement."""
    rollout = {"groups": 2, "group_size": 4, "max_tokens": 40, "max_lag": 2, "stop": list("abcdefghijklmnopq")}
    run = burnish.train(**settings | {"steps": 5, "rollout": rollout, "checkpoint": {"every": 1, "keep": 9}})
    networks = [tiny_network()]
    for step in range(1, 5):
        assert command("export", run.folder, tmp_path / str(step), "--step", step) == 0
        networks.append(AutoModelForCausalLM.from_pretrained(tmp_path / str(step)))
    calls = [call for step in range(1, 6) for episode in run.episodes(step) for call in episode.calls]
    assert any(len(set(call.versions)) > 1 for call in calls)
    for call in calls:
        ids = torch.tensor([call.context_ids + call.sampled_ids])
        with torch.no_grad():
            logp = {
                v: networks[v](ids).logits[0, len(call.context_ids) - 1 :].log_softmax(-1) for v in {*call.versions}
            }
        expected = [logp[call.versions[at]][at, id_].item() for at, id_ in enumerate(call.sampled_ids)]
        assert call.sampler_logp == pytest.approx(expected, abs=1e-4)


def test_a_stall_says_who_waits_for_whom():
    async def hung(*_):
        await asyncio.Event().wait()

    rollout = {"group_size": 2, "stall_minutes": 0.002}
    with pytest.raises(burnish.BurnishError, match="Step 1 waits for 1 groups: 2 episodes of task 0 wait for the env"):
        take(reward=hung, rollout=rollout)
    sampler = Scripted()
    sampler.sample = hung
    with pytest.raises(burnish.BurnishError, match="2 episodes of task 0 wait for the sampler"):
        take(sampler, reward=varied, rollout=rollout)


def test_quick_failures_are_spread_over_the_steps_as_they_are_with_no_lag():
    async def env(chat, task):
        if task["prompt"] == "bad":
            raise ValueError("no such page")
        await chat.ask("hi")
        await asyncio.sleep(0.01)
        return 1

    def failures(lag):
        groups = take(env=env, tasks=["a", "b", "c", "bad"], steps=6, rollout={"groups": 4, "max_lag": lag})
        return [sum(not group.scored for group in groups[start : start + 4]) for start in range(0, 24, 4)]

    assert failures(4) == failures(0) == [1] * 6


@pytest.mark.slow
def test_with_a_lag_the_wait_for_the_sampler_is_not_on_an_episodes_clock():
    class Slow(Scripted):
        async def sample(self, request):
            await asyncio.sleep(1.1)
            return await super().sample(request)

    async def env(chat, task):
        return sum([bool(await chat.ask("go")) for _ in range(2)])

    turns = [take(Slow(), env=env, rollout={"max_seconds": 1, "max_lag": lag})[0].episodes[0].reward for lag in (0, 1)]
    assert turns == [1, 2]


@pytest.mark.parametrize(
    ("given", "region"),
    [
        ({"rollout": {"max_lag": "10"}, "loss": {"entropy_coef": 0.1}}, ("ratio", "tv")),
        ({"rollout": {"max_lag": "0"}}, ("clip", "none")),
        ({"rollout": {"max_lag": 2}, "method": "grpo"}, ("clip", "none")),
        ({"rollout": {"max_lag": 2}, "loss": {"eps_high": 0.3}}, ("clip", "none")),
    ],
)
def test_a_lag_brings_dppos_mask_unless_another_trust_region_is_chosen(given, region):
    loss = validate({"model": "unused", "tasks": ["a"], "reward": "exact"} | given).loss
    assert (loss.objective, loss.dppo_mask) == region
