"""A loop of one's own on `burnish.Trainer` gives what `train` gives, and is safe to get wrong."""

import asyncio
import json
import math
import os
import signal
import subprocess
import sys
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from jupyter_client.manager import KernelManager
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish import BurnishError, Trainer
from burnish.kernels import seam
from burnish.loop import loop
from tests.support import REPOSITORY
from tests.support.base_models import GIVEN, save_base
from tests.support.manual import REAL_MODEL, blocks
from tests.support.marks import slow_except
from tests.support.runs import varied
from tests.support.sampling import run_out_of_memory
from tests.support.tiny import save_tiny_model
from tests.support.trainers import (
    PAIRS,
    ROWS,
    TASKS,
    assert_identical,
    assert_moved,
    quick,
    take_steps,
    weights_in,
    weights_of,
)


@pytest.fixture
def trainer(model):
    with Trainer(model, **quick()) as opened:
        yield opened


def gradient(trainer):
    return {name: weight.grad.clone() for name, weight in trainer.policy.network.named_parameters()}


async def two_turns(chat, task):
    return varied(await chat.ask(task["prompt"]) + await chat.ask("again"), task)


LIKE_TRAIN = {
    "grpo": {},
    "lora and a reference": {"lora": {"rank": 2}, "loss": {"kl": {"coef": 0.1}}},
    "ppo": {"method": "ppo"},
    "bf16": {"precision": "bf16"},
    "running moments": {"advantage": {"mean": "running", "scale": "running"}},
    "a template": {"data": {"template": "Q: {prompt}", "system": "Be brief."}},
    "held out": {"eval": {"hold_out": 2}},
    "fp8": {"sampler": {"fp8": "tensor"}},
}


@pytest.mark.parametrize("case", slow_except(list(LIKE_TRAIN), "grpo", "lora and a reference", "a template"))
def test_the_loop_ends_with_the_weights_of_train(model, tmp_path, case):
    settings = quick(**LIKE_TRAIN[case])
    run = burnish.train(model=model, tasks=TASKS, reward=varied, steps=3, out=tmp_path / "run", **settings)
    with Trainer(model, **settings) as trainer:
        metrics = take_steps(trainer, 3)
        exported = weights_in(trainer.export(tmp_path / "export"))
    assert_identical(exported, weights_in(run.model))
    assert_moved(exported, weights_in(tmp_path / model))
    for ours, theirs in zip(metrics, run.metrics(), strict=True):
        assert ours.keys() >= {"step", "reward", "loss", "drift", "grad_norm", "lr"}
        assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize(("method", "rows"), [("sft", ROWS), ("dpo", PAIRS)])
def test_rows_are_learnt_as_train_learns_them(model, tmp_path, method, rows):
    settings = quick() | {"rollout": {"groups": 2}}
    run = burnish.train(model=model, tasks=rows, method=method, steps=3, out=tmp_path / "run", **settings)
    with Trainer(model, **settings) as trainer:
        for batch in trainer.batches(rows, method=method, steps=3):
            trainer.forward_backward(batch)
            trainer.optim_step()
        assert_identical(weights_in(trainer.export(tmp_path / "export")), weights_in(run.model))


def test_a_calls_objective_and_advantage_are_those_of_the_settings(model, tmp_path):
    def centred(rewards):
        return rewards - rewards.mean()

    parts = {"loss": {"objective": "cispo"}, "advantage": {"estimator": centred}}
    run = burnish.train(model=model, tasks=TASKS, env=two_turns, steps=2, out=tmp_path / "run", **quick(**parts))
    with Trainer(model, **quick(loss={"eps_high": 4.0}, advantage={"scale": "none"})) as trainer:
        for step in (1, 2):  # These tasks come from the run's folder, and not from `batches`.
            groups = trainer.rollout([episode.task for episode in run.episodes(step)[::3]], env=two_turns)
            trainer.forward_backward(groups, objective="cispo", advantage=centred)
            trainer.optim_step()
        assert_identical(weights_in(trainer.export(tmp_path / "export")), weights_in(run.model))


