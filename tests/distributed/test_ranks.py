"""Ranks on real Ray and gloo: every layout gives one process's gradient, resumes any other, and fails cleanly."""

import asyncio
import gc
import os
import re
import signal
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import AutoModelForCausalLM

import burnish
from burnish import BurnishError
from burnish.cluster import learners
from burnish.cluster import transfer as cluster_transfer
from burnish.cluster.ray import Cluster
from burnish.cluster.relay import Relay
from burnish.cluster.rollouts import Replica
from burnish.core.errors import Interrupted, LearnerDied
from burnish.core.records import Group, Request, Sampling
from burnish.core.targets import sampled_targets
from burnish.core.tree import pack
from burnish.data.examples import ExampleShaper
from burnish.data.tasks import Row
from burnish.kernels import cpu
from burnish.kernels.cpu import native
from burnish.kernels.device import bytes_in_use
from burnish.language import plan
from burnish.language.memory import WORKING_BYTES
from burnish.language.model import open_files, open_renderer
from burnish.language.screening import open_transcriber
from burnish.language.supervised import credit_of
from burnish.language.workers import open_pool, spawn_learner
from burnish.learner.microbatch import deal
from burnish.models.files import ModelFiles
from burnish.models.settings import LoraSettings
from burnish.models.setup import ModelLoader
from burnish.parallel.fsdp import Sharded
from burnish.runtime.threads import Compute, Stop
from burnish.samplers import links, sending
from burnish.samplers.pool import Pool
from burnish.store.checkpoints import Checkpoints
from tests.support import base_models, supervised
from tests.support.adapters import EVERYWHERE, shake
from tests.support.clusters import cluster  # noqa: F401
from tests.support.engine_rigs import assert_exact
from tests.support.engines import Sglang
from tests.support.methods import FROM_REWARDS
from tests.support.ranks import Reused, alone, config_of, gradients, on_ranks, rank_gradients, targets_of, uneven_groups
from tests.support.replicas import Pretended, as_in_bf16, embedded_replicas, meeting_in
from tests.support.runs import command, saved_state, small_run
from tests.support.tiny import save_tiny_model, tiny_network, tiny_tokenizer
from tests.support.tiny_vision import context, picture, save_tiny_vision_model
from tests.support.trainers import assert_identical
from tests.support.videos import assert_same_on_two_ranks
from tests.support.wiring import build_loss, check_memory, plan_of, samplers_of

TWO, SPLIT, BOTH = {"learners": 2}, {"tensor_parallel": 2}, {"learners": 2, "tensor_parallel": 2}
RECOMPUTE = {"learner": {"token_budget": 40, "recompute": True}}
KL = {"loss": {"kl": {"coef": 0.1}, "entropy_coef": 0.1, "aggregation": "sequence_mean"}}
KEPT = {"loss": {"kl_mask_threshold": 1.0, "denominator": "kept"}}
ODD = {"intermediate_size": 46, "vocab_size": 267}  # no rank's part divides evenly
MANY_EXPERTS = {"num_experts": 16}  # a rank with nothing to train routes to four at most
STEADY = {"lr": 1e-2, "eps": 1e-3}  # with a tiny eps, Adam turns rounding errors into whole steps
CASES = {
    "two: tied, with a reference": ("llama", TWO | KL),
    "two: untied, recomputed, a shared critic": ("qwen3", TWO | RECOMPUTE | {"method": "ppo"}),
    "two: experts, offloaded": ("qwen3_moe", TWO | KEPT | {"offload": True}),
    "two: sinks, a constant divisor": ("gpt_oss", TWO | {"loss": {"aggregation": "constant"}}),
    "two: a hybrid": ("qwen3_next", TWO | KL),
    "two: general critic, recomputed": ("gpt2", TWO | RECOMPUTE | {"method": "ppo", "critic": "lfm2"}),
    "two: balanced experts, recomputed": ("qwen3_moe", TWO | RECOMPUTE | {"experts": {"balance": 1.0}}),
    "two: balanced experts, general tier": ("jamba", TWO | {"experts": {"balance": 1.0}}),
    "two: distilled, recomputed, from a general teacher": (
        "llama",
        TWO | RECOMPUTE | {"method": "distill", "teacher": "lfm2"},
    ),
    "both: distilled": ("qwen3", BOTH | {"method": "distill", "teacher": "llama", "distill": {"top_k": 8}}),
    "split: tied": ("llama", SPLIT),
    "split: stock layers with biases, plain torch": ("phi", SPLIT | KEPT | {"kernels": "torch"}),
    "both: norms on heads, with a reference": ("qwen3", BOTH | KL | RECOMPUTE),
    "both: biases, a critic, offloaded": ("qwen2", BOTH | {"method": "ppo", "offload": True}),
    "both: soft caps": ("gemma2", BOTH),
    "both: general tier": ("olmo_hybrid", BOTH),
}
LORA_CASES = {
    "two: with a reference, offloaded": ("llama", TWO | KL | {"offload": True}),
    "two: a bf16 base, a critic": ("qwen3", TWO | {"precision": "bf16", "method": "ppo", "critic": "gpt2"}),
    "two: an nf4 base, with a reference": ("qwen3_moe", TWO | KL | {"lora": {"rank": 3, "base": "nf4"}}),
    "both: split and whole layers, recomputed": ("qwen3_5_text", BOTH | RECOMPUTE),
    "split: tuned layers with biases": ("qwen2", SPLIT | KL),
    "both: experts, embedding and head": (
        "qwen3_moe",
        BOTH | KL | {"lora": {"rank": 3, "targets": EVERYWHERE}},
    ),
}


