"""On the tuned path, every kind of model gives the numbers of stock transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from burnish.core.records import Episode
from burnish.core.targets import sampled_targets
from burnish.core.tree import pack
from burnish.kernels import offload
from burnish.kernels.linear import adapter_weights
from burnish.models.experts import GroupedExperts
from burnish.models.files import ModelFiles
from burnish.models.footprint import Footprint
from burnish.models.lora import without_adapters
from burnish.models.rungs import Rung
from tests.support.adapters import by_peft, shake
from tests.support.gpu import (
    BF16,
    FP32,
    GPU,
    PROMPT,
    TARGETS,
    error_of,
    network_of,
    policy_of,
    saved_model,
    strict_only,
)
from tests.support.methods import configure
from tests.support.numeric import change_device, engine, gradient, requests, sample, stock_logp
from tests.support.sampling import following
from tests.support.wiring import load_policy, write_adapter

pytestmark = pytest.mark.usefixtures("tuned")
TOLERANCE = {FP32: 1e-4, BF16: 0.04}  # A random model of this scale is far more sensitive than a trained one.


def assert_like_stock(policy, stock):
    weights = torch.linspace(-1, 2, len(TARGETS.call))
    ours, expected = policy(pack(TARGETS)).logp, torch.cat([stock_logp(stock, call) for call in TARGETS.calls])
    (ours @ weights.to(GPU) + (expected @ weights).to(GPU)).backward()
    assert error_of(ours, expected) < TOLERANCE[policy.dtype] / 4
    sampler = engine(policy)
    calls = sample(sampler, requests([PROMPT[:30], [8]], max_tokens=4))
    calls += sample(sampler, following(calls[0]))[:1]
    sampled = np.concatenate([call.sampler_logp for call in calls])
    assert error_of(sampled, torch.cat([stock_logp(stock, call) for call in calls])) < TOLERANCE[policy.dtype] / 4


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, BF16) for family in ("qwen3", "qwen2", "gemma2", "gpt_oss", "phi", "lfm2")),
        *((family, FP32) for family in ("llama", "qwen3_moe")),
    ],
)
def test_trees_decoding_and_extending_match_stock(family, dtype):
    policy, stock = policy_of(family, dtype), network_of(family)
    assert_like_stock(policy, stock)
    assert error_of(gradient(policy.network), gradient(stock)) < TOLERANCE[dtype] * (1 + 2 * (family == "gpt_oss"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next", "nemotron_h"])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_grouped_experts_match_the_stock_ones(family, dtype):
    """With the same routing, which a rounding could flip: gated or not, with biases or not, stored either way round."""
    results = []
    for network in (policy_of(family, dtype).network, network_of(family).to(GPU)):
        experts = next(module for module in network.modules() if GroupedExperts.suits(module))
        torch.manual_seed(0)
        for name, weight in experts.named_parameters():
            weight.data = weight.data + 0.1 * torch.randn(weight.shape).to(GPU) * name.endswith("bias")
        hidden, shares = torch.randn(9, 32).to(GPU).requires_grad_(), torch.rand(9, 2).to(GPU).requires_grad_()
        for _ in range(2):
            output = experts(hidden, torch.rand(9, 3).argsort(1)[:, :2].to(GPU), shares)
            output.backward(torch.randn(9, 32).to(GPU))
        results.append([output, hidden.grad, shares.grad, *(weight.grad for weight in experts.parameters())])
        assert isinstance(experts, GroupedExperts) == (len(results) == 1)
    assert max(map(error_of, *results)) < (1e-5 if dtype == FP32 else 0.015)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_adapters_match_peft_and_the_frozen_base_is_held_once(tmp_path, family):
    folder = saved_model(tmp_path / "model", family)
    config = configure(model=folder, device="cuda", precision="bf16", lora={"rank": 4, "alpha": 8})
    files = ModelFiles.open(folder)
    policy = load_policy(files, config)
    shake(policy.network)
    write_adapter(files, config, policy.weights(), tmp_path / "adapter")
    theirs = by_peft(network_of(family), tmp_path / "adapter").cpu()
    assert_like_stock(policy, theirs)
    ours = [policy.network.get_parameter(name).grad.flatten() for name in adapter_weights(policy.network)]
    wanted = [weight.grad.flatten() for weight in theirs.parameters() if weight.requires_grad]
    assert error_of(torch.cat(ours), torch.cat(wanted)) < TOLERANCE[BF16]
    with torch.no_grad():
        base = torch.cat([stock_logp(network_of(family), call) for call in TARGETS.calls])
        assert error_of(without_adapters(policy)(pack(TARGETS)).logp, base) < TOLERANCE[BF16] / 4
    if family == "qwen3":
        frozen = [weight for weight in policy.parameters() if not weight.requires_grad and weight.ndim > 1]
        held = {weight.untyped_storage().data_ptr() for weight in frozen}
        copies = [copy.tensor for key, copy in policy._mode.copies._copies.items() if key[-1] not in ("down", "up")]
        assert {weight.dtype for weight in frozen} == {BF16}
        assert len(copies) == 4 and all(copy.untyped_storage().data_ptr() in held for copy in copies)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_of_experts_the_embedding_and_the_head_match_peft_after_an_update(tmp_path):
    # With every expert chosen, no rounding flips one.
    shape = {"num_experts": 2, "moe_intermediate_size": 24, "num_hidden_layers": 1}
    folder = saved_model(tmp_path / "model", "qwen3_moe", **shape)
    lora = {"rank": 8, "alpha": 12, "targets": ["experts.gate_up_proj", "down_proj", "embed_tokens", "lm_head"]}
    config, files = configure(model=folder, device="cuda", precision="bf16", lora=lora), ModelFiles.open(folder)
    sampler = engine(policy := load_policy(files, config))
    sample(sampler, requests([[8]], max_tokens=3))  # Its graph is captured while the adapters change nothing.
    shake(policy.network)
    sampler.update_weights(policy.weights(), 1)
    write_adapter(files, config, policy.weights(), tmp_path / "adapter")
    theirs = by_peft(network_of("qwen3_moe", **shape), tmp_path / "adapter").cpu()
    (call,) = sample(sampler, requests([[8]], max_tokens=3))
    ours, expected = policy(pack(sampled_targets([Episode({}, 0, calls=[call])]))).logp, stock_logp(theirs, call)
    assert max(error_of(each, expected) for each in (ours, np.array(call.sampler_logp))) < TOLERANCE[BF16] / 4
    (ours.sum() + expected.sum().to(GPU)).backward()
    write_adapter(files, config, {x: policy.network.get_parameter(x).grad for x in policy.weights()}, tmp_path / "grad")
    learnt = load_file(tmp_path / "grad" / "adapter_model.safetensors")
    wanted = {name.replace(".default", ""): x.grad for name, x in theirs.named_parameters() if x.requires_grad}
    assert len(wanted) == 8 and max(error_of(learnt[name], wanted[name]) for name in wanted) < 2 * TOLERANCE[BF16]


def test_recomputation_gives_the_same_bits():
    policy, gradients = policy_of(), []
    for recompute in (False, True):
        policy(pack(TARGETS), recompute=recompute).logp.sum().backward()
        gradients.append(gradient(policy.network))
    assert torch.equal(*gradients)


@strict_only
def test_offloading_gives_the_same_bits_and_leaves_nothing_on_the_host(monkeypatch):
    from strict_cuda import card, memory

    monkeypatch.setattr(offload, "BLOCK_BYTES", 4096)  # A layer's input takes several blocks, and a part of one.
    change_device(monkeypatch, "cuda", saturating_tokens=80)
    policy, batch, gradients, held = policy_of(), pack(TARGETS), [], []
    for rung in (Rung.SLICE, Rung.OFFLOAD):
        card.counts.clear()
        before, scores = memory.used.value, policy.hidden_and_scores(batch, rung)[1]
        held.append((memory.used.value - before, memory.pinned.value))
        scores.logp.sum().backward()
        assert memory.pinned.value == 0
        gradients.append(gradient(policy.network).cpu())
        del scores
    inputs, host = 2 * 4 * 32 * len(batch.tree.ids), Footprint.measured(policy).bytes(len(batch.tree.ids), rung).host
    assert held[0][0] - held[1][0] >= inputs and held[0][1] == 0 and inputs <= held[1][1] <= host
    assert card.counts["overlapped copies"] == 2 * host // 4096
    policy(batch).logp.sum().backward()
    assert torch.equal(*gradients) and error_of(gradients[0], gradient(policy.network)) < 1e-2


def test_a_temperature_and_a_truncation_are_the_learners_too():
    policy = policy_of()
    calls = sample(engine(policy), requests([PROMPT[:9]], 2, max_tokens=4, temperature=0.7, top_k=20, top_p=0.9))
    targets = sampled_targets([Episode({}, 0, calls=calls)])
    assert np.abs(policy(pack(targets)).logp.detach().cpu().numpy() - targets.sampler_logp).mean() < 0.02
