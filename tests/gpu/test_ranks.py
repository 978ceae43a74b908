"""A rank's path on a GPU, in a group of one. `tests/distributed/test_ranks.py` has groups of several, on a CPU."""

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from burnish.core.tree import pack
from burnish.kernels.shards import whole
from burnish.language.workers import learner_setup
from burnish.models.files import ModelFiles
from burnish.models.policy import Policy
from burnish.parallel.fsdp import Sharded
from burnish.parallel.mesh import DistributedMesh
from burnish.runtime.threads import Compute, Stop
from tests.support.gpu import BF16, STRICT, TARGETS, error_of, policy_of, saved_model, strict_only
from tests.support.ranks import config_of
from tests.support.wiring import plan_of


@pytest.fixture
def meshes(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = FakeStore() if STRICT else dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("fake" if STRICT else "nccl", store=store, rank=0, world_size=1)
    yield init_device_mesh("cuda", (1, 1), mesh_dim_names=("data", "tensor")), init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_weights_gathered_in_bf16_give_the_gradient_of_the_one_copy(meshes, tmp_path, family):
    scope = Sharded(ModelFiles.open(saved_model(tmp_path / "model", family)), *meshes, False, lambda: None, BF16)
    sharded, alone, gathered = Policy(scope.network, BF16, scope=scope), policy_of(family), set()
    layer = scope.network.model.layers[0]
    layer.register_forward_pre_hook(
        lambda *_: gathered.update(x.dtype for x in layer.mlp.parameters() if len(x) > 4 or x.ndim > 2)
    )
    sharded.warm_up(learns=True)
    for policy in (sharded, alone):
        policy(pack(TARGETS)).logp.sum().backward()
        policy.scope.sum_gradients()
        policy.scope.release()
    assert gathered == {BF16} and not sharded._mode.copies._copies
    for name, weight in alone.network.named_parameters():
        assert error_of(whole(scope.network.get_parameter(name).grad), weight.grad) < 1e-5, name


@pytest.fixture
def echoing_peers(monkeypatch):
    """Have every other rank of a fake process group send what this one does."""

    def all_gather_object(values, value):
        values[:] = [value] * len(values)

    def irecv(buffer, **_):
        buffer.fill_(0.1)

    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(dist, "all_gather", lambda parts, own, group: [part.copy_(own) for part in parts])
    monkeypatch.setattr(dist, "all_to_all_single", lambda arrived, sent, *_, group: arrived.copy_(sent))
    monkeypatch.setattr(dist, "isend", lambda *_, **__: None)
    monkeypatch.setattr(dist, "irecv", irecv)
    yield
    dist.destroy_process_group()


@strict_only
@pytest.mark.usefixtures("tuned", "echoing_peers")
@pytest.mark.parametrize("stage", [1, 2])
def test_a_stage_with_dealt_rows_and_experts_keeps_its_work_on_the_gpu(tmp_path, stage):
    cluster = {"pipeline_parallel": 3, "context_parallel": 2, "expert_parallel": 2, "offload": stage == 1}
    model = saved_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=3)
    config = config_of(model, tmp_path, cluster=cluster, device="cuda", precision="bf16", experts={"balance": 1.0})
    dist.init_process_group("fake", store=FakeStore(), rank=2 * stage, world_size=6)
    setup = learner_setup(config, plan_of(config), DistributedMesh("cuda", config.cluster, lambda: None))
    models = setup.load_models(ModelFiles.open(model), {})
    learner = setup.build(models, Compute(), Stop())
    learner.backward(TARGETS.select(TARGETS.episode_rows()[1]))
    assert models.policy.device.type == "cuda" and learner.clip()["grad_norm"] > 0
    assert {name.split(".")[2] for name in learner.weights() if ".layers." in name} == {str(stage)}