@pytest.fixture(scope="module")
def spawn(cluster):  # noqa: F811
    reused = Reused(cluster.spawn)
    reused.start(4)
    return reused


@pytest.fixture(autouse=True)
def _native(library):
    with cpu.using(library):
        yield


def with_companions(settings, folder):
    if "critic" in settings:
        return settings | {"critic": {"model": save_tiny_model(folder / "critic", settings["critic"])}}
    if "teacher" in settings:
        return settings | {"teacher": save_tiny_model(folder / "teacher", settings["teacher"], seed=1)}
    return settings


def assert_same_gradient(spawn, learner, targets, tolerance=1e-4):
    metrics, expected = gradients(learner, targets)
    for their_metrics, theirs in spawn.on_each(rank_gradients, targets):
        assert their_metrics == pytest.approx(metrics, rel=tolerance, abs=1e-6)
        assert theirs.keys() == expected.keys()
        for name, tensor in expected.items():
            assert (theirs[name] - tensor).norm() <= tolerance * tensor.norm(), name
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("case", CASES)
def test_every_gradient_matches_one_process(spawn, tmp_path, case):
    family, settings = CASES[case]
    settings = with_companions(settings, tmp_path)
    shape = ODD if "tensor_parallel" in settings else MANY_EXPERTS if family == "qwen3_moe" else {}
    model = save_tiny_model(tmp_path / "model", family, **shape)
    config = config_of(model, tmp_path / "run", **settings)
    proxy, (learner, run) = on_ranks(config, spawn), alone(config)
    targets, theirs = targets_of(config, learner, run), targets_of(config, proxy)
    for column in ("reference_logp", "value"):
        if getattr(targets, column) is not None:
            np.testing.assert_allclose(getattr(theirs, column), getattr(targets, column), atol=1e-4)
    assert_same_gradient(spawn, learner, targets)
    assert_same_gradient(spawn, learner, targets.select(targets.episode_rows()[2]))  # one rank has nothing
    weights = proxy.weights()
    assert list(weights) == list(learner.weights())
    assert all(weights[name].equal(weight) for name, weight in learner.weights().items())


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
@pytest.mark.long
def test_a_video_model_has_the_same_gradient_on_one_rank_and_two(spawn, tmp_path, lora):
    assert_same_on_two_ranks(spawn, tmp_path, lora)


def steps_on_rows(config, learner, run, rows):
    """Take two steps on some rows, with the credit of a run, and return their metrics and the weights."""
    files = open_files(config)
    transcribe = open_transcriber(config, files, open_renderer(files, config.chat))
    shape = ExampleShaper(config.data, config.traits.rows, margins=config.traits.classifier)
    groups = [Group(at, [transcribe(Row(at, shape(row), ""))]) for at, row in enumerate(rows)]
    credit = credit_of(config, files, learner.score)
    metrics = [run(learner.step(run(credit(groups)))) for _ in range(2)]
    return metrics, {name: weight.clone() for name, weight in learner.weights().items()}


def test_plain_text_and_each_preference_method_learn_alike_on_one_rank_and_two(spawn, model, tmp_path):
    rows = supervised.ROWS | {"sft": [{"text": f"It was {word}."} for word in supervised.WORDS]}
    cases = [(method, TWO) for method in ("sft", "kto", "orpo", "simpo", "reward_model")]
    for method, settings in [*cases, ("reward_model", TWO | {"lora": {"rank": 2}})]:
        config = config_of(model, tmp_path, method=method, optim=STEADY, **settings)
        metrics, weights = steps_on_rows(config, *alone(config), rows[method])
        their_metrics, theirs = steps_on_rows(config, on_ranks(config, spawn), asyncio.run, rows[method])
        assert their_metrics == [pytest.approx(each, rel=1e-4, abs=1e-5) for each in metrics], method
        torch.testing.assert_close(theirs, weights, rtol=0, atol=1e-5)
        assert metrics[1]["loss"] != metrics[0]["loss"]
        assert metrics[1].get("kl", 1) > 0


def use_loss(rank, config):
    getattr(rank, "_learner", rank)._loss = build_loss(config)