def manuals_loop(model):
    """Return the first example of the manual's page, with a reward that a random model can earn."""
    example = blocks((REPOSITORY / "docs" / "trainer.md").read_text())[0][2]
    assert len([line for line in example.splitlines() if line]) <= 15
    example = example.replace('float(task["answer"] in reply)', "sum(map(ord, reply)) % 17 / 17")
    return example.replace(REAL_MODEL, model).replace("steps=10", "steps=2")


def in_a_script(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def inside_asyncio_run(code):
    async def main():
        exec(code, {})

    asyncio.run(main())


def in_a_jupyter_kernel(code):
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": "ipython"})
    try:
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(120)
        assert client.execute_interactive(code, timeout=300)["content"]["status"] == "ok"
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    "run_code", slow_except([inside_asyncio_run, in_a_script, in_a_jupyter_kernel], inside_asyncio_run)
)
def test_the_manuals_loop_is_train_wherever_it_runs(model, tmp_path, monkeypatch, run_code):
    monkeypatch.chdir(tmp_path)
    run_code(code := manuals_loop(model))
    exec(code.partition("with burnish")[0], names := {})
    settings = {"rollout": {"groups": 4, "max_tokens": 24}, "optim": {"lr": 2e-5}, "steps": 2}
    run = burnish.train(model=model, tasks=names["tasks"], reward=names["correct"], **settings)
    assert_identical(weights_in(tmp_path / "runs/my-loop/model"), weights_in(run.model))
    assert_moved(weights_in(run.model), weights_in(tmp_path / model))


def test_train_is_three_calls_from_the_loop_and_runs_a_trainers_parts(settings, monkeypatch):
    seen, load = {}, Trainer.load_models

    def fit(source, credit, learner, *rest):
        stack = [frame.name for frame in traceback.extract_stack()]
        seen.update(learner=learner, callers=stack[stack.index("train") :])
        return loop.fit(source, credit, learner, *rest)

    monkeypatch.setattr("burnish.loop.run.fit", fit)
    monkeypatch.setattr(Trainer, "load_models", lambda self, *args: load(self, *args) or seen.update(own=self.learner))
    burnish.train(**settings)
    assert seen["callers"] == ["train", "train", "run", "fit"] and seen["learner"] is seen["own"]


def test_gradients_add_up_and_each_call_is_normalised_alone(model, trainer):
    groups = trainer.rollout(TASKS[:2], reward=varied)
    calls = [(groups, 1.0), (ROWS, 0.25), (PAIRS, -2.0)]
    alone = []
    for data, _ in calls:
        with Trainer(model, **quick()) as other:
            other.forward_backward(data)
            alone.append(gradient(other))
    for data, weight in calls:
        trainer.forward_backward(data, weight=weight)
    expected = {
        name: sum(weight * each[name] for each, (_, weight) in zip(alone, calls, strict=True)) for name in alone[0]
    }
    torch.testing.assert_close(gradient(trainer), expected, rtol=1e-4, atol=1e-6)
    norm = math.sqrt(sum(each.square().sum() for each in expected.values()))
    assert trainer.optim_step(lr=0.5) == {"step": 1, "lr": 0.5, "grad_norm": pytest.approx(norm, rel=1e-4)}


def test_a_call_that_fails_part_way_adds_nothing_to_the_gradient(model):
    with Trainer(model, **quick(learner={"token_budget": 1})) as trainer:
        groups, episodes_seen = trainer.rollout(TASKS[:2], reward=varied), []
        trainer.forward_backward(ROWS)
        before = gradient(trainer)

        def fails_late(tokens):
            episodes_seen.append(1)
            return tokens.logp * 1 / (len(episodes_seen) < 4)

        with pytest.raises(BurnishError, match=r"loss\.objective"):
            trainer.forward_backward(groups, objective=fails_late)
        assert_moved(gradient(trainer), before)
        norm = math.sqrt(sum(each.square().sum() for each in before.values()))
        assert trainer.optim_step()["grad_norm"] == pytest.approx(norm, rel=1e-5)


