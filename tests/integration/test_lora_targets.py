"""Whole runs with adapters on routed experts, the embedding and the output head."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import burnish
from burnish import BurnishError, LoraSettings, Trainer
from burnish.core.tree import pack
from burnish.kernels.head import LogitTransform
from burnish.models.files import ModelFiles
from burnish.models.footprint import Footprint
from burnish.models.lora import Adapters
from burnish.models.reward_model import RewardModelFiles
from tests.integration.test_lora import TARGETS, adapted
from tests.integration.test_starting_models import IDS, QUICK, assert_alike, assert_sampled_by, save_adapter
from tests.support import supervised
from tests.support.adapters import EVERYWHERE
from tests.support.base_models import save_base, sft
from tests.support.ranks import config_of
from tests.support.runs import outcome, small_run, train_until
from tests.support.tiny import EOT, save_tiny_model
from tests.support.wiring import samplers_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft warns of every adapter on a tied weight.
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", moe_intermediate_size=12)


@pytest.mark.slow
def test_an_adapter_of_pefts_goes_on_training_everywhere_and_resumes_exactly(mixture, tmp_path):
    # peft doubles the rank of the fused stack, and saves the embedding and the head whole.
    names = ["q_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
    start = save_adapter(mixture, tmp_path / "start", target_modules=names)
    start.get_base_model().lm_head.base_layer.weight.data[7] += 1
    start.save_pretrained(tmp_path / "start")
    assert_alike(ModelFiles.open(str(tmp_path / "start")).load_network(CPU), start)
    settings = small_run(tmp_path / "start", steps=2, loss={"kl": {"coef": 0.1}}, eval={})
    run = burnish.train(**settings, out=tmp_path / "run")
    assert_sampled_by(start, run.episodes(1))
    first, second = run.metrics()
    assert abs(first["kl/reference"]) < 1e-8 < 1e-5 < second["kl/reference"] and second["drift"] < 1e-4
    train_until(1, **settings, out=tmp_path / "broken")
    burnish.train(**settings, out=tmp_path / "broken", resume=True)
    assert outcome(tmp_path / "broken") == outcome(run.folder)
    trained = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")
    assert_alike(trained, AutoModelForCausalLM.from_pretrained(run.model))
    before = start.state_dict()
    assert all(each.equal(before[name]) != (".lora_" in name) for name, each in trained.state_dict().items())


@pytest.mark.slow
def test_a_tied_head_keeps_its_repaired_stop_token_and_is_untied_only_by_merging(tmp_path):
    base = save_base(tmp_path / "base", tied=True)
    run = burnish.train(**sft(base, tmp_path / "sft", steps=2, lora={"rank": 2, "targets": EVERYWHERE[1:]}))
    taught, merged = (
        peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter"),
        AutoModelForCausalLM.from_pretrained(run.model),
    )
    assert_alike(taught, merged)
    head = taught.get_base_model().lm_head.base_layer.weight
    assert not merged.config.tie_word_embeddings and (head[EOT] - head[-1]).norm() > 0.5
    assert_alike(ModelFiles.open(str(run.folder / "adapter")).load_network(CPU), merged)
    with Trainer(run, **QUICK) as trainer:
        network = trainer.policy.network
        assert network.lm_head.weight is network.model.embed_tokens.weight and network.lm_head.weight.equal(head)
        again = peft.AutoPeftModelForCausalLM.from_pretrained(trainer.export(tmp_path / "again", adapter=True))
    assert_alike(again, taught)


@pytest.mark.slow
def test_a_stored_run_of_a_mixture_resumes_with_its_experts_frozen(mixture, tmp_path):
    settings = small_run(mixture, steps=2, eval={}, out=tmp_path)
    train_until(1, **settings, lora={"rank": 2, "experts": False})
    stored = (tmp_path / "config.toml").read_text()
    (tmp_path / "config.toml").write_text(stored.replace("experts = false\n", ""))
    run = burnish.train(**settings, lora={"rank": 2}, resume=True)
    assert "experts = false" in stored and run.config.lora == LoraSettings(rank=2, experts=False)
    with Trainer(run, **QUICK) as trainer:
        assert len(trainer.policy.weights()) == 16 and trainer.model.files.trains_adapter


@pytest.mark.parametrize("targets", [EVERYWHERE[2:], EVERYWHERE])
def test_the_distillation_head_has_the_gradient_of_the_chunked_one(kernels, model, tmp_path, targets):
    policy, found = adapted(model, tmp_path, lora={"rank": 3, "targets": targets})[2], []
    policy._logit_transform = LogitTransform(0.5, 3.0)
    for distils in (False, True):
        scores = policy.distill(pack(TARGETS), True, policy, lambda x, _: x[:, 0]) if distils else policy(pack(TARGETS))
        scores.logp.sum().backward()
        found.append({name: policy.network.get_parameter(name).grad for name in policy.weights()})
        policy.zero_grad()
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert found[0]["lm_head.lora_A.weight"].norm() > 0.1


@pytest.mark.parametrize("kernels", ["native"], indirect=True)
def test_the_samplers_head_rounds_as_the_learners_does(kernels, model, tmp_path):
    policy = adapted(model, tmp_path, lora={"rank": 3, "alpha": 50, "targets": ["lm_head"]}, precision="bf16")[2]
    with torch.no_grad(), policy.decoding():
        hidden = policy.hidden(pack(TARGETS))
        torch.testing.assert_close(policy.logits(hidden), policy._head().project(hidden), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_reward_model_adapts_its_tied_embedding(model, tmp_path):
    settings = supervised.small(model, "reward_model", tmp_path, steps=2, optim={"lr": 1e-2})
    run = burnish.train(**settings, lora={"rank": 2, "targets": ["embed_tokens"]})
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(run.folder / "adapter", num_labels=1)
    assert_alike(AutoModelForSequenceClassification.from_pretrained(run.model), theirs)
    assert_alike(RewardModelFiles.open(str(run.folder / "adapter")).load_network(CPU), theirs)
    assert theirs.get_base_model().model.embed_tokens.lora_embedding_A["default"][:, IDS[0]].any()


def test_adapters_of_the_embedding_and_the_experts_take_no_room_from_a_micro_batch(mixture, tmp_path):
    policies = [adapted(mixture, tmp_path, lora={"rank": 2, "targets": each})[2] for each in (["q_proj"], EVERYWHERE)]
    assert len({Footprint.measured(policy).fixed for policy in policies}) == 1


def test_what_would_be_skipped_is_refused(mixture, tmp_path):
    files = ModelFiles.open(mixture)
    with pytest.raises(BurnishError, match=r"only one of the two\. Name both"):
        Adapters(files, LoraSettings(rank=2, targets=("up_proj",)))
    with pytest.raises(BurnishError, match=r"can be adapted while lora\.experts is false"):
        Adapters(files, LoraSettings(rank=2, targets=("gate_up_proj",), experts=False))
    critic = Adapters(files, LoraSettings(rank=2, targets=EVERYWHERE[1:]), with_head=False)
    assert critic.targets == ["embed_tokens"]
    config = config_of(mixture, tmp_path, lora={"rank": 2, "targets": EVERYWHERE}, sampler={"kind": "vllm"})
    with pytest.raises(BurnishError, match=r"vLLM.*experts to false and leave embed_tokens and lm_head out"):
        samplers_of(config, files).open_weight_store(tmp_path)
    config = config_of(mixture, tmp_path, lora={"rank": 2, "experts": False}, sampler={"kind": "vllm"})
    samplers_of(config, files).open_weight_store(tmp_path)