def test_every_loss_has_the_gradient_of_one_process(spawn, model, tmp_path):
    config = config_of(model, tmp_path, **TWO)
    _, (learner, run) = on_ranks(config, spawn), alone(config)
    sampled = targets_of(config, learner, run)
    sampled = replace(sampled, teacher_logp=sampled.sampler_logp + 1, reference_logp=sampled.sampler_logp - 1)
    presets = (config_of(model, tmp_path, method=method) for method in FROM_REWARDS)
    distinct = {(each.loss.objective, each.loss.aggregation): each for each in presets if not each.has_critic}
    others = {"method": "sft"}, {"method": "dpo"}, {"teacher": model, "loss": {"teacher_tau": 1}}
    for each in (*distinct.values(), *(config_of(model, tmp_path, **settings) for settings in others)):
        use_loss(learner, each)
        spawn.on_each(use_loss, each)
        assert_same_gradient(spawn, learner, supervised.written_targets_of(each.method) if each.supervised else sampled)


def shake_adapters(rank):
    for model in getattr(rank, "_learner", rank)._models.trained:
        shake(model.network)


@pytest.mark.parametrize("case", LORA_CASES)
def test_adapters_start_alike_and_get_the_gradient_of_one_process(spawn, tmp_path, case):
    family, settings = LORA_CASES[case]
    settings = {"lora": {"rank": 3}} | with_companions(settings, tmp_path)
    config = config_of(save_tiny_model(tmp_path / "model", family), tmp_path / "run", **settings)
    proxy, (learner, run) = on_ranks(config, spawn), alone(config)
    assert all(".lora_" in name for name in proxy.weights())
    torch.testing.assert_close(dict(proxy.weights()), learner.weights(), rtol=0, atol=0)
    shake_adapters(learner)
    spawn.on_each(shake_adapters)
    targets, theirs = targets_of(config, learner, run), targets_of(config, proxy)
    if targets.reference_logp is not None:
        np.testing.assert_allclose(theirs.reference_logp, targets.reference_logp, atol=1e-4)
    tolerance = 0.05 if "precision" in settings else 1e-4
    assert_same_gradient(spawn, learner, targets, tolerance)
    assert_same_gradient(spawn, learner, targets.select(targets.episode_rows()[2]), tolerance)  # one rank has nothing
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    checkpoints.save(1, {"learner": proxy.state_dict()})
    for weight in learner.weights().values():
        weight.zero_()
    checkpoints.restore(1, {"learner": learner})
    torch.testing.assert_close(dict(proxy.weights()), learner.weights(), rtol=0, atol=0)


def kept_for_backward(rank, targets):
    """The shapes of the tensors that still have memory after a forward pass."""
    policy, saved = rank._learner._policy, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        policy(pack(targets))
    policy.scope.release()
    return [tuple(tensor.shape) for tensor in saved if tensor.untyped_storage().nbytes()]


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_bf16_is_close_and_keeps_no_copy_of_a_gathered_weight(spawn, model, tmp_path, kernels):
    config = config_of(model, tmp_path, **TWO, precision="bf16", kernels=kernels, loss={"objective": "logp"})
    proxy, (learner, _) = on_ranks(config, spawn), alone(config)
    targets = targets_of(config, proxy)
    assert_same_gradient(spawn, learner, targets, tolerance=5e-3 if kernels == "native" else 0.1)
    for shapes in spawn.on_each(kept_for_backward, targets):
        assert shapes and not {(48, 32), (32, 48)} & set(shapes)


def gathered_types(rank, targets):
    """The type of each weight while its layer runs, the type that it is held in, and that of its gradient."""
    network, seen = rank._learner._policy.network, {}
    layer = network.model.layers[0]
    hook = layer.register_forward_pre_hook(lambda *_: seen.update({n: x.dtype for n, x in layer.named_parameters()}))
    rank_gradients(rank, targets)
    hook.remove()
    return {name: (seen[name], weight.dtype, weight.grad.dtype) for name, weight in layer.named_parameters()}


@pytest.mark.parametrize(("family", "layout"), [("qwen2", SPLIT), ("qwen3", BOTH), ("gemma2", TWO | {"offload": True})])
def test_ranks_gather_matrices_in_bf16_and_sum_in_fp32(spawn, tmp_path, family, layout):
    model = save_tiny_model(tmp_path / "model", family)
    config = config_of(model, tmp_path, **layout, precision="bf16", loss={"objective": "logp"})
    proxy, (learner, _) = on_ranks(config, spawn), alone(config)
    targets = targets_of(config, proxy)
    # A split layer sums in another order, which flips some roundings.
    assert_same_gradient(spawn, learner, targets, tolerance=0.05 if "tensor_parallel" in layout else 5e-3)
    for types in spawn.on_each(gathered_types, targets):
        for name, (gathered, held, summed) in types.items():
            assert gathered == (torch.bfloat16 if name.endswith("proj.weight") else torch.float32), name
            assert held == summed == torch.float32


