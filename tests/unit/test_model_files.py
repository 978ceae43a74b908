"""A model loads whole, or is refused with the true cause."""

import importlib
import json
import logging
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub.errors import RevisionNotFoundError
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import burnish
from burnish.cluster import ray
from burnish.kernels import fp8
from burnish.models.files import ModelFiles
from burnish.models.setup import write_model
from burnish.models.source import Source
from burnish.models.tokenizer import load_corrected
from tests.support.runs import command, small_run
from tests.support.tiny import END, VOCABULARY, save_tiny_model, tiny_network, tiny_tokenizer

CPU, IDS = torch.device("cpu"), torch.tensor([[0, 40, 41, 42]])


def load(folder, **options):
    return ModelFiles.open(str(folder), **options).load_network(CPU)


def edit(path, *removed, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in settings.items() if name not in removed}))


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    save_file(change({name: weight.clone() for name, weight in weights.items()}), folder / "model.safetensors")


@pytest.fixture
def folder(model, tmp_path):
    return Path(shutil.copytree(model, tmp_path / "base"))


@pytest.fixture
def on_a_gpu(monkeypatch):
    """transformers' quantisers are told of a card on which they would keep the weights as they are."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.mark.parametrize("described", [None, {"quant_method": "fp8", "activation_scheme": "dynamic"}])
def test_fp8_weights_are_never_trained_without_their_scales(folder, described):
    def quantised(weights):
        for name in [name for name in weights if "_proj" in name]:
            weights[f"{name}_scale"] = scale = weights[name].abs().max() / 448
            weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        return weights

    edit_weights(folder, quantised)
    edit(folder / "config.json", quantization_config=described)
    with pytest.raises(burnish.BurnishError, match=r"is quantised.*weight_scale.*quantised from"):
        load(folder)


def test_block_fp8_becomes_plain_weights_even_where_a_gpu_could_run_it(tmp_path, on_a_gpu):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    files = ModelFiles.open(save_tiny_model(tmp_path / "base", **sizes))
    weights = {name: weight.detach() for name, weight in files.load_network(CPU).named_parameters()}
    write_model(files, weights, tmp_path / "fp8", mode="block")
    files = ModelFiles.open(str(tmp_path / "fp8"))
    network = files.load_network(CPU)
    torch.testing.assert_close(dict(network.named_parameters()), dict(fp8.Rounded(weights, "block")))
    files.save(network, tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    torch.testing.assert_close(load(tmp_path / "saved").state_dict(), network.state_dict())


def test_mxfp4_experts_become_plain_weights_even_where_a_gpu_could_run_them(tmp_path, monkeypatch):
    def quantised(weights):  # Each half of a byte is the code of 1, and each scale is 2 ** -3.
        for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)
        return weights

    save_tiny_model(tmp_path, "gpt_oss", intermediate_size=32)
    edit_weights(tmp_path, quantised)
    edit(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    # This is where transformers falls back to plain weights on a machine with no GPU.
    monkeypatch.setattr(
        "transformers.quantizers.quantizer_mxfp4.Mxfp4HfQuantizer.validate_environment", lambda *_, **__: 0
    )
    experts = load(tmp_path).model.layers[1].mlp.experts
    torch.testing.assert_close(experts.gate_up_proj, torch.full((4, 32, 64), 0.125))


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "modelopt"])
def test_other_quantised_models_are_refused_by_their_config(folder, method):
    edit(folder / "config.json", quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(burnish.BurnishError, match=f"quantised by {method}.*quantised from"):
        ModelFiles.open(str(folder))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 1}, r"has 9 tensors .* such as model\.layers\.1\."),
        ({"intermediate_size": 40}, r"down_proj.weight in the shape \(32, 48\).*\(32, 40\)"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs such code"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, cause):
    edit(folder / "config.json", **changes)
    with pytest.raises(burnish.BurnishError, match=cause):
        load(folder)


def test_a_spare_tensor_is_refused_in_shards_too_and_the_advice_works(folder, tmp_path):
    edit_weights(folder, lambda weights: weights | {"v_head.summary.weight": torch.ones(1, 32)})
    with pytest.raises(burnish.BurnishError, match=r"v_head.*save it again"):
        ModelFiles.open(str(folder)).divert_weights(lambda *_: None)
    load(folder, first_format=True)  # A run that began with it goes on.
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "again")
    shutil.copy(tmp_path / "again/model.safetensors", folder)
    load(folder)


def test_the_masks_that_old_releases_saved_are_not_spare_tensors(tmp_path):
    save_tiny_model(tmp_path, "gpt2")
    edit_weights(tmp_path, lambda weights: weights | {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)})
    torch.testing.assert_close(load(tmp_path)(IDS).logits, tiny_network("gpt2")(IDS).logits)


def test_kernels_that_a_config_names_are_not_fetched(tmp_path):
    save_tiny_model(tmp_path, "qwen3_moe")
    edit(tmp_path / "config.json", attn_implementation="nobody/attention", experts_implementation="sonicmoe")
    torch.testing.assert_close(load(tmp_path)(IDS).logits, tiny_network("qwen3_moe")(IDS).logits)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_an_adapter_beside_the_weights_is_part_of_the_model(folder, tmp_path, lora):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_network(), config)
    adapted.save_pretrained(folder)
    expected = adapted(IDS).logits
    assert not torch.allclose(expected, tiny_network()(IDS).logits, atol=0.01)
    torch.testing.assert_close(load(folder)(IDS).logits, expected)
    run = burnish.train(**small_run(str(folder), steps=1, optim={"lr": 1e-4}, lora=lora, out=tmp_path / "run"))
    trained = AutoModelForCausalLM.from_pretrained(run.model)(IDS).logits
    assert 0 < (trained - expected).abs().max() < 0.1 * (trained - tiny_network()(IDS).logits).abs().max()
    if lora:
        base = AutoModelForCausalLM.from_pretrained(run.folder / "adapter/base")
        torch.testing.assert_close(peft.PeftModel.from_pretrained(base, run.folder / "adapter")(IDS).logits, trained)


def test_a_token_with_no_embedding_is_refused_by_name_and_the_advice_works(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<unwritten>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ModelFiles.open(str(folder))  # No text becomes that token.
    with pytest.raises(burnish.BurnishError, match="'<unwritten>'"):
        ModelFiles.open(str(folder), template="<unwritten>" + tokenizer.chat_template)
    tokenizer.add_tokens(["<plan>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(burnish.BurnishError, match=r"no embedding for 1 .*'<plan>'.*resize_token_embeddings"):
        ModelFiles.open(str(folder))
    network = tiny_network()
    network.resize_token_embeddings(len(tokenizer))
    network.save_pretrained(folder)
    assert len(load(folder).lm_head.weight) == VOCABULARY + 2


def test_mistrals_pattern_is_corrected_and_is_saved_so(tmp_path, caplog, monkeypatch):
    """The published pattern keeps "aB" in one piece. transformers looks for it only in a large vocabulary."""
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)  # As it is wherever $CI is set.
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "aB", *(f"z{number}" for number in range(100_000))]
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, [("a", "B")]))
    split = pre_tokenizers.Split(Regex(r"\p{L}+|\P{L}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    transformers.MistralConfig(vocab_size=len(tokens), num_hidden_layers=1).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", transformers_version="4.48.0")
    files = ModelFiles.open(str(tmp_path))
    assert (files.tokenizer.tokenize("aB"), caplog.text) == (["a", "B"], "")
    files.describe(tmp_path / "saved", torch.float32)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").tokenize("aB") == ["a", "B"]
    assert ModelFiles.open(str(tmp_path), first_format=True).tokenizer.tokenize("aB") == ["aB"]


def test_any_other_warning_about_a_tokenizer_is_passed_on(caplog):
    def loader(mistral_format):
        logging.getLogger("transformers.tokenization_utils_tokenizers").warning("Falling back.")
        return mistral_format

    assert load_corrected(loader) is False
    assert "tokenizer: Falling back." in caplog.text


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_every_file_of_the_tokenizer_travels(folder, tmp_path, lora):
    originals = {"tokenizer.model": b"\x00pieces", "tokenizer.model.v3": b"\x01", "merges.txt": b"h e\n"}
    for name, content in originals.items():
        (folder / name).write_bytes(content)
    run = burnish.train(**small_run(str(folder), steps=1, lora=lora, out=tmp_path / "run"))
    assert not command("export", run.folder, tmp_path / "half", "--dtype", "bf16")
    for written in (run.model, tmp_path / "half"):
        assert {name: (written / name).read_bytes() for name in originals} == originals


def test_a_config_with_no_eos_gives_no_stop_token_of_its_own(folder, tmp_path):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", "eos_token_id")
    files = ModelFiles.open(str(folder))
    files.save(files.load_network(CPU), tmp_path / "saved")
    assert files.stop_ids == ModelFiles.open(str(tmp_path / "saved")).stop_ids == {END}
    assert ModelFiles.open(str(folder), first_format=True).stop_ids == {END, 2}


@pytest.mark.parametrize(("original", "length"), [(256, 1024), (None, 1024), (64, 256), (32, 256)])
def test_yarn_raises_the_context(folder, original, length):
    scaling = {"type": "yarn", "factor": 4.0} | ({"original_max_position_embeddings": original} if original else {})
    edit(folder / "config.json", "rope_parameters", rope_scaling=scaling)
    assert ModelFiles.open(str(folder)).context_length == length


def test_a_revision_is_loaded_from_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    for seed, branch in enumerate(["main", "refs/pr/1"]):
        snapshot = Path(save_tiny_model(repository / "snapshots" / (str(seed) * 40), seed=seed))
        (snapshot / "tokenizer.model").write_text(branch)
        (repository / "refs" / branch).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, seed in {"someone/tiny": 0, "someone/tiny@refs/pr/1": 1, f"someone/tiny@{'1' * 40}": 1}.items():
        torch.testing.assert_close(load(name).state_dict(), tiny_network(seed=seed).state_dict())
    named = "someone/tiny@refs/pr/1"
    run = burnish.train(**small_run(named, steps=1, lora={"rank": 2}, out=tmp_path / "run"))
    adapter = peft.PeftConfig.from_pretrained(run.folder / "adapter")
    assert (adapter.base_model_name_or_path, adapter.revision) == ("someone/tiny", "1" * 40)
    assert (run.model / "tokenizer.model").read_text() == "refs/pr/1"


def test_a_wrong_revision_is_not_blamed_on_the_name(monkeypatch):
    def refuse(*_, **__):
        raise RevisionNotFoundError.__new__(RevisionNotFoundError)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with pytest.raises(burnish.BurnishError, match="someone/tiny has no revision v9"):
        ModelFiles.open("someone/tiny@v9")


def test_only_a_name_on_the_hub_has_a_revision(model, tmp_path):
    (tmp_path / "a@b").mkdir()
    assert Source.named(str(tmp_path / "a@b")).revision is None
    with pytest.raises(burnish.BurnishError, match="Remove @v1"):
        Source.named(f"{model}@v1")


def test_windows_is_sent_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    spec = importlib.util.spec_from_file_location("again", burnish.__file__)
    with pytest.raises(ImportError, match="WSL"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_a_private_ray_on_macos_uses_its_loopback_interface(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    spec = importlib.util.spec_from_file_location("again", ray.__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.LOOPBACK["GLOO_SOCKET_IFNAME"] == "lo0"