def test_a_call_that_is_interrupted_as_it_ends_adds_nothing_to_the_gradient(trainer):
    groups = trainer.rollout(TASKS[:2], reward=varied)
    trainer.forward_backward(ROWS)
    norm = math.sqrt(sum(each.square().sum() for each in gradient(trainer).values()))

    def interrupted(tokens):
        trainer.stop.signal = signal.SIGINT  # The only micro-batch has begun, so nothing looks at this until it ends.
        return tokens.logp

    with pytest.raises(KeyboardInterrupt):
        trainer.forward_backward(groups, objective=interrupted)
    assert trainer.optim_step()["grad_norm"] == pytest.approx(norm, rel=1e-5)


def test_running_out_of_memory_keeps_the_gradient_of_earlier_calls(model, caplog):
    gradients = []
    for is_short in (False, True):
        with Trainer(model, **quick()) as trainer:
            groups = trainer.rollout(TASKS, reward=varied)
            trainer.forward_backward(ROWS[:1])
            if is_short:
                run_out_of_memory(trainer.policy, lambda rows: rows > 60)
            trainer.forward_backward(groups)
            gradients.append(gradient(trainer))
    assert "ran out of memory" in caplog.text
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_groups_that_are_used_again_are_clipped_against_the_weights_that_sampled_them(trainer):
    groups = trainer.rollout(TASKS, reward=varied)
    assert trainer.forward_backward(groups)["clipped"] == 0
    trainer.optim_step(lr=0.05)
    assert trainer.forward_backward(groups)["clipped"] > 0
    assert trainer.forward_backward(groups, loss={"anchor": "start"})["clipped"] == 0
    fresh = trainer.forward_backward(trainer.rollout(TASKS, reward=varied))
    assert fresh["drift"] < 1e-5 and fresh["lag"] == 0


def test_groups_from_another_trainer_are_clipped_too(model, trainer):
    with Trainer(model, **quick(optim={"lr": 0.1})) as other:
        take_steps(other, 2)
        groups = other.rollout(TASKS, reward=varied)
    assert trainer.forward_backward(deque(groups))["clipped"] > 0


SHAPED = {
    "template": ({"template": "Q: {prompt}"}, {"prompt": "Why?"}),
    "history": ({}, {"prompt": "Why?", "history": [["Hi", "Hello"]]}),
    "options": ({"system": "Pick."}, {"question": "Which?", "choices": ["this", "that"], "answer": "A"}),
    "renamed": ({"template": "Q: {prompt}", "columns": {"prompt": "ask"}}, {"ask": "Why?"}),
}


@pytest.mark.parametrize("case", SHAPED)
def test_a_task_that_is_handed_back_in_any_form_keeps_its_prompt(model, case):
    data, row = SHAPED[case]
    with Trainer(model, **quick(data=data)) as trainer:
        (episode, *_) = trainer.rollout([row], reward=varied)[0].episodes
        ((task,),), context = trainer.batches([row], steps=1, groups=1), episode.calls[0].context_ids
        for given in (task, task.copy(), {**task, "hint": 1}, {**episode.task}, task["prompt"]):
            assert trainer.sample([given])[0]._call.context_ids == context
        expected = trainer.score([row], ["Yes"])
        np.testing.assert_array_equal(trainer.score([task], ["Yes"]), expected)
        np.testing.assert_array_equal(trainer.score([{**episode.task, "completion": "Yes"}]), expected)


def test_an_edit_to_a_batch_does_not_reach_later_epochs(trainer):
    prompts = []
    for (task,) in trainer.batches([{"prompt": [{"role": "user", "content": "a"}], "level": 0}], steps=2, groups=1):
        prompts.append((task["prompt"][0]["content"], task["level"]))
        task["prompt"][0]["content"], task["level"] = "edited", 1
    assert prompts == [("a", 0)] * 2