def leave_a_matrix_unused(rank):
    layer = getattr(rank, "_learner", rank)._policy.network.model.layers[1]
    layer.mlp.forward = lambda hidden: 0 * hidden


def test_ranks_agree_on_a_loss_scale_after_an_overflow_and_keep_it_in_their_state(spawn, model, tmp_path):
    """No plan gives a CPU fp16, but its plain kernels can multiply in it."""
    config = config_of(model, tmp_path, kernels="torch", **TWO)
    learner, run = alone(config)
    targets = targets_of(config, learner, run)
    wanted, expected = gradients(learner, targets)
    ranks = spawn_learner(config, replace(plan_of(config), precision="fp16"), spawn, tmp_path, Stop())
    ranks.load_state_dict({"steps": 0, "loss_scale": [2.0**32, 12.0]})
    (first, ours), (second, _) = spawn.on_each(rank_gradients, targets)
    assert first == second and first["loss_scale"] < 2**24
    assert first["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=2e-3)
    for name, tensor in expected.items():  # Gathered in bf16, the weights would put this ten times as far off.
        assert (ours[name] / first["loss_scale"] - tensor).norm() <= 5e-3 * tensor.norm(), name
    used = asyncio.run(ranks.step(targets))["loss_scale"]
    assert ranks.state_dict()["loss_scale"][0] / used in (0.5, 1, 2)


def test_a_matrix_that_no_pass_uses_gets_a_zero_gradient_in_bf16(spawn, model, tmp_path):
    config = config_of(model, tmp_path, **TWO, precision="bf16", loss={"objective": "logp"})
    proxy, (learner, _) = on_ranks(config, spawn), alone(config)
    leave_a_matrix_unused(learner)
    spawn.on_each(leave_a_matrix_unused)
    assert_same_gradient(spawn, learner, targets_of(config, proxy), tolerance=5e-3)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("budget", [300, 10_000])
def test_ranks_get_each_episode_once_and_about_equal_tokens(ranks, budget):
    targets = sampled_targets([episode for group in uneven_groups([7, 30, 2, 11] * 6) for episode in group.episodes])
    rounds = deal(targets, budget, True, ranks)
    rows = np.concatenate([rows for pieces in rounds for rows, _ in pieces])
    assert sorted(rows) == list(range(len(targets.call)))
    assert sum(len(np.unique(targets.episode[rows])) for pieces in rounds for rows, _ in pieces) == 300
    tokens = np.array([[tokens for _, tokens in pieces] for pieces in rounds])
    assert tokens.shape[1] == ranks and tokens.max() <= budget
    assert tokens.max(1).sum() < 1.1 * tokens.sum() / ranks  # each round lasts as long as its longest


def test_what_cannot_be_split_is_refused_before_any_process_starts(model, tmp_path):
    with pytest.raises(BurnishError, match="4, which does not divide num_key_value_heads = 2"):
        check_memory(config_of(model, tmp_path, tensor_parallel=4), ModelFiles.open(model), {})
    with pytest.raises(BurnishError, match="no plan that splits the layers of a gpt2 model"):
        teacher = ModelFiles.open(save_tiny_model(tmp_path / "gpt2", "gpt2"))
        check_memory(config_of(model, tmp_path, **SPLIT), ModelFiles.open(model), {"teacher": teacher})


def test_the_memory_check_counts_the_ranks_on_one_machine(model, tmp_path, monkeypatch):
    files, config = ModelFiles.open(model), config_of(model, tmp_path, learners=4)
    monkeypatch.setattr(plan, "free_memory", lambda _: WORKING_BYTES + 5 * files.count_parameters())
    check_memory(config, files, {}, neighbours=1)
    with pytest.raises(BurnishError, match="50% of its fp32 weights"):
        check_memory(config, files, {}, neighbours=2)


def most_held_while_loading(rank, model):
    """As a share of the model in fp32."""
    mesh, files, held = rank._learner._mesh, ModelFiles.open(model), []

    def look():
        held.append(bytes_in_use())

    gc.collect()  # or what earlier cases left would be freed during the load, and hide some of it
    look()
    Sharded(files, mesh.device_mesh, mesh.world, False, look, torch.float32)
    return (max(held) - held[0]) / (4 * files.count_parameters())


def test_no_rank_holds_the_whole_model_while_loading(spawn, model, tmp_path):
    on_ranks(config_of(model, tmp_path, **TWO), spawn)
    shape = {"num_hidden_layers": 12, "hidden_size": 256, "moe_intermediate_size": 256}
    tiny_network("qwen3_moe", **shape).bfloat16().save_pretrained(tmp_path / "large")
    tiny_tokenizer().save_pretrained(tmp_path / "large")
    for share in spawn.on_each(most_held_while_loading, str(tmp_path / "large")):
        assert 0.5 < share < 0.75


def test_a_checkpoint_goes_on_in_any_layout(spawn, tmp_path, monkeypatch):
    monkeypatch.setattr(learners, "BUCKET_BYTES", 20_000)
    model = save_tiny_model(tmp_path / "model", "qwen3", **ODD)
    settings = {"method": "ppo", "optim": STEADY | {"minibatches": 2, "warmup_steps": 4}, "loss": {"kl": {"coef": 0.1}}}
    config = config_of(model, tmp_path, **settings)
    (unbroken, run_unbroken), checkpoints = alone(config), Checkpoints(tmp_path / "checkpoints")
    for step, layout in enumerate([TWO, None, BOTH, TWO]):
        learner, run = (
            (on_ranks(config_of(model, tmp_path, **layout, **settings), spawn), asyncio.run)
            if layout
            else alone(config)
        )
        if step:
            checkpoints.restore(step, {"learner": learner})
            checkpoints.save(99, {"learner": learner.state_dict()})
            assert saved_state(tmp_path, 99) == saved_state(tmp_path, step)
        expected = run_unbroken(unbroken.step(targets_of(config, unbroken, run_unbroken)))
        assert run(learner.step(targets_of(config, learner, run))) == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert learner.updates == 2
        checkpoints.save(step + 1, {"learner": learner.state_dict()})
    torch.testing.assert_close(dict(learner.weights()), unbroken.weights(), rtol=0, atol=1e-5)
    assert len(list((tmp_path / "checkpoints" / "step-000003").rglob("rank*.safetensors"))) == 4


def update_by_a_fixed_gradient(rank, seed):
    (optimiser,) = getattr(rank, "_learner", rank)._optimisers.values()
    for slot in optimiser._slots.values():
        weight, grad = slot.weight, torch.randn(slot.weight.shape, generator=torch.Generator().manual_seed(seed))
        if isinstance(weight, DTensor):
            grad = distribute_tensor(grad, weight.device_mesh, weight.placements, src_data_rank=None)
        weight.grad = grad
    with cpu.using(native.build()):
        optimiser.update(0.01)


def test_packed_moments_have_the_same_bits_in_any_layout(spawn, tmp_path):
    model, optim = save_tiny_model(tmp_path / "model", "qwen3", **ODD), {"moments": "8bit"}
    (unbroken, _), checkpoints = alone(config_of(model, tmp_path, optim=optim)), Checkpoints(tmp_path / "checkpoints")
    for step, layout in enumerate([BOTH, TWO | {"offload": True}], 1):
        proxy = on_ranks(config_of(model, tmp_path, **layout, optim=optim), spawn)
        if step > 1:
            checkpoints.restore(step - 1, {"learner": proxy})
        spawn.on_each(update_by_a_fixed_gradient, step)
        checkpoints.save(step, {"learner": proxy.state_dict()})
        update_by_a_fixed_gradient(unbroken, step)
    checkpoints.save(99, {"learner": unbroken.state_dict()})
    ours, expected = saved_state(tmp_path, 2), saved_state(tmp_path, 99)
    matrices = [name for name in ours if name.endswith(("proj.weight", "embed_tokens.weight", "lm_head.weight"))]
    assert "learner/moments/model.layers.0.mlp.down_proj.weight" in matrices
    assert [name for name in matrices if ours[name] != expected[name]] == []
    with pytest.raises(BurnishError, match=r"optim\.offload.*cluster\.offload"):
        check_memory(config := config_of(model, tmp_path, **TWO, optim={"offload": True}), open_files(config), {})


def patch_rank(rank, values):
    """Replace some modules' attributes until the next rank moves in."""
    patch = rank._stack.enter_context(pytest.MonkeyPatch.context())
    for name, value in values.items():
        patch.setattr(name, value)


def patch_all(spawn, monkeypatch, values):
    spawn.on_each(patch_rank, values)
    for name, value in values.items():
        monkeypatch.setattr(name, value)


def test_each_rank_sends_its_own_pieces_to_replicas_and_little_is_held_on_the_way(spawn, tmp_path, monkeypatch):
    shape = ODD | {"hidden_size": 256, "intermediate_size": 1022, "num_hidden_layers": 4}
    models = [save_tiny_model(tmp_path / str(seed), "qwen3", seed=seed, **shape) for seed in (0, 1)]
    proxy = on_ranks(config_of(models[1], tmp_path, **BOTH, precision="bf16"), spawn)
    weights = tiny_network("qwen3", 1, **shape).state_dict()
    patch_all(spawn, monkeypatch, {"burnish.parallel.pieces.MESSAGE_BYTES": 2**17})
    monkeypatch.setattr(learners._RankWeights, "__getitem__", None)
    for transfer in ("broadcast", "disk"):
        layout = {"cluster": BOTH | {"samplers": 2}, "sampler": {"transfer": transfer}}
        setup = samplers_of(config_of(models[0], tmp_path, precision="bf16", **layout), ModelFiles.open(models[0]))
        with ExitStack() as stack, monkeypatch.context() as patch:
            pool, remotes = embedded_replicas(setup, 2, tmp_path / "handover", compute := Compute(), stack)
            gc.collect()
            held, copy = [bytes_in_use()], cluster_transfer._copy
            patch.setattr(
                cluster_transfer,
                "_copy",
                lambda *both, held=held, copy=copy: (copy(*both), held.append(bytes_in_use())),
            )
            compute.run(asyncio.wait_for(pool.update_weights(proxy.weights(), 1), 120))
            files = {path.name[:5] for path in tmp_path.glob("handover/pieces-*/*")}
        assert files == ({f"rank{rank}" for rank in range(4)} if transfer == "disk" else set())
        assert max(held) - held[0] < setup.files.count_parameters()  # half the model, with both replicas in here
        for remote in remotes:
            assert_identical(remote.weights(), as_in_bf16(weights, transfer))


def write_as_stages(rank, folder):
    """Write a model as if a pair of ranks held each layer, with its experts split between them by another mesh."""
    stage = dist.get_rank() // 2
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "experts"))["experts"]
    weights = {
        name: distribute_tensor(weight, mesh, [Shard(0 if "gate_up" in name else 2)], src_data_rank=None)
        if ".experts." in name
        else weight
        for name, weight in tiny_network("qwen3_moe").state_dict().items()
        if bool(re.search(r"layers\.1|model\.norm|lm_head", name)) == stage
    }
    written, write = [], sending.write_shard
    patch_rank(rank, {"burnish.samplers.sending.write_shard": lambda *given: written.append(1) or write(*given)})
    sender = sending.Sender(rank._sender._files, ModelLoader(rank._sender._plan, LoraSettings()), rank._sender._mesh)
    sender.export(weights, folder)
    return len(written)


