"""A rank's path on a GPU, in a group of one. `tests/distributed/test_ranks.py` has groups of several, on a CPU."""

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from burnish.core.tree import pack
from burnish.kernels.shards import whole
from burnish.models.files import ModelFiles
from burnish.models.policy import Policy
from burnish.parallel.fsdp import Sharded
from tests.support.gpu import BF16, STRICT, TARGETS, error_of, policy_of, saved_model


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