def test_a_sampled_reply_is_scored_as_its_own_tokens_under_any_prompt(trainer):
    replies = trainer.sample(["one", "two"])
    for again, own in zip(trainer.score(["one", "two"], replies), trainer.score(replies), strict=True):
        np.testing.assert_allclose(again, own, atol=1e-5)
    assert [len(logp) for logp in trainer.score(["x", "y"], replies)] == [reply.tokens for reply in replies]


def test_demonstrations_are_refused_if_they_could_not_teach_a_stop_token(tmp_path):
    base, settings = save_base(tmp_path / "base"), quick(chat={"template": GIVEN}, lora={"rank": 2})
    with Trainer(base, **settings) as trainer, pytest.raises(BurnishError, match='method="sft"'):
        trainer.forward_backward(ROWS)
    with Trainer(base, method="sft", **settings) as trainer:
        assert trainer.forward_backward(ROWS)["loss"] > 0
        assert trainer.forward_backward(trainer.rollout(TASKS, reward=varied))["trained_tokens"] > 0


def test_a_reference_whose_files_have_changed_is_refused(tmp_path):
    with Trainer(folder := save_tiny_model(tmp_path / "model"), **quick()) as trainer:
        take_steps(trainer, 1)
        (trainer.export(tmp_path / "other") / "model.safetensors").replace(f"{folder}/model.safetensors")
        with pytest.raises(BurnishError, match="have changed"):
            trainer.forward_backward(PAIRS)


def test_a_call_from_another_thread_is_refused_while_one_is_running(trainer):
    refusals = []

    def reward(reply, task):
        with ThreadPoolExecutor(1) as pool:
            refusals.append(str(pool.submit(trainer.score, ROWS).exception()))
        return 0.0

    trainer.rollout(TASKS[:1], reward=reward, group_size=1)
    assert "one call at a time" in refusals[0]


def test_sample_and_score_agree_with_transformers_after_an_update(trainer, model, tmp_path):
    take_steps(trainer, 1)
    prompts = ["data.csv", [{"role": "user", "content": "hello"}], {"prompt": "a task"}]
    replies = trainer.sample(prompts, temperature=0, max_tokens=5)
    folder = trainer.export(tmp_path / "export")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for role, weights in (("policy", folder), ("reference", model)):
        stock = AutoModelForCausalLM.from_pretrained(weights)
        for text, reply, logp in zip(
            ["data.csv", "hello", "a task"], replies, trainer.score(replies, model=role), strict=True
        ):
            context = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
            ids = reply._call.sampled_ids
            rows = stock(torch.tensor([context["input_ids"] + ids[:-1]])).logits[0, -len(ids) :].log_softmax(-1)
            np.testing.assert_allclose(logp, rows[range(len(ids)), ids].detach(), atol=1e-4)
            assert role == "reference" or rows.argmax(-1).tolist() == ids


def test_score_gives_the_terms_of_the_losses(trainer):
    by_rows = trainer.score(ROWS)
    assert trainer.forward_backward(ROWS)["loss"] == pytest.approx(-np.concatenate(by_rows).mean(), rel=1e-5)
    by_lists = trainer.score([row["prompt"] for row in ROWS], [row["completion"] for row in ROWS])
    np.testing.assert_array_equal(np.concatenate(by_lists), np.concatenate(by_rows))
    chosen, rejected = trainer.score(PAIRS)[0]
    np.testing.assert_allclose(chosen, by_rows[0], atol=1e-5)
    np.testing.assert_allclose(rejected, trainer.score(["one"], ["no"])[0], atol=1e-5)


def test_sampled_episodes_are_imitated_under_the_plain_distribution(trainer):
    (group,) = trainer.rollout(TASKS[:1], reward=varied, temperature=0.5, top_k=3)
    logp = np.concatenate(trainer.score(group.episodes))
    metrics = trainer.forward_backward(group.episodes)
    assert metrics["trained_tokens"] == sum(episode.sampled_tokens for episode in group.episodes) == len(logp)
    assert metrics["loss"] == pytest.approx(-logp.mean(), rel=1e-5) and metrics["loss"] > math.log(3) + 1