def test_all_ranks_write_an_engines_folder_whichever_pieces_they_hold(spawn, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    files, weights = ModelFiles.open(model), tiny_network("qwen3_moe").state_dict()
    proxy = on_ranks(config_of(model, tmp_path, **BOTH), spawn)
    spawn.on_each(patch_rank, {"burnish.samplers.sending.BUCKET_BYTES": 1})
    monkeypatch.setattr(learners._RankWeights, "__getitem__", None)
    for mode in ("off", "tensor"):
        config = config_of(model, tmp_path, precision="bf16", sampler={"kind": "vllm", "fp8": mode})
        store = samplers_of(config, files).open_weight_store(tmp_path / mode)
        theirs, ours = store.put(proxy.weights(), 0), store.put(weights, 1)
        assert_identical(dict(theirs), dict(ours))
        assert (theirs.folder / "config.json").read_text() == (ours.folder / "config.json").read_text()
    (tmp_path / "stages").mkdir()
    assert spawn.on_each(write_as_stages, tmp_path / "stages") == [2, 1, 1, 1]
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path / "stages").state_dict(), weights)


def test_ranks_broadcast_to_an_engine_behind_a_replica_and_again_if_either_restarts(
    spawn, model, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("ENGINE_KEY", "sesame")
    monkeypatch.setattr(learners._RankWeights, "__getitem__", None)
    proxy = on_ranks(config_of(save_tiny_model(tmp_path / "trained", seed=1), tmp_path, **TWO), spawn)
    values = {"torch.distributed.TCPStore": meeting_in(tmp_path), "burnish.samplers.sending.BUCKET_BYTES": 2**15}
    patch_all(spawn, monkeypatch, values)
    with Sglang(model, key="sesame") as engine, ExitStack() as stack:
        sampler = {"kind": "sglang", "url": engine.url, "api_key_env": "ENGINE_KEY", "transfer": "broadcast"}
        config, compute = config_of(model, tmp_path, cluster={"samplers": 1}, sampler=sampler), Compute()
        setup = samplers_of(config, ModelFiles.open(model))
        store = setup.open_weight_store(tmp_path / "handover")
        remote = Pretended(lambda: Relay(lambda relay: Pool(setup.open_engines(compute, store, stack, relay))))
        pool = open_pool(setup, [Replica(remote)], tmp_path / "handover", compute, stack)

        async def main():
            await pool.update_weights(proxy.weights(), 0)
            for trouble in (lambda: None, lambda: (engine.stop(), engine.start()), remote.die):
                trouble()
                assert_exact(await pool.sample(Request([0, 40], Sampling(3), 0)))

        compute.run(asyncio.wait_for(main(), 120))
    assert engine.routes().count("/init_weights_update_group") == 3 and not (tmp_path / "handover").exists()


def test_a_run_moves_between_ranks_and_one_process_and_is_exported(spawn, model, tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "spawn", lambda _, *place: spawn(*place))
    settings = small_run(model, optim=STEADY, checkpoint={"keep": 3})
    unbroken = burnish.train(
        **settings | {"steps": 3, "checkpoint": {"every": 1, "keep": 3}}, out=tmp_path / "unbroken"
    )
    for steps, ranks in enumerate([2, 1, 2], 1):
        run = burnish.train(
            **settings | {"steps": steps}, out=tmp_path / "run", resume=True, cluster={"learners": ranks}
        )
    for ours, expected in zip(run.metrics(), unbroken.metrics(), strict=True):
        assert ours["reward"] == expected["reward"]
        assert ours["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    for ours, expected in zip(run.episodes(1), unbroken.episodes(1), strict=True):
        assert ours.calls[0].learnt["advantage"] == expected.calls[0].learnt["advantage"]
        assert ours.calls[0].learnt["drift"] == pytest.approx(expected.calls[0].learnt["drift"], abs=1e-5)
    for name in ("run", "unbroken"):
        assert not command("export", tmp_path / name, tmp_path / f"{name}-1", "--step", 1)
    for folders in ((run.model, unbroken.model), (tmp_path / "run-1", tmp_path / "unbroken-1")):
        states = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in folders)
        torch.testing.assert_close(*states, rtol=0, atol=1e-5)


def test_a_run_under_all_three_axes_gets_the_gradient_of_one_process(spawn, tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "spawn", lambda _, *place: spawn(*place))
    shape = {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 5, "initializer_range": 0.1}
    settings = small_run(save_tiny_model(tmp_path / "model", "qwen3_moe", **shape), steps=1, eval={})
    axes = {"pipeline_parallel": 2, "context_parallel": 2, "expert_parallel": 2}
    for name, layout in (("one", {}), ("all", axes)):
        burnish.train(**settings, out=tmp_path / name, cluster=layout)
    one, split = (saved_state(tmp_path / name, 1) for name in ("one", "all"))
    assert one.keys() == split.keys()
    for name in (name for name in one if "/exp_avg/" in name):  # After one step, this is a multiple of the gradient.
        expected, ours = (np.frombuffer(state[name], np.float32) for state in (one, split))
        assert np.linalg.norm(ours - expected) < 1e-5 * np.linalg.norm(expected), name


def test_two_ranks_teach_a_base_model_its_stop_token_as_one_process_does(spawn, tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "spawn", lambda _, *place: spawn(*place))
    base, settings = base_models.save_base(tmp_path / "base"), {"steps": 2, "optim": STEADY, "lora": {"rank": 2}}
    one, two = (
        burnish.train(**base_models.sft(base, tmp_path / str(ranks), cluster={"learners": ranks}, **settings))
        for ranks in (1, 2)
    )
    assert [row["loss"] for row in two.metrics()] == pytest.approx([row["loss"] for row in one.metrics()], rel=1e-4)


@pytest.mark.parametrize(("method", "lora"), [("sft", {}), ("dpo", {}), ("dpo", {"rank": 3})])
def test_two_ranks_learn_from_a_data_set_as_one_process_does(spawn, model, tmp_path, monkeypatch, method, lora):
    monkeypatch.setattr(Cluster, "spawn", lambda _, *place: spawn(*place))
    settings = {"steps": 2, "optim": STEADY, "eval": {"hold_out": 1}, "lora": lora}
    one, two = (
        burnish.train(**supervised.small(model, method, tmp_path / str(ranks), cluster={"learners": ranks}, **settings))
        for ranks in (1, 2)
    )
    for ours, expected in zip(two.metrics() + two.evals(), one.metrics() + one.evals(), strict=True):
        for name in {"loss", "grad_norm", "margin"} & expected.keys():
            assert ours[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5)
    states = (AutoModelForCausalLM.from_pretrained(run.model).state_dict() for run in (one, two))
    torch.testing.assert_close(*states, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_vl", TWO | RECOMPUTE | {"vision": {"train_encoder": True}}),
        ("gemma3", TWO | {"vision": {"train_encoder": True}}),
        ("llava", SPLIT | KL | {"vision": {}}),
    ],
)
def test_ranks_with_and_without_pictures_get_the_gradient_of_one_process(spawn, tmp_path, family, settings):
    config = config_of(save_tiny_vision_model(tmp_path / "model", family), tmp_path / "run", **settings)
    proxy, (learner, run) = on_ranks(config, spawn), alone(config)
    groups = uneven_groups()
    for episode in groups[0].episodes:
        call = episode.calls[0]
        call.new_ids, call.media = context(learner._policy.network.picture_processor, [9], picture(0), call.new_ids)
    targets = targets_of(config, learner, run, groups)
    assert_same_gradient(spawn, learner, targets)
    assert_same_gradient(spawn, learner, targets.select(targets.episode_rows()[2]))  # one rank has nothing
    assert list(proxy.weights()) == list(learner.weights())


