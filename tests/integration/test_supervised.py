"""SFT and DPO from rows to runs: their losses against transformers and TRL, splits, resuming, and exports."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish import BurnishError
from burnish.core.records import Episode, Group
from burnish.credit.imitation import PreferenceCredit
from burnish.data import tasks as task_sets
from burnish.learner.microbatch import Models
from burnish.models.policy import Policy
from burnish.rollout.dataset import _means
from tests.support import ranks, tiny_vision
from tests.support.conversations import said, user
from tests.support.methods import configure, learner_of
from tests.support.runs import command, outcome, train_until
from tests.support.supervised import ROWS, TALKS, small, tokenizer_of, written_targets_of
from tests.support.tiny import VOCABULARY, save_tiny_model, tiny_network

DPO_LOSSES = [{"beta": 0.3}, {"label_smoothing": 0.2}, {"loss": "ipo", "beta": 0.5}]


def logp_of_replies(network, model, messages, first=1):
    """By plain transformers, for each token of the assistant's turns from `first` on."""
    template, found = tokenizer_of(model).apply_chat_template, []
    for at in range(first, len(messages), 2):
        start = len(template(messages[:at], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(template(messages[: at + 1])["input_ids"])
        found.append(-F.cross_entropy(network(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none"))
    return torch.cat(found)


def stock_loss(method, model, network, reference, beta=0.1, label_smoothing=0.0, loss="sigmoid"):
    if method == "sft":
        return -torch.cat([logp_of_replies(network, model, messages) for messages in TALKS]).mean(), None

    def gain(row, side):
        ours, theirs = (
            logp_of_replies(each, model, row["prompt"] + row[side], len(row["prompt"])) for each in (network, reference)
        )
        return (ours - theirs.detach()).mean() if loss == "ipo" else (ours - theirs.detach()).sum()

    h = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in ROWS["dpo"]])
    if loss == "ipo":
        return (h - 1 / (2 * beta)).square().mean(), h
    return F.binary_cross_entropy_with_logits(beta * h, torch.full_like(h, 1 - label_smoothing)), h


def grad_norm(network, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(network.parameters()))]).norm().item()


@pytest.fixture(scope="module", params=[("sft", {}), *(("dpo", each) for each in DPO_LOSSES)], ids=str)
def second_step(request, model, tmp_path_factory):
    """The metrics of a run's second step, the evaluation before it, and the model that it began with."""
    (method, dpo), folder = request.param, tmp_path_factory.mktemp("run")
    settings = small(model, method, folder / "run", eval={"tasks": ROWS[method]}, **({"dpo": dpo} if dpo else {}))
    network = AutoModelForCausalLM.from_pretrained(burnish.train(**settings).model)
    run = burnish.train(**settings, epochs=2, resume=True)
    return method, dpo, run.metrics()[1], run.evals()[1], network


def test_the_loss_its_gradient_and_the_validation_equal_plain_transformers(second_step, model):
    method, dpo, metrics, evaluation, network = second_step
    loss, h = stock_loss(method, model, network, AutoModelForCausalLM.from_pretrained(model), **dpo)
    assert [metrics["loss"], evaluation["loss"]] == pytest.approx([loss.item()] * 2, rel=1e-4)
    assert metrics["grad_norm"] == pytest.approx(grad_norm(network, loss), rel=1e-3)
    assert evaluation["low"] < evaluation["loss"] < evaluation["high"]
    assert (metrics["epoch"], evaluation["tasks"]) == (2, 6)
    assert not {"reward", "drift", "sampled_tokens"} & metrics.keys()
    for figures in (metrics, evaluation) if dpo and "loss" not in dpo else ():
        assert figures["margin"] == pytest.approx(dpo.get("beta", 0.1) * h.mean().item(), rel=1e-4)
        assert figures["accuracy"] == pytest.approx((h > 0).float().mean().item())


@pytest.mark.slow
def test_the_loss_equals_trls_on_the_same_batch(second_step, model, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    method, dpo, metrics, _, network = second_step
    common = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": "none"}
    parts = {"train_dataset": Dataset.from_list(ROWS[method]), "processing_class": AutoTokenizer.from_pretrained(model)}

    def loss_by(trainer, **keywords):
        trainer = trainer(AutoModelForCausalLM.from_config(network.config), **parts, **keywords)
        trainer.model.load_state_dict(network.state_dict())
        batch = trainer.data_collator(list(trainer.train_dataset))
        return trainer.compute_loss(trainer.model, batch).item()

    def dpo_loss(kind):
        arguments = DPOConfig(**common, **dpo | {"loss_type": [kind]})
        return loss_by(DPOTrainer, args=arguments, ref_model=AutoModelForCausalLM.from_pretrained(model))

    if method == "sft":  # TRL needs a template that marks the replies
        marked = "{% if m.role == 'assistant' %}{% generation %}REPLY{% endgeneration %}{% else %}REPLY{% endif %}"
        reply, tokenizer = "{{ m['content'] }}<|end|>", parts["processing_class"]
        tokenizer.chat_template = tokenizer.chat_template.replace(reply, marked.replace("REPLY", reply))
        expected = loss_by(SFTTrainer, args=SFTConfig(**common, assistant_only_loss=True))
    elif smoothing := dpo.get("label_smoothing"):  # which TRL's sigmoid ignores, and its robust loss subtracts
        expected = 2 * (1 - smoothing) * dpo_loss("sigmoid") - (1 - 2 * smoothing) * dpo_loss("robust")
    else:
        dpo = dict(dpo)
        expected = dpo_loss(dpo.pop("loss", "sigmoid"))
    assert metrics["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("method", "family"), [("sft", "llama"), ("dpo", "llama"), ("dpo", "lfm2")])
def test_no_split_changes_the_gradient(method, family):
    targets, config = written_targets_of(method), configure(method)
    (metrics, whole), (split_metrics, split) = (
        ranks.gradients(learner_of(config, Models(Policy(tiny_network(family))), tokens)[0], targets)
        for tokens in (10**6, 1)
    )
    assert split_metrics == pytest.approx(metrics, rel=1e-4)
    assert all((split[name] - each).norm() <= 1e-4 * each.norm() for name, each in whole.items())
    assert metrics["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_run_that_is_stopped_and_then_extended_is_the_unbroken_one(model, tmp_path, method, monkeypatch):
    settings = {"rollout": {"groups": 2}, "eval": {"hold_out": 1, "every": 1}}
    scored, refer = [], PreferenceCredit.score_reference

    async def counting(self, groups, score):
        scored.extend(group.task_id for group in groups)
        await refer(self, groups, score)

    whole = burnish.train(**small(model, method, tmp_path / "whole", epochs=2, **settings))
    monkeypatch.setattr(PreferenceCredit, "score_reference", counting)
    train_until(1, **small(model, method, tmp_path / "broken", steps=2, **settings))
    assert len(scored) == 5 * (method == "dpo")
    assert command("resume", tmp_path / "broken", "--steps", 5) == 0
    assert outcome(tmp_path / "broken") == outcome(whole.folder)
    assert sorted(scored) == list(range(6)) * (method == "dpo")
    drawn = [episode.task_id for step in range(1, 6) for episode in whole.episodes(step)]
    assert sorted(drawn[:5]) == sorted(drawn[5:]) == sorted(set(drawn))
    scores = burnish.evaluate(whole)
    assert scores == pytest.approx({name: whole.evals()[-1][name] for name in scores} | {"seconds": scores["seconds"]})


def test_a_pair_is_one_episode_that_shares_its_prompt_and_starts_undecided(model, tmp_path):
    rows = [{"prompt": "p" * 20, "chosen": "yes", "rejected": "no"}]
    run = burnish.train(**small(model, "dpo", tmp_path / "run", tasks=rows, rollout={"groups": 1}))
    (metrics,), (episode,) = run.metrics(), run.episodes(1)
    assert (metrics["loss"], metrics["accuracy"]) == (pytest.approx(math.log(2), abs=1e-5), 0.5)
    assert (metrics["unique_tokens"], metrics["trained_tokens"]) == (24 + 3 + 2, 4 + 3)
    assert [call.reward for call in episode.calls] == [1, -1]
    assert (episode.reply, episode.branches[0][-1]) == ("yes", said("no"))


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_what_is_truncated_is_counted_and_gives_no_nan(model, tmp_path, method):
    sizes = [(2, 3), (2, 20), (30, 3)]  # of the prompt and the reply, to which the template adds 4 and 1
    rows = [
        {"prompt": "p" * asked, "completion": "a" * size, "chosen": "a" * size, "rejected": "b"}
        for asked, size in sizes
    ]
    rollout = {"groups": 1, "max_episode_tokens": 16}
    run = burnish.train(**small(model, method, tmp_path / "run", tasks=rows, rollout=rollout, eval={"tasks": rows}))
    by_row = {run.episodes(metrics["step"])[0].task_id: metrics for metrics in run.metrics()}
    counted = [
        [by_row[row][name] for name in ("trained_tokens", "truncated_tokens", "truncated_away")] for row in range(3)
    ]
    extra = 2 * (method == "dpo")
    assert counted == [[4 + extra, 0, 0], [10 + extra, 11, 0], [0, 4 + extra, 1]]
    assert all(math.isfinite(value) for row in run.metrics() + run.evals() for value in row.values())
    assert (run.evals()[-1]["tasks"], run.evals()[-1]["truncated"]) == (2, 2 / 3)
    with pytest.raises(BurnishError, match=r"tasks\[0\]: nothing to learn is left within 16"):
        burnish.train(**small(model, method, tmp_path / "other", tasks=rows[2:], rollout=rollout))


def test_a_row_that_the_template_refuses_stops_the_start_or_is_left_out_later(tmp_path, monkeypatch, caplog):
    trimming = "{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}<|end|>{% endfor %}"
    model = save_tiny_model(tmp_path / "model", template=trimming + "{{ '<|assistant|>' * add_generation_prompt }}")
    rows = [{"prompt": "long", "chosen": "a", "rejected": "b"}, {"prompt": "p", "chosen": "a", "rejected": "a "}]
    settings = small(model, "dpo", tmp_path / "run", tasks=rows, rollout={"groups": 2})
    with pytest.raises(BurnishError, match=r"tasks\[1\]: its chosen and rejected replies are equal as the template"):
        burnish.train(**settings)
    monkeypatch.setattr(task_sets, "FIRST", 1)
    monkeypatch.setattr(task_sets, "LONGEST", 1)
    (metrics,) = burnish.train(**settings).metrics()
    assert (metrics["failed"], metrics["trained_tokens"]) == (1, 4)
    assert caplog.text.count("tasks[1]: its chosen") == 1


def test_a_base_model_continues_text_and_refuses_messages(tmp_path):
    model = save_tiny_model(tmp_path / "model", template=None)
    rows = [{"chosen": "it is so", "rejected": "it is not"}, {"prompt": "it", "chosen": " was", "rejected": " is"}]
    episodes = burnish.train(**small(model, "dpo", tmp_path / "run", tasks=rows, rollout={"groups": 2})).episodes(1)
    decode = tokenizer_of(model).decode
    written = {(decode(call.context_ids), decode(call.sampled_ids)) for each in episodes for call in each.calls}
    ends = [("it is", " so"), ("it is", " not"), ("it", " was"), ("it", " is")]
    assert written == {(f"<s>{prompt}", f"{reply}<|end|>") for prompt, reply in ends}
    with pytest.raises(BurnishError, match=r"tasks\[0\]: The model has no chat template"):
        burnish.train(**small(model, "sft", tmp_path / "other"))


def weather(city: str) -> str:
    """Look it up."""
    return "wet"


def test_a_runs_best_episodes_export_with_their_tools_and_train_the_next_run(tmp_path, capsys):
    model, file = save_tiny_model(tmp_path / "model", max_position_embeddings=512), tmp_path / "best.jsonl"
    tasks = [{"prompt": [user("say"), said("shown"), user(f"task {number}")], "worth": number} for number in range(3)]
    run = burnish.train(
        **small(model, "sft", tmp_path / "rl", tasks=tasks, steps=2, tools=[weather], optim={"lr": 0.0})
        | {"method": "grpo", "reward": lambda reply, task: task["worth"] * (1 + len(reply))}
        | {"rollout": {"groups": 3, "group_size": 3, "max_tokens": 6, "stop": list("aeiouAEIOU0123456789\ufffd")}}
    )
    finished = [each for step in (1, 2) for each in run.episodes(step) if each.outcome == "finished"]
    best = {task: max(each.reward for each in finished if each.task_id == task) for task in (1, 2)}
    assert command("export", run.folder, file) == 0
    rows = list(map(json.loads, file.read_text().splitlines()))
    assert {row["task_id"]: row["reward"] for row in rows} == best
    assert all(row["tools"][0]["function"]["name"] == "weather" for row in rows)
    assert command("export", run.folder, tmp_path / "none.jsonl", "--min-reward", 100) != 0
    assert f"is {max(best.values()):g}. Set --min-reward" in capsys.readouterr().err
    learnt = burnish.train(**small(str(run.folder), "sft", tmp_path / "sft", tasks=str(file), rollout={"groups": 2}))
    sampled = {tuple(each.calls[0].context_ids) for each in finished}
    assert all(len(each.calls) == 1 and tuple(each.calls[0].context_ids) in sampled for each in learnt.episodes(1))


def test_a_blank_reply_is_no_best_episode(tmp_path, capsys):
    model = save_tiny_model(tmp_path / "model", eos_token_id=list(range(VOCABULARY)))
    sampling = {"method": "grpo", "reward": lambda reply, task: 1, "rollout": {"groups": 1, "group_size": 2}}
    run = burnish.train(**small(model, "sft", tmp_path / "rl", tasks=[{"prompt": TALKS[1][:3]}], steps=1) | sampling)
    assert {(each.outcome, each.reply) for each in run.episodes(1)} == {("finished", "")}
    assert command("export", run.folder, tmp_path / "best.jsonl") == 2
    assert "has no finished conversation" in capsys.readouterr().err


def test_an_export_of_a_dpo_run_is_judged_against_the_runs_reference(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    run = burnish.train(**small(model, "dpo", tmp_path / "run", eval={"tasks": ROWS["dpo"][:3]}))
    assert command("export", run.folder, tmp_path / "export") == 0
    scores = burnish.evaluate(run, model=tmp_path / "export", quiet=True)
    assert scores["margin"] == pytest.approx(run.evals()[-1]["margin"], rel=1e-4)
    save_tiny_model(tmp_path / "model", seed=1)
    with pytest.raises(BurnishError, match=r"The weights of the reference, .*, have changed"):
        burnish.evaluate(run, quiet=True)


@pytest.mark.parametrize(("losses", "low", "high"), [((0.5, 0.7, 0.9), 0.2031, 1.1969), ((1.5, 3.0, 6.0), 0, 9.1923)])
def test_a_loss_is_no_share_so_its_interval_ends_only_at_zero(losses, low, high):
    scores = _means([Group(0, [Episode({}, 0, logs={"loss": loss}) for loss in losses])])
    assert (scores["low"], scores["high"]) == pytest.approx((low, high), abs=1e-3)


@pytest.mark.slow
def test_pictures_are_context_and_give_the_stock_models_loss(tmp_path):
    model = tiny_vision.save_tiny_vision_model(tmp_path / "model")
    processor, network = tiny_vision.stock_processor("idefics3"), tiny_vision.tiny_vision_network()
    rows, losses = [], []
    for seed, answer in enumerate(["red", "a square"]):
        picture = tiny_vision.picture(seed)
        (tmp_path / f"{seed}.png").write_bytes(picture.data)
        turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": answer}]
        rows.append({"conversations": turns, "image": f"{seed}.png"})
        text = processor.apply_chat_template(
            [user([{"type": "image"}, {"type": "text", "text": "What?"}]), said(answer)]
        )
        batch = processor(text=text, images=[picture.image()], add_special_tokens=False, return_tensors="pt")
        logits, count = network(**batch).logits[0, :-1], len(answer) + 1
        losses.append(F.cross_entropy(logits[-count:], batch["input_ids"][0, -count:], reduction="none"))
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = small(model, "sft", tmp_path / "run", tasks=str(file), rollout={"groups": 2})
    assert burnish.train(**settings).metrics()[0]["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)
    distilling = {"method": "distill", "teacher": model, "distill": {"on_prompt": True}, "out": str(tmp_path / "other")}
    run = burnish.train(**settings | distilling)
    assert run.metrics()[0]["divergence"] == pytest.approx(0, abs=1e-5)
    for *before, reply in (episode.calls for episode in run.episodes(1)):
        ids, (placed,) = reply.context_ids, reply.media
        assert [id_ for call in before for id_ in call.sampled_ids] == ids[1 : placed.start] + ids[placed.end :]
    (tmp_path / "1.png").unlink()
    with pytest.raises(BurnishError, match=r"rows.json, line 1, row 2: .*1.png"):
        burnish.train(**settings | {"out": str(tmp_path / "missing")})
