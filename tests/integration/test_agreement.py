"""Sampler, learner and saved model stay one model: through syncs, in low precision, with dropout and with ties."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import burnish
from burnish.learner.setup import LearnerSetup
from burnish.models.files import ModelFiles
from burnish.store.checkpoints import Checkpoints
from tests.support import supervised
from tests.support.adapters import shake
from tests.support.numeric import engine, requests, sample, stock_logp
from tests.support.ranks import alone, config_of
from tests.support.runs import small_run, train_until
from tests.support.tiny import BOS, save_tiny_model
from tests.support.wiring import load_policy

LORA = {"rank": 3}
PROMPT = [BOS, *range(40, 80)]  # more than a page of the cache


def adapted(model, folder, **settings):
    return load_policy(ModelFiles.open(model), config_of(model, folder, lora=LORA, **settings))


def reply_of(sampler):
    (call,) = sample(sampler, requests([PROMPT], max_tokens=3))
    return call.sampled_ids, call.sampler_logp


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "figure", "expected"),
    [("grpo", "kl/reference", 0), ("dpo", "loss", math.log(2)), ("distill", "divergence", 0)],
)
def test_dropout_is_off_under_adapters(tmp_path, method, figure, expected):
    model = save_tiny_model(tmp_path / "model", "gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    settings = {
        "grpo": small_run(model, out=tmp_path / "run", loss={"kl": {"coef": 0.1}}, eval={}),
        "dpo": supervised.small(model, "dpo", tmp_path / "run"),
        "distill": supervised.small(model, "sft", tmp_path / "run", teacher=model),
    }[method]
    (metrics,) = burnish.train(**settings | {"steps": 1, "method": method}, lora=LORA).metrics()
    assert metrics[figure] == pytest.approx(expected, abs=1e-5)
    assert metrics.get("drift", 0) < 1e-5 < metrics["grad_norm"]


def test_tiny_updates_of_an_adapter_accumulate_in_bf16_and_through_a_checkpoint(model, tmp_path):
    config = config_of(model, tmp_path, lora=LORA | {"targets": ["0.mlp.up_proj"]}, precision="bf16")
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    for half in (0, 1):
        learner, _ = alone(config)
        if half:
            checkpoints.restore(half, {"learner": learner})
        learnt = [weight for weight in learner._policy.parameters() if weight.requires_grad]
        for weight in () if half else learnt:
            weight.detach().fill_(1)
        for _ in range(500):
            for weight in learnt:
                weight.grad = torch.ones_like(weight)
            learner._optimisers["grad_norm"].update(1e-6)
        checkpoints.save(half + 1, {"learner": learner.state_dict()})
    assert torch.cat([weight.detach().flatten() for weight in learnt]).numpy() == pytest.approx(0.999, abs=2e-5)


@pytest.mark.parametrize(("kernels", "shared"), [("native", True), ("torch", False)], indirect=["kernels"])
def test_a_hundred_adapters_leave_a_bf16_base_as_it_was_and_nothing_in_the_cache(kernels, model, tmp_path, shared):
    learner, fresh = (adapted(model, tmp_path, precision="bf16") for _ in range(2))
    policy = learner if shared else adapted(model, tmp_path, precision="bf16")
    sampler = engine(policy)
    first = reply_of(sampler)
    for version in range(1, 101):
        shake(learner.network, version)
        sampler.update_weights(learner.weights(), version)
        if version % 33 == 0:
            sampler._multi_turn = True  # so that it keeps what it reads
            reply_of(sampler)
    shake(fresh.network, 100)
    assert reply_of(sampler) == reply_of(engine(fresh)) != first
    torch.testing.assert_close(policy.network.state_dict(), fresh.network.state_dict(), rtol=0, atol=0)
    assert torch.bfloat16 in {weight.dtype for weight in policy.parameters()}


@pytest.mark.parametrize("fault", ["renamed", "missing", "empty"])
def test_a_partial_sync_of_adapters_fails_and_changes_nothing(model, tmp_path, fault):
    policy = adapted(model, tmp_path)
    weights = {name: torch.full_like(weight, 7) for name, weight in policy.weights().items()}
    name, last = weights.popitem()
    sent = {"renamed": weights | {name.replace(".weight", ".default.weight"): last}, "missing": weights, "empty": {}}
    with pytest.raises(burnish.BurnishError, match=r"lora_.*is missing, unknown"):
        engine(policy).update_weights(sent[fault], 1)
    assert not any((weight == 7).any() for weight in policy.weights().values())


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "adapter"])
def test_tied_weights_stay_tied_through_a_run_and_its_resume(model, tmp_path, monkeypatch, lora):
    learnt, build = [], LearnerSetup.build
    monkeypatch.setattr(LearnerSetup, "build", lambda *args: learnt.append(args[1].policy.network) or build(*args))
    train_until(1, **small_run(model, steps=2, lora=lora), out=tmp_path)
    run = burnish.train(out=tmp_path, resume=True)
    saved = AutoModelForCausalLM.from_pretrained(run.model)
    assert len(learnt) == 2
    for network in (*learnt, saved):
        assert network.get_input_embeddings().weight.data_ptr() == network.get_output_embeddings().weight.data_ptr()
    for call in (episode.calls[0] for episode in run.episodes(2, evaluation=True)):
        assert stock_logp(saved, call).tolist() == pytest.approx(call.sampler_logp, abs=1e-4)