def on_rank_one(trouble):
    """A user's own objective, a closure, which has some trouble on one rank only."""

    def objective(tokens):
        return (trouble() if dist.get_rank() == 1 else 1) * tokens.logp * tokens.advantage

    return {"objective": objective}


def test_after_an_error_on_one_rank_or_a_stop_the_last_step_can_be_saved(spawn, model, tmp_path):
    fault, stop = tmp_path / "fault", Stop()
    config = config_of(model, tmp_path, **TWO, loss=on_rank_one(lambda: 1 / (not fault.exists())), optim=STEADY)
    proxy, checkpoints = on_ranks(config, spawn, stop), Checkpoints(tmp_path / "checkpoints")
    targets = targets_of(config, proxy)
    asyncio.run(proxy.step(targets))
    checkpoints.save(1, {"learner": proxy.state_dict()})
    fault.touch()
    with pytest.raises(BurnishError, match="objective raised ZeroDivisionError"):
        asyncio.run(proxy.step(targets))
    fault.unlink()
    with pytest.raises(BurnishError, match="gradient is not finite"):
        asyncio.run(proxy.step(replace(targets, weight=np.where(targets.episode == 0, 1e38, targets.weight))))
    spawn.ranks[1].submit("interrupt", signal.SIGINT)()  # it may reach one rank before another
    with pytest.raises(Interrupted):
        asyncio.run(proxy.step(targets))
    assert proxy.updates == 1
    checkpoints.save(2, {"learner": proxy.state_dict()})
    assert saved_state(tmp_path, 2) == saved_state(tmp_path, 1)