def test_sampling_and_scoring_between_steps_change_nothing(model):
    results = []
    for looks in (False, True):
        with Trainer(model, **quick()) as trainer:
            for batch in trainer.batches(TASKS, steps=2):
                groups = trainer.rollout(batch, reward=varied)
                trainer.forward_backward(groups)
                if looks:
                    assert trainer.sample(["task 1"]) != trainer.sample(["task 1"])
                    trainer.score(groups)
                trainer.optim_step()
            results.append(weights_of(trainer))
    assert_identical(*results)


def test_episodes_may_be_scored_by_hand_and_are_refused_until_they_are(model, trainer):
    groups = trainer.rollout(TASKS[:2])
    with pytest.raises(BurnishError, match=r"set episode\.reward"):
        trainer.forward_backward(groups)
    for episode in (episode for group in groups for episode in group.episodes):
        episode.reward = torch.tensor(varied(episode.reply, episode.task), dtype=torch.float64)
    with Trainer(model, **quick()) as other:
        assert trainer.forward_backward(groups) == other.forward_backward(other.rollout(TASKS[:2], reward=varied))
        assert_identical(gradient(trainer), gradient(other))


def test_domains_keep_their_rewards_and_groups_keep_the_order_of_their_tasks(model):
    domains = {"one": {"reward": lambda reply, task: 1.0}, "two": {"reward": lambda reply, task: 2.0}}
    tasks = [{"prompt": f"task {n}", "domain": "two" if n % 3 == 0 else "one"} for n in range(12)]
    with Trainer(model, **quick(domains=domains)) as trainer:
        for given in (tasks, next(trainer.batches(tasks, groups=6))):
            found = [(group.episodes[0].task["prompt"], group.episodes[0].reward) for group in trainer.rollout(given)]
            assert found == [(task["prompt"], 2.0 if task["domain"] == "two" else 1.0) for task in given]
        assert trainer.rollout(tasks[:1], reward=lambda reply, task: 3.0)[0].episodes[0].reward == 3


def test_a_batch_keeps_the_conventions_of_its_whole_column(trainer):
    tasks = [{"prompt": f"task {n}", "answer": answer} for n, answer in enumerate(["1,500", "2,5", "0,25", "3,75"])]

    async def says_one_and_a_half(chat, task):
        await chat.ask("?")
        return await burnish.rewards.math(r"\boxed{1.5}", task)

    (batch,) = trainer.batches(tasks, steps=1, groups=4)
    (group,) = trainer.rollout([task for task in batch if task["answer"] == "1,500"], env=says_one_and_a_half)
    assert group.episodes[0].reward == 1


def test_dynamic_sampling_discards_the_groups_that_teach_nothing(model):
    with Trainer(model, **quick(method="dapo")) as trainer:
        groups = trainer.rollout(TASKS[:2], reward=lambda reply, task: varied(reply, task) * ("1" in task["prompt"]))
        assert [group.discarded for group in groups] == [True, False]
        assert trainer.forward_backward(groups)["trained_tokens"] == sum(x.sampled_tokens for x in groups[1].episodes)
        assert trainer.forward_backward(groups[:1])["trained_tokens"] == 0
        groups[0].episodes[0].reward = 1.0
        assert trainer.forward_backward(groups[:1])["trained_tokens"] > 0


def test_a_filter_of_one_call_does_not_stay_on_its_groups(trainer):
    groups = trainer.rollout(TASKS, reward=varied)
    tokens = sum(episode.sampled_tokens for group in groups for episode in group.episodes)
    assert trainer.forward_backward(groups, advantage={"overlong_filter": True})["trained_tokens"] < tokens
    assert trainer.forward_backward(groups)["trained_tokens"] == tokens


