"""A base in four bits: against bitsandbytes and peft, and through a run's resume, export and successors."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import burnish
from burnish.cli.chat import _starting_model
from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.targets import sampled_targets
from burnish.core.tree import pack
from burnish.kernels.linear import adapter_weights
from burnish.kernels.nf4 import NF4, first_numbers, quantise, widened
from burnish.kernels.plan import using_plan
from burnish.language.config import TrainerConfig
from burnish.language.model import open_files
from burnish.language.steps import open_to_evaluate
from burnish.language.supervised import _reference_of
from burnish.loop.job import RunStep
from burnish.models.adapter import ON_NF4
from burnish.models.files import ModelFiles
from burnish.models.frozen import frozen_bytes
from burnish.store.folder import RunFolder
from tests.integration.test_starting_models import save_adapter
from tests.support import supervised
from tests.support.adapters import by_peft, shake
from tests.support.methods import configure
from tests.support.numeric import engine, episode, relative_error, requests, sample, stock_logp
from tests.support.runs import command, small_run
from tests.support.tiny import save_tiny_model, tiny_tokenizer
from tests.support.trainers import assert_identical, weights_in
from tests.support.wiring import load_policy, plan_of, samplers_of, write_adapter

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
LORA = {"rank": 2, "base": "nf4"}
TARGETS = sampled_targets([episode(range(20, 30), range(40, 48))])
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("nf4"), "qwen3", **WIDE)


def by_bitsandbytes(folder, **options):
    """Its own layers would round their inputs to bf16 on some processors, unless they are in training mode."""
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", **options, "bnb_4bit_compute_dtype": "float32"}
    described = BitsAndBytesConfig(**options)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=described, dtype=torch.float32).train()


def held(network):
    return {name: weight for name, weight in network.named_parameters() if isinstance(weight, NF4)}


def logp_of(network):
    return stock_logp(network, TARGETS.calls[0])


@pytest.mark.parametrize(
    ("family", "shape", "kernels", "precision"),
    [
        ("qwen3_moe", WIDE | {"moe_intermediate_size": 64}, "native", "fp32"),
        ("gpt_oss", WIDE, "torch", "fp32"),  # Its stacks are transposed, and have biases.
        ("qwen3_next", {}, "native", "fp32"),  # Its blocks cross its rows, and it has recurrent layers.
        ("llama", WIDE, "native", "bf16"),
        ("qwen3_5_text", {"initializer_range": 0.05}, "native", "bf16"),  # Larger weights magnify its rounding.
    ],
)
def test_sampler_and_learner_are_the_stock_model_with_rounded_weights(tmp_path, family, shape, kernels, precision):
    folder = save_tiny_model(tmp_path / "base", family, **shape)
    config = configure(model=folder, lora=LORA, kernels=kernels, precision=precision)
    files, plan, tolerance = open_files(config), plan_of(config), 1e-4 if precision == "fp32" else 0.05
    stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with using_plan(plan):
        policy = load_policy(files, config)
        shake(policy.network)
        assert held(policy.network).keys() == files.nf4_weights
        assert (policy.network.lm_head.weight.dtype == torch.bfloat16) == (precision == "bf16")
        assert precision == "bf16" or sum("experts." in name for name in files.nf4_weights) == 4
        for name in files.nf4_weights:
            weight = stock.get_parameter(name).data
            along_inputs = weight.mT if family == "gpt_oss" and weight.ndim == 3 else weight
            along_inputs.copy_(widened(quantise(along_inputs)))
            assert policy.network.get_parameter(name).flatten().equal(weight.flatten())
            assert first_numbers(policy.network.get_parameter(name), 70).equal(along_inputs.flatten()[:70])
        frozen = [each for each in policy.network.parameters() if not each.requires_grad]
        size = sum(each.codes.nbytes + each.scales.nbytes if isinstance(each, NF4) else each.nbytes for each in frozen)
        assert size == frozen_bytes(files.skeleton, plan.dtype, plan.traits, files.nf4_weights)
        write_adapter(files, config, adapter_weights(policy.network), tmp_path / "adapter")
        expected = by_peft(stock, tmp_path / "adapter")
        ours, theirs = policy(pack(TARGETS)).logp, logp_of(expected)
        (ours.sum() + theirs.sum()).backward()
        grads = {name: each.grad for name, each in policy.network.named_parameters() if each.requires_grad}
        write_adapter(files, config, grads, tmp_path / "grads")  # This gives the experts' factors peft's layout.
        as_peft = by_peft(stock, tmp_path / "grads")
        got = [each.detach().flatten() for each in as_peft.parameters() if each.requires_grad]
        wanted = [each.grad.flatten() for each in expected.parameters() if each.requires_grad]
        assert relative_error(torch.cat(got), torch.cat(wanted)) < tolerance
        (call,) = sample(engine(policy), requests([range(20, 30)], max_tokens=4))
        assert relative_error(torch.tensor(call.sampler_logp), stock_logp(expected, call).detach()) < tolerance / 5


def test_a_published_checkpoint_keeps_its_codes_its_scales_and_what_it_skipped(model, tmp_path):
    skipped = ["lm_head", "model.layers.1.mlp", "model.layers.0.self_attn.k_proj"]
    theirs = by_bitsandbytes(model, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    tiny_tokenizer().save_pretrained(tmp_path)
    layers = {f"{name}.weight": each.weight for name, each in theirs.named_modules() if isinstance(each, Linear4bit)}
    for lora in (LORA, {"rank": 2}):
        config = configure(model=str(tmp_path), lora=lora)
        policy = load_policy(files := open_files(config), config)
        assert held(policy.network).keys() == layers.keys() == files.nf4_weights and len(layers) == 10
        for name, weight in held(policy.network).items():
            assert torch.equal(weight.codes.flatten(), layers[name].data.flatten())
            assert torch.equal(widened(weight), dequantize_4bit(layers[name].data, layers[name].quant_state))
        assert relative_error(policy(pack(TARGETS)).logp.detach(), logp_of(theirs).detach()) < 1e-5
    whole = ModelFiles.open(str(tmp_path)).load_network(CPU)  # With no LoRA, every weight is widened and learns.
    assert not held(whole) and all(each.requires_grad for each in whole.parameters())
    assert relative_error(logp_of(whole).detach(), logp_of(theirs).detach()) < 1e-5
    with pytest.raises(BurnishError, match="bitsandbytes checkpoint"):
        samplers_of(config, files).open_engines(None, None, None)
    described = tmp_path / "config.json"
    described.write_text(described.read_text().replace('"nf4"', '"fp4"'))
    with pytest.raises(BurnishError, match="to fp4"):
        ModelFiles.open(str(tmp_path))


def test_experts_that_were_published_one_by_one_are_stacked_by_their_codes(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3_moe", **WIDE, moe_intermediate_size=64)
    tensors, expected = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        codes, state = quantize_4bit(tensors[name], blocksize=128, quant_type="nf4", compress_statistics=True)
        state.offset -= 1  # No requantisation gives these negative scales back.
        tensors |= {name: codes} | {f"{name}.{key}": each.clone() for key, each in state.as_dict(True).items()}
        expected[name] = dequantize_4bit(codes, state)
    save_file(tensors, tmp_path / "model.safetensors")
    described = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    written = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": described}
    (tmp_path / "config.json").write_text(json.dumps(written))
    config = configure(model=folder, lora=LORA)
    stack = held(load_policy(open_files(config), config).network)["model.layers.1.mlp.experts.gate_up_proj"]
    parts = [expected[f"model.layers.1.mlp.experts.2.{name}_proj.weight"] for name in ("gate", "up")]
    assert torch.equal(widened(stack.matrix(2)), torch.cat(parts))


@pytest.mark.slow
def test_a_run_resumes_exactly_and_all_that_follows_it_has_the_base_that_it_trained_on(model, tmp_path, capsys):
    whole, parts, merged = tmp_path / "whole", tmp_path / "parts", tmp_path / "merged"
    run = burnish.train(**small_run(model, out=whole, lora=LORA, steps=2, loss={"kl": {"coef": 0.1}}))
    assert "its base in nf4" in "".join(capsys.readouterr())
    assert max(row["drift"] for row in run.metrics()) < 1e-5
    burnish.train(**small_run(model, out=parts, lora=LORA, steps=1, loss={"kl": {"coef": 0.1}}))
    assert command("resume", parts, "--steps", 2, "--lora.base", "none") == 2
    assert "lora.base" in capsys.readouterr().err
    assert command("resume", parts, "--steps", 2) == 0
    assert_identical(weights_in(parts / "adapter"), weights_in(whole / "adapter"))

    adapter = whole / "adapter"
    base = by_bitsandbytes(model, **json.loads((adapter / ON_NF4).read_text()))
    unadapted = logp_of(base).detach()
    expected = logp_of(PeftModel.from_pretrained(base, adapter).train()).detach()
    assert relative_error(unadapted, expected) > 1e-2
    assert command("export", whole, merged) == 0
    assert all("merged into those numbers" in x for x in (capsys.readouterr().out, (merged / "README.md").read_text()))
    with pytest.raises(BurnishError, match=r"takes lora\.base from the run"):
        burnish.evaluate(whole, model=model, lora=LORA)
    config, opened, _ = open_to_evaluate(configure(model=str(adapter)))  # as eval, chat and serve open it
    policy = load_policy(opened.files, config)
    assert held(policy.network)
    beyond_lora = shutil.copytree(adapter, tmp_path / "other")  # Only peft can merge this one.
    described = json.loads((adapter / "adapter_config.json").read_text()) | {"rank_pattern": {"q_proj": 2}}
    (beyond_lora / "adapter_config.json").write_text(json.dumps(described))
    networks = [ModelFiles.open(str(each)).load_network(CPU) for each in (adapter, beyond_lora, merged)]
    for logp in (policy(pack(TARGETS)).logp, *map(logp_of, networks)):
        assert relative_error(logp.detach(), expected) < 1e-5

    with burnish.Trainer(whole, device="cpu", threads=1, quiet=True) as trainer:
        assert trainer.config.lora.base == "nf4" and held(trainer.policy.network)
    with pytest.raises(BurnishError, match="rounded away"):
        burnish.Trainer(whole, lora=LORA | {"rank": 4}, quiet=True)


@pytest.mark.slow
def test_the_start_of_a_run_that_quantised_an_adapters_base_is_opened_as_it_was(model, tmp_path):
    save_adapter(model, tmp_path / "start")
    settings = supervised.small(str(tmp_path / "start"), "dpo", tmp_path / "run", steps=1, lora=LORA | {"rank": 3})
    run = burnish.train(**settings)
    expected = load_policy(open_files(run.config), run.config)(pack(TARGETS)).logp.detach()
    folder = RunFolder(run.folder)
    compared, opened, _ = open_to_evaluate(validate(TrainerConfig, _starting_model(folder, stored_layer(folder))))
    for_an_engine = configure(model=run.config.model, sampler={"kind": "vllm"})
    merged = _reference_of(run.config), open_to_evaluate(for_an_engine, RunStep(folder, 0))[1].files
    found = load_policy(opened.files, compared)(pack(TARGETS)).logp, *(logp_of(x.load_network(CPU)) for x in merged)
    assert max(relative_error(logp.detach(), expected) for logp in found) < 1e-5


def test_an_engine_is_given_the_rounded_base(model, tmp_path):
    config = configure(model=model, lora=LORA, sampler={"kind": "vllm"})
    store = samplers_of(config, files := open_files(config)).open_weight_store(tmp_path)
    store.put(adapter_weights(load_policy(files, config).network), 0)
    (base,) = {file.parent for file in tmp_path.rglob("config.json")}
    name = "model.layers.0.mlp.up_proj.weight"
    original = replace(files, quantises=False).load_network(CPU).get_parameter(name)
    assert torch.equal(weights_in(base)[name], widened(quantise(original)))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gpt2", {}, "not torch's plain Linear"),
        ("llama4_text", {}, "in code of its own"),
        ("llama", {"sampler": {"fp8": "block"}}, "Unset sampler.fp8"),
        ("llama", {"cluster": {"tensor_parallel": 2}}, "Unset cluster.tensor_parallel"),
        ("llama", {"cluster": {"offload": True}}, "Unset cluster.offload"),
    ],
)
def test_what_cannot_be_held_in_nf4_is_refused(tmp_path, family, settings, reason):
    with pytest.raises(BurnishError, match=reason):
        open_files(configure(model=save_tiny_model(tmp_path, family), lora=LORA, **settings))