def test_a_stop_reaches_ranks_in_the_middle_of_a_step(spawn, model, tmp_path):
    stop, begun = Stop(), tmp_path / "begun"
    proxy = on_ranks(config := config_of(model, tmp_path, **TWO), spawn, stop)
    spawn.on_each(wait_in_a_layer_for_a_stop, begun)

    async def stop_once_begun():
        step = asyncio.ensure_future(proxy.step(targets))
        while not begun.exists():
            await asyncio.sleep(0.01)
        stop.signal = signal.SIGINT
        await step

    targets = targets_of(config, proxy)
    with pytest.raises(Interrupted):
        asyncio.run(stop_once_begun())
    assert proxy.updates == 0


def wait_in_a_layer_for_a_stop(rank, begun):
    def wait(*_):
        begun.touch()
        while rank._stop.signal is None:
            time.sleep(0.01)

    rank._learner._policy.network.model.layers[0].register_forward_hook(wait)


def die_in_the_middle_of_sending(rank):
    if dist.get_rank() == 1:
        send = links.Link.send
        links.Link.send = lambda *given: (send(*given), os.kill(os.getpid(), signal.SIGKILL))


def test_a_rank_that_dies_while_it_sends_weights_hangs_no_replica(spawn, model, tmp_path):
    config = config_of(model, tmp_path, cluster=TWO | {"samplers": 1}, precision="bf16")  # so it has two messages
    proxy, setup, compute = on_ranks(config, spawn), samplers_of(config, ModelFiles.open(model)), Compute()
    spawn.on_each(die_in_the_middle_of_sending)
    spawn.forget()
    with ExitStack() as stack, pytest.raises(LearnerDied, match="learner 1 died"):
        pool, _ = embedded_replicas(setup, 1, tmp_path / "handover", compute, stack)
        compute.run(asyncio.wait_for(pool.update_weights(proxy.weights(), 0), 120))


