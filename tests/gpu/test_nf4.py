"""The GPU multiplies by nf4 codes as the twins do, and decodes in graphs without widening a weight."""

from dataclasses import replace

import pytest
import torch

from burnish.core.tree import pack
from burnish.kernels import nf4
from burnish.kernels.cuda import nf4 as forms
from burnish.kernels.cuda import products
from burnish.kernels.nf4 import quantise
from burnish.models.files import ModelFiles
from burnish.models.lora import Adapters
from burnish.models.policy import Policy
from burnish.models.settings import LoraSettings
from burnish.models.setup import load_frozen
from tests.support.adapters import shake
from tests.support.gpu import BF16, FP32, GPU, TARGETS, error_of, saved_model
from tests.support.numeric import engine, requests, sample


@pytest.mark.parametrize(("dtype", "count"), [(BF16, 5), (torch.float16, 70), (FP32, 17)])
def test_the_kernels_match_their_twins(dtype, count):
    torch.manual_seed(0)
    stack, rows = quantise(torch.randn(3, 40, 320), GPU), torch.randn(count, 320).to(GPU, dtype)
    weight, start, tolerance = stack.matrix(1), torch.randn(count, 40).to(GPU), 1e-5 if dtype == FP32 else 6e-3
    assert torch.equal(forms.decode(weight, dtype), nf4.decode.twin(weight, dtype))
    added = [form(rows, weight, start.clone(), FP32) for form in (forms.product, nf4.nf4_product.twin)]
    assert error_of(*added) < 1e-5
    ends = torch.tensor([2, 2, count]).to(GPU, torch.int32)
    assert (
        error_of(forms.grouped_product(rows, stack, ends), nf4.grouped_nf4_product.twin(rows, stack, ends)) < tolerance
    )


@pytest.mark.usefixtures("tuned")
def test_a_model_learns_as_on_its_widened_base_and_decodes_from_the_codes(tmp_path, monkeypatch):
    folder = saved_model(tmp_path, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    files, results = replace(ModelFiles.open(folder), quantises=True), []
    monkeypatch.setattr(products, "MOST_ROWS_BY_CODES", 16)  # So the learner widens, as with a real micro-batch.
    for network in (files.load_network(GPU).requires_grad_(False), load_frozen(files, GPU, BF16)):
        Adapters(files, LoraSettings(rank=2)).attach(network, 0, GPU)
        shake(network)
        policy = Policy(network, BF16)
        (logp := policy(pack(TARGETS)).logp).sum().backward()
        grads = torch.cat([each.grad.flatten() for each in network.parameters() if each.requires_grad])
        (sampler := engine(policy)).warm_up()
        with monkeypatch.context() as patch:
            patch.setattr(products, "widened", lambda weight, _: None if isinstance(weight, nf4.NF4) else weight)
            (call,) = sample(sampler, requests([[8, 9]], max_tokens=3))
        results.append((logp, grads, call.sampler_logp))
    assert max(map(error_of, *results)) < 0.02
