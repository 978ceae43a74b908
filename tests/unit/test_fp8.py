"""fp8 rollouts, and the folders in which weights are handed over."""

import json

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

import burnish
from burnish.kernels import fp8
from burnish.models.files import ModelFiles
from burnish.models.setup import write_model
from burnish.store.weights import Stored, WeightStore, buckets, write_weights
from tests.support.tiny import save_tiny_model, tiny_network


def weights_of(network):
    return {name: weight.detach() for name, weight in network.named_parameters()}


def test_each_block_has_its_own_scale_even_a_short_or_an_empty_one():
    weight = torch.zeros(130, 200)
    weight[0, 0], weight[1, 1], weight[129, 0], weight[129, 199] = -896, 35, 0.448, 44.8
    narrow, scale = fp8.quantise(weight, "block")
    assert narrow.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(scale, torch.tensor([[2, 1], [0.001, 0.1]]))
    # 17.5 lies between 16 and 18, which are neighbours in e4m3.
    assert fp8.rounded(weight, "block")[[0, 1, 129, 129], [0, 1, 0, 199]].tolist() == pytest.approx(
        [-896, 36, 0.448, 44.8]
    )
    assert fp8.quantise(weight, "tensor")[1].item() == 2
    assert fp8.rounded(weight, "tensor")[129, 0].item() == 0.4375


@pytest.mark.parametrize("mode", ["tensor", "block"])
def test_the_embedded_sampler_draws_from_rounded_weights_and_the_learner_keeps_its_own(mode, settings, tmp_path):
    run = burnish.train(**settings | {"steps": 1, "sampler": {"fp8": mode}, "optim": {"lr": 0}})
    network, trained = tiny_network(), AutoModelForCausalLM.from_pretrained(run.model)
    torch.testing.assert_close(weights_of(trained), weights_of(network), rtol=0, atol=0)
    for name, weight in network.named_parameters():
        if "_proj" in name:  # no block of this model is larger than one matrix
            scale = weight.abs().max() / 448
            weight.data = (weight / scale).to(torch.float8_e4m3fn).float() * scale
    for call in (episode.calls[0] for episode in run.episodes(1)):
        logits = network(torch.tensor([call.context_ids + call.sampled_ids])).logits[0, len(call.context_ids) - 1 : -1]
        logp = logits.log_softmax(-1)[range(len(call.sampled_ids)), call.sampled_ids]
        assert call.sampler_logp == pytest.approx(logp.tolist(), abs=1e-4)
    assert run.metrics()[0]["drift"] > 0.01


def test_transformers_reads_a_block_scaled_folder_as_the_same_rounded_weights(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    files = ModelFiles.open(save_tiny_model(tmp_path / "model", **sizes))
    weights = weights_of(tiny_network(seed=1, **sizes))
    write_model(files, weights, tmp_path / "fp8", mode="block")
    assert json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    wide = FineGrainedFP8Config(dequantize=True)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", quantization_config=wide, dtype=torch.float32)
    torch.testing.assert_close(weights_of(loaded), dict(fp8.Rounded(weights, "block")))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_a_model_written_a_bucket_at_a_time_has_the_names_and_values_of_a_stock_one(family, tmp_path):
    files, weights = ModelFiles.open(save_tiny_model(tmp_path / "model", family)), weights_of(tiny_network(family, 1))
    write_model(files, weights, tmp_path / "out")
    with safe_open(tmp_path / "model/model.safetensors", "pt") as stock:
        assert sorted(Stored(tmp_path / "out")) == sorted(stock.keys())
    torch.testing.assert_close(weights_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), weights)
    assert ModelFiles.open(str(tmp_path / "out")).fingerprint() == files.fingerprint()


def test_a_shelf_keeps_two_versions(tmp_path):
    weight_store = WeightStore(tmp_path / "shelf", lambda weights, path: write_weights(weights.items(), path))
    assert weight_store.newest() is None
    for version in (8, 9, 10):
        weight_store.put({"w": torch.tensor([version])}, version)
    assert sorted(path.name for path in (tmp_path / "shelf").iterdir()) == ["10", "9"]
    assert (weight_store.newest()[0]["w"].item(), weight_store.newest()[1]) == (10, 10)
    sizes = {"a": 3, "b": 1, "c": 9, "d": 1}
    named = ((name, torch.zeros(size)) for name, size in sizes.items())
    assert [list(bucket) for bucket in buckets(named, 16)] == [["a", "b"], ["c"], ["d"]]
