"""Distillation against sums written out over stock transformers' logits."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import burnish
from burnish.core.targets import sampled_targets
from burnish.learner.microbatch import Models
from burnish.losses.supervised import Divergence
from burnish.models.fast import FastTier
from burnish.models.policy import Policy
from tests.support.methods import configure, learner_of
from tests.support.numeric import change_device, episode, gradient, peak_bytes, relative_error
from tests.support.ranks import uneven_groups
from tests.support.runs import command, outcome, train_until
from tests.support.tiny import VOCABULARY, save_tiny_model, tiny_network, tiny_tokenizer

DIVERGENCES = ["forward_kl", "reverse_kl", "js", "skewed_forward_kl", "skewed_reverse_kl", "adaptive_kl"]
ROWS = [{"prompt": f"task {number}", "completion": "hello" + "!" * number} for number in range(6)]


def divergence(settings, p, q):
    """Of one token, in probabilities."""
    if settings.top_k:
        top = p.argsort(descending=True)[: settings.top_k]
        p, q = (torch.cat([each[top], 1 - each[top].sum()[None]]) for each in (p, q))
    forward, reverse, skew = (p * (p / q).log()).sum(), (q * (q / p).log()).sum(), settings.skew
    tail = torch.tensor([p[p <= each].sum() < settings.tail_mass for each in p])
    gap = (p - q).abs().detach()
    return {
        "forward_kl": forward,
        "reverse_kl": reverse,
        "js": (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum() / 2,
        "skewed_forward_kl": (p * (p / (skew * p + (1 - skew) * q)).log()).sum(),
        "skewed_reverse_kl": (q * (q / ((1 - skew) * p + skew * q)).log()).sum(),
        "adaptive_kl": (gap[~tail].sum() * forward + gap[tail].sum() * reverse) / gap.sum(),
    }[settings.divergence]


def stock_loss(settings, student, teacher, calls):
    terms = []
    for call in calls:
        ids, first = torch.tensor([call.context_ids + call.sampled_ids]), len(call.context_ids) - 1
        ours, theirs = student(ids).logits[0, first:-1].double(), teacher(ids).logits[0, first:-1].double().detach()
        for z, t, label in zip(ours, theirs, call.sampled_ids, strict=True):
            q = (z[:VOCABULARY] / settings.temperature).softmax(0)
            p = (t[:VOCABULARY] / settings.temperature / settings.teacher_temperature).softmax(0)
            terms.append(settings.weight * divergence(settings, p, q) - (1 - settings.weight) * z.log_softmax(0)[label])
    return torch.stack(terms).mean()


def distilling(student, teacher, tokens=10**6, recompute_above=np.inf, **settings):
    config = configure("distill", teacher="t", distill=settings)
    models = Models(Policy(student), None, {"teacher": Policy(teacher)}, Divergence(config.distill, VOCABULARY))
    return config.distill, *learner_of(config, models, tokens, recompute_above)


@pytest.fixture
def targets():
    return sampled_targets([episode for group in uneven_groups((3, 1)) for episode in group.episodes])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("families", "settings"),
    [
        *((("llama", "qwen3"), {"divergence": name, "temperature": 1.5, "weight": 0.7}) for name in DIVERGENCES),
        *((("llama", "qwen3"), {"divergence": name, "top_k": 5, "teacher_temperature": 0.5}) for name in DIVERGENCES),
        (("gemma2", "granite"), {"divergence": "skewed_reverse_kl", "skew": 0.3, "weight": 1}),
        (("phi", "gemma2"), {"divergence": "adaptive_kl", "tail_mass": 0.2}),
        (("granite", "lfm2"), {}),
    ],
    ids=str,
)
def test_the_loss_and_its_gradient_are_those_of_stock_logits(families, settings, targets, monkeypatch):
    change_device(monkeypatch, compared_logits=7 * VOCABULARY)
    student, teacher = (tiny_network(family, seed) for seed, family in enumerate(families))
    chosen = configure("distill", teacher="t", distill=settings).distill
    (expected := stock_loss(chosen, student, teacher, targets.calls)).backward()
    wanted = gradient(student)
    _, learner, run = distilling(student, teacher, **settings)
    assert learner.backward(targets)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient(student), wanted) < 1e-4
    assert not gradient(teacher).any()
    scores = run(learner.score("student", targets))
    mixed = chosen.weight * scores.divergence - (1 - chosen.weight) * scores.logp
    assert mixed.mean() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(320, VOCABULARY), (VOCABULARY, 320), (320, 384)])
def test_padding_of_either_vocabulary_is_left_out_and_any_split_gives_the_same_gradient(sizes, targets, kernels):
    def pair():
        return [tiny_network(seed=seed, vocab_size=size) for seed, size in enumerate(sizes)]

    student, teacher = pair()
    stock_loss(configure("distill", teacher="t").distill, student, teacher, targets.calls).backward()
    wanted = gradient(student)
    for budget in ({}, {"tokens": 1}, {"tokens": 40, "recompute_above": 0}):
        student, teacher = pair()
        distilling(student, teacher, **budget)[1].backward(targets)
        assert relative_error(gradient(student), wanted) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
def test_what_a_teacher_says_of_padding_and_of_a_filtered_episode_reaches_no_gradient(junk, targets):
    kept, unused = targets.episode != 1, VOCABULARY - 1
    student, teacher = tiny_network(), tiny_network("qwen3", vocab_size=320)
    expected, wanted = distilling(student, teacher)[1].backward(targets.select(kept))[0], gradient(student)
    targets.calls[1].sampled_ids[0] = unused
    student, teacher = tiny_network(), tiny_network("qwen3", vocab_size=320)
    _, learner, _ = distilling(student, teacher)
    teacher.lm_head.weight.data[VOCABULARY:] = teacher.model.embed_tokens.weight.data[unused] = junk
    assert learner.backward(replace(targets, weight=1.0 * kept))[0] == pytest.approx(expected)
    assert relative_error(gradient(student), wanted) < 1e-5


@pytest.mark.slow
def test_logits_are_never_held_for_all_tokens(monkeypatch):
    ids, rng = 20_000, np.random.default_rng(0)
    change_device(monkeypatch, compared_logits=8 * ids)
    student, teacher = (Policy(tiny_network(seed=seed, vocab_size=ids)) for seed in (0, 1))
    config = configure("distill", teacher="t")
    learner, _ = learner_of(config, Models(student, None, {"teacher": teacher}, Divergence(config.distill, ids)))
    targets = sampled_targets([episode([1], rng.integers(0, ids, 200).tolist()) for _ in range(3)])
    few, many = (peak_bytes(learner.backward, part) for part in (targets.select(np.arange(200)), targets))
    assert many < 0.4 * 4 * 600 * ids and many - few < 0.1 * 4 * 400 * ids


@pytest.fixture
def keywords(model, tmp_path):
    return {
        "model": model,
        "teacher": save_tiny_model(tmp_path / "teacher", "qwen3", vocab_size=320),
        "method": "distill",
        "tasks": ROWS,
        "steps": 4,
        "precision": "fp32",
        "device": "cpu",
        "rollout": {"groups": 2},
        "optim": {"lr": 1e-2},
    }


@pytest.mark.slow
@pytest.mark.parametrize("on_prompt", [False, True])
def test_the_teachers_logits_on_the_prompt_matter_only_if_asked_for(on_prompt, keywords, tmp_path, monkeypatch):
    def first_step(name):
        given = {"steps": 1, "tasks": ROWS[:1], "rollout": {"groups": 1}, "distill": {"on_prompt": on_prompt}}
        (metrics,) = burnish.train(**keywords | given, out=tmp_path / name).metrics()
        return metrics["loss"], metrics["grad_norm"]

    def spoil_the_prompt(tier, tree):
        hidden, prompt = stock(tier, tree), len(["<s>", "<|user|>", *"task 0", "<|end|>"])
        return torch.cat([-hidden[:prompt], hidden[prompt:]]) if not torch.is_grad_enabled() else hidden

    before, stock = first_step("before"), FastTier.hidden
    distill = Policy.distill

    def studying(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(FastTier, "hidden", spoil_the_prompt)
            return distill(*arguments)

    monkeypatch.setattr(Policy, "distill", studying)
    assert (first_step("after") != before) == on_prompt


def test_a_student_nears_its_teacher_and_resumes_bit_for_bit(keywords, tmp_path):
    keywords |= {"eval": {"hold_out": 2, "every": 2}, "distill": {"weight": 1.0}}
    run = burnish.train(**keywords, out=tmp_path / "whole")
    first, *_, last = run.evals()
    assert last["loss"] == pytest.approx(last["divergence"]) and last["loss"] < 0.8 * first["loss"]
    assert "drift" not in run.metrics()[0]
    train_until(1, **keywords, out=tmp_path / "broken")
    assert command("resume", tmp_path / "broken") == 0
    assert outcome(tmp_path / "broken") == outcome(run.folder)
    assert burnish.evaluate(run)["loss"] == pytest.approx(last["loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(VOCABULARY, 400), (400, VOCABULARY)])
def test_on_policy_distillation_needs_no_reward_and_no_equal_padding(sizes, keywords, tmp_path, capsys):
    student, teacher = (save_tiny_model(tmp_path / str(size), vocab_size=size, seed=size) for size in sizes)
    rollout = {"groups": 4, "group_size": 8, "max_tokens": 2}
    given = {"model": student, "teacher": teacher, "method": "on_policy_distill", "steps": 15, "rollout": rollout}
    run = burnish.train(**keywords | given, out=tmp_path / "run")
    losses = [row["loss"] for row in run.metrics()]
    assert np.median(losses[-3:]) < 0.7 * losses[0]
    assert max(max(each.calls[0].sampled_ids) for each in run.episodes(1)) >= 0.9 * sizes[0]
    assert "reward" not in run.metrics()[0] and "kl/teacher" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["distill", "on_policy_distill"])
def test_a_teacher_with_two_ids_swapped_is_refused(method, keywords, tmp_path):
    file, (a, b) = Path(keywords["teacher"], "tokenizer.json"), tiny_tokenizer().convert_tokens_to_ids(["a", "b"])
    file.write_text(file.read_text().replace(f'"a": {a}', f'"a": {b}').replace(f'"b": {b}', f'"b": {a}'))
    with pytest.raises(burnish.BurnishError, match=r"teacher.*2 tokens, such as 'a'"):
        burnish.train(**keywords | {"method": method}, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"teacher": None}, "distill needs a teacher"),
        ({"method": "sft"}, "teacher is set, but sft"),
        ({"distill": {"skew": 0.2}}, r"distill\.skew is set.*skewed_forward_kl"),
        ({"reward": "exact"}, "reward is set, but distill"),
        ({"epochs": 2}, "steps and epochs"),
        ({"method": "on_policy_distill", "eval": {"hold_out": 2}}, "Nothing scores the replies"),
        ({"method": "on_policy_distill", "distill": {"top_k": 4}}, r"distill\.top_k is set.*method is distill"),
    ],
)
def test_what_would_be_ignored_is_refused(changes, words, keywords):
    with pytest.raises(burnish.BurnishError, match=words):
        burnish.train(**keywords | changes)