@pytest.mark.parametrize("case", slow_except(["running moments", "ppo", "lora and a reference"], "running moments"))
def test_a_loaded_trainer_goes_on_as_if_it_had_never_stopped(model, tmp_path, case):
    settings, folder = quick(**LIKE_TRAIN[case]), tmp_path / "deep" / "saved"
    with Trainer(model, **settings) as trainer:
        for step in range(3):
            if step:
                take_steps(trainer, step)
            trainer.save(folder)
        trainer.save(folder)
        take_steps(trainer, 4)
        expected, reply = weights_of(trainer), trainer.sample(["a"])
        trainer.forward_backward(ROWS)
        trainer.load(folder, step=1)
        take_steps(trainer, 4)
        assert_identical(weights_of(trainer), expected)
    assert sorted(path.name for path in folder.iterdir()) == ["step-000001", "step-000002"]
    with Trainer(model, **settings) as trainer:
        trainer.load(folder)
        assert trainer.step == 2
        take_steps(trainer, 4)
        assert_identical(weights_of(trainer), expected)
        assert trainer.sample(["a"]) == reply


def test_a_checkpoint_that_does_not_fit_is_refused_before_any_weight_changes(model, trainer, tmp_path):
    take_steps(trainer, 1)
    folder = trainer.save(tmp_path / "saved")
    wider = save_tiny_model(tmp_path / "wider", intermediate_size=96)
    for other, changes, cause in (
        (wider, {}, "architecture"),
        (model, {"lora": {"rank": 2}}, "lora"),
        (model, {"method": "ppo"}, "critic"),
    ):
        with Trainer(other, **quick(**changes)) as different, pytest.raises(BurnishError, match=cause):
            different.load(folder)
    with Trainer(model, **quick()) as fresh:
        start = weights_of(fresh)
        with pytest.raises(BurnishError, match="later than"):
            fresh.save(folder)
        next(folder.rglob("*.safetensors")).write_bytes(b"cut")
        with pytest.raises(BurnishError, match="damaged"):
            fresh.load(folder)
        assert_identical(weights_of(fresh), start)


def test_an_adapter_is_exported_for_peft_and_merged_for_transformers(model, tmp_path):
    with Trainer(model, **quick(lora={"rank": 2})) as trainer:
        take_steps(trainer, 2)
        merged, adapter = trainer.export(tmp_path / "merged"), trainer.export(tmp_path / "adapter", adapter=True)
    ids, base = torch.tensor([[1, 40, 50]]), AutoModelForCausalLM.from_pretrained(model)
    before = base(ids).logits
    expected = peft.PeftModel.from_pretrained(base, adapter)(ids).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged)(ids).logits, expected)
    assert not torch.allclose(before, expected, atol=1e-3)


def test_every_call_uses_one_event_loop_and_loads_a_reward_once(trainer, monkeypatch):
    loops, prepared = set(), []
    monkeypatch.setattr(type(burnish.rewards.exact), "prepare", lambda self: prepared.append(self))

    async def note_loop(reply, task):
        loops.add(asyncio.get_running_loop())
        return 0.0

    for _ in range(3):
        trainer.rollout([{"prompt": "a", "answer": "b"}], reward=["exact", note_loop])
    assert len(loops) == len(prepared) == 1


@pytest.mark.parametrize("fault", ["signal", "exit", "every episode fails", "calls the trainer"])
def test_a_trainer_goes_on_unchanged_after_a_rollout_is_cut_short(model, trainer, fault):
    async def env(chat, task):
        if task["prompt"] == "task 0" and fault == "signal":
            os.kill(os.getpid(), signal.SIGINT)
        await chat.ask("first")
        if fault == "exit":
            raise KeyboardInterrupt
        if fault == "calls the trainer":
            trainer.sample(["a"])
        while fault == "signal":
            await asyncio.sleep(0.01)
        raise BurnishError("Ended.")

    with pytest.raises((KeyboardInterrupt, BurnishError)):
        trainer.rollout(TASKS[:1] if fault == "signal" else TASKS, env=env, group_size=1)
    take_steps(trainer, 2)
    with Trainer(model, **quick()) as other:
        take_steps(other, 2)
        assert_identical(weights_of(trainer), weights_of(other))