def run_out_of_memory(rank):
    if dist.get_rank() == 1:
        layer = rank._learner._policy.network.model.layers[0].mlp
        layer.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))


@pytest.mark.parametrize("fault", ["death", "stall", "memory"])
def test_a_rank_that_cannot_go_on_hangs_nobody_and_nothing_is_saved(spawn, model, tmp_path, fault):
    trouble, kind, message = {
        "death": (lambda: os.kill(os.getpid(), signal.SIGKILL), LearnerDied, "learner 1 died"),
        "stall": (lambda: threading.Event().wait(), BurnishError, "learner 0 waits for learner 1"),
        "memory": (lambda: 1, BurnishError, "ran out of memory.*learner.token_budget"),
    }[fault]
    config = config_of(model, tmp_path, **TWO, loss=on_rank_one(trouble))
    proxy = on_ranks(config, spawn)
    proxy._patience = 5 if fault == "stall" else 300
    if fault == "memory":
        spawn.on_each(run_out_of_memory)
    ranks = spawn.forget()
    with pytest.raises(kind, match=message) as caught:
        asyncio.run(proxy.step(targets_of(config, proxy)))
    assert isinstance(caught.value, LearnerDied) == (fault == "death")
    with pytest.raises(kind, match=message):
        Checkpoints(tmp_path / "checkpoints").save(1, {"learner": proxy.state_dict()})
    assert not list((tmp_path / "checkpoints").iterdir())
    for rank in ranks:
        with pytest.raises(BurnishError, match="died"):
            rank.submit("progress")()
