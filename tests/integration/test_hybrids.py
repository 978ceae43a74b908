"""Models that mix attention with recurrent layers and experts."""

import pytest
import torch
from safetensors.torch import load_file

import burnish
from burnish.core.targets import sampled_targets
from burnish.core.tree import pack
from burnish.models.policy import Policy
from tests.support.numeric import disagreement, flat_gradient
from tests.support.ranks import uneven_groups
from tests.support.runs import command, outcome, small_run, train_until
from tests.support.tiny import HYBRIDS, tiny_network, tiny_tokenizer


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_gradient_is_the_stock_one_with_activation_checkpointing(family):
    policy, stock = Policy(tiny_network(family)), tiny_network(family)
    targets = sampled_targets(uneven_groups([2])[0].episodes)
    policy(pack(targets), recompute=True).logp.sum().backward()
    for call in targets.calls:
        logits = stock(torch.tensor([call.context_ids + call.sampled_ids[:-1]]), use_cache=False).logits[0]
        count = len(call.sampled_ids)
        logits[-count:].log_softmax(-1)[range(count), call.sampled_ids].sum().backward()
    assert (flat_gradient(policy.network) - flat_gradient(stock)).norm() < 1e-4 * flat_gradient(stock).norm()
    assert (policy.tier.name == "fast") == (family == "qwen3_5_moe_text"), policy.tier_reason
    assert family == "zamba2" or "without a cache" not in policy.tier_reason  # its stock decoding skips a clamp


@pytest.mark.slow
@pytest.mark.parametrize(("family", "balance"), [("qwen3_next", 0.1), ("nemotron_h", 0)])
def test_a_hybrid_is_sampled_resumed_and_exported(tmp_path, family, balance):
    network, base = tiny_network(family), tmp_path / "base"
    biases = [buffer.normal_() for name, buffer in network.named_buffers() if name.endswith("correction_bias")]
    network.save_pretrained(base)
    tiny_tokenizer().save_pretrained(base)
    settings = small_run(str(base), steps=2, eval={}, experts={"balance": balance})
    run = burnish.train(**settings, out=tmp_path / "unbroken")
    train_until(1, **settings, out=tmp_path / "broken")
    assert command("export", tmp_path / "broken", tmp_path / "fp32") == 0
    assert command("export", tmp_path / "broken", tmp_path / "bf16", "--dtype", "bf16") == 0
    assert command("resume", tmp_path / "broken") == 0
    assert outcome(tmp_path / "broken") == outcome(run.folder)
    assert max(row["drift"] for row in run.metrics()) < 1e-5
    episodes = run.episodes(2)  # sampled from the weights of step 1
    assert disagreement(tmp_path / "fp32", episodes) < 1e-4 < 1e-2 < disagreement(base, episodes)
    exported = load_file(tmp_path / "bf16/model.safetensors")
    assert exported.keys() == load_file(base / "model.safetensors").keys()
    kept = [tensor for name, tensor in exported.items() if name.endswith("correction_bias")]
    torch.testing.assert_close(kept, biases, rtol=0, atol=0)
    assert exported["lm_head.weight"].dtype == torch.bfloat16