def test_two_trainers_may_be_closed_in_either_order(model):
    before = seam._active
    first, second = (Trainer(model, **quick()) for _ in range(2))
    tuned = seam._active
    first.close()
    assert seam._active is tuned is not before
    take_steps(second, 1)
    second.close()
    second.close()
    assert seam._active is before and second.step == 1
    with pytest.raises(BurnishError, match="has been closed"):
        second.sample(["a"])


MISTAKES = {
    "forward_backward before each": lambda trainer: trainer.optim_step(),
    "lr is nan": lambda trainer: trainer.optim_step(lr=math.nan),
    "weight is 'half'": lambda trainer: trainer.forward_backward(ROWS, weight="half"),
    "data is empty": lambda trainer: trainer.forward_backward([]),
    "are for groups": lambda trainer: trainer.forward_backward(ROWS, objective="cispo"),
    "mixes": lambda trainer: trainer.forward_backward([*trainer.rollout(["a"], reward=varied), *ROWS]),
    "greedily": lambda trainer: trainer.forward_backward(trainer.rollout(["a"], reward=varied, temperature=0)),
    "group_size is 1": lambda trainer: trainer.forward_backward(trainer.rollout(["a"], reward=varied, group_size=1)),
    "needs a critic": lambda trainer: trainer.forward_backward(trainer.rollout(["a"], reward=varied), advantage="gae"),
    r"data\[1\].*no assistant turn": lambda trainer: trainer.forward_backward([ROWS[0], {"prompt": "a"}]),
    "Did you mean rollout.temperature": lambda trainer: trainer.rollout(["a"], temprature=1),
    "when you make the Trainer": lambda trainer: trainer.rollout(["a"], precision="bf16"),
    "both set": lambda trainer: trainer.rollout(["a"], reward=varied, env=two_turns),
    "Give a list": lambda trainer: trainer.sample("Hello"),
    "one conversation": lambda trainer: trainer.sample([{"role": "user", "content": "a"}]),
    "2 prompts and 1 replies": lambda trainer: trainer.score(["a", "b"], ["c"]),
    "if the Trainer has one": lambda trainer: trainer.score(ROWS, model="teacher"),
    "no adapter": lambda trainer: trainer.export("unused", adapter=True),
    "already in use": lambda trainer: trainer.export(trainer.config.model),
    "no checkpoint": lambda trainer: trainer.load(trainer.config.model),
    "Call optim_step": lambda trainer: (trainer.forward_backward(ROWS), trainer.save("unused")),
    "one reply for each": lambda trainer: trainer.sample(["a"], rollout={"group_size": 2}),
    "repeat the prompts": lambda trainer: trainer.sample(["a"], n=2),
    "is a table": lambda trainer: trainer.sample(pd.DataFrame(TASKS)),
    "start is None": lambda trainer: trainer.batches(TASKS, start=None),
    "rollout.dynamic cannot": lambda trainer: trainer.rollout(["a"], dynamic=True),
    "comes too late": lambda trainer: trainer.rollout(next(trainer.batches(TASKS)), data={"system": "Be brief."}),
    "one step's checkpoint": lambda trainer: trainer.load(trainer.save("saved") / "step-000000"),
    "Give at least one": lambda trainer: trainer.forward_backward([burnish.Group(0, [])]),
    "no tasks": lambda trainer: trainer.batches(),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(trainer, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BurnishError, match=cause):
        MISTAKES[cause](trainer)


@pytest.mark.parametrize(
    "setting",
    ['{"rollout": {"max_lag": 1}}', '{"optim": {"epochs": 2}}', '{"checkpoint": {"every": 5}}', '{"resume": true}'],
)
def test_a_setting_of_trains_own_loop_is_refused(model, setting):
    with pytest.raises(BurnishError, match="the loop is yours"):
        Trainer(model, **json.loads(setting))
