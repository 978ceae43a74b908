"""A network whose parameters are spread over ranks by FSDP2, and loading it a tensor at a time."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor

from burnish.core.errors import BurnishError
from burnish.kernels.adapters import adapted_layers
from burnish.kernels.linear import Linear
from burnish.kernels.shards import local
from burnish.models.files import ModelFiles
from burnish.models.frozen import freeze, intercepting
from burnish.models.lora import Tuning
from burnish.models.policy import Holder
from burnish.models.shrink import decoder_layers
from burnish.models.splitting import split_layers

T = TypeVar("T")


class _Root(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Sharded(Holder):
    """Each decoder layer is gathered while it runs, and the rest, with the embedding and the head, for a whole pass.

    `mesh` has the axes "data" and "tensor", and `world` is all of its ranks in a row. `tick` marks progress.
    Adapters are small, so every rank holds them whole, on its device, and their gradients are summed once an update.
    """

    def __init__(
        self,
        files: ModelFiles,
        mesh: DeviceMesh,
        world: DeviceMesh,
        offload: bool,
        tick: Callable[[], None],
        tuning: Tuning | None = None,
    ) -> None:
        self.network = network = files.empty_network()
        Linear.adopt(network, torch.float32).sharded = True
        self._peers, self._world = mesh["tensor"], world
        if tuning is not None:
            freeze(network, tuning.dtype)
        self._on_each_head = split_layers(network, self._peers) if self._peers.size() > 1 else []
        self._root: Any = _Root(network)
        policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
        for layer in decoder_layers(network):
            shard(layer, mesh["data"], policy, copies=1)
            layer.register_forward_pre_hook(lambda *_: tick(), prepend=True)
        shard(self._root, world, policy, copies=self._peers.size())
        network.to_empty(device="cpu" if offload else mesh.device_type)
        _fill(network, files, mesh.device_type, tick)
        if tuning is not None:
            tuning.attach(network, torch.device(mesh.device_type))

    def __call__(self, work: Callable[[], T]) -> T:
        return self._root(work)

    def release(self) -> None:
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def sum_gradients(self) -> None:
        for parameter in (each for module in self._on_each_head for each in module.parameters()):
            if parameter.grad is not None:
                dist.all_reduce(local(parameter.grad), group=self._peers.get_group())
        grads = []
        for layer in adapted_layers(self.network).values():
            # Each peer has a part of a split layer's gradient, and all of any other's.
            copies = 1 if getattr(layer, "split", None) else self._peers.size()
            for weight in (layer.lora_A.weight, layer.lora_B.weight):
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.div_(copies)
                grads.append(weight.grad)
        if grads:
            dist.all_reduce(total := torch.cat([grad.flatten() for grad in grads]), group=self._world.get_group())
            for grad, part in zip(grads, total.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(part.view_as(grad))


def shard(module: Any, mesh: DeviceMesh, policy: OffloadPolicy, copies: int) -> None:
    """The loss is already divided, so gradients are summed, except over the `copies` ranks that share a batch."""
    fully_shard(module, mesh=mesh, offload_policy=policy)
    module.set_gradient_divide_factor(copies)
    module.set_force_sum_reduction_for_comms(True)  # gloo has no other
    if hasattr(module, "set_reduce_scatter_unused_params"):  # such as an expert that this rank did not route to
        module.set_reduce_scatter_unused_params(True, recurse=False)


@torch.no_grad()
def _fill(network: Any, files: ModelFiles, device: str, tick: Callable[[], None]) -> None:
    empty = dict(network.named_parameters())
    names = {shard: name for name, shard in empty.items()}

    def keep_part(name: str, tensor: Tensor) -> None:
        shard = network.get_parameter(name)
        local(shard).copy_(local(distribute_tensor(tensor, shard.device_mesh, shard.placements, src_data_rank=None)))
        empty.pop(names[shard], None)
        tick()

    with diverting(type(network), keep_part):
        hollow = files.load_network(torch.device("cpu"))
    if empty:
        raise ValueError(f"transformers did not hand over {min(empty)}")
    if untied := dict(hollow.named_parameters()).keys() - set(names.values()):
        raise BurnishError(
            f"The config of {files.name} ties {min(untied)} to another weight, but its files hold two that differ. "
            "Set tie_word_embeddings to false in its config.json."
        )
    for name, buffer in hollow.named_buffers(remove_duplicate=False):
        owner, _, own_name = name.rpartition(".")
        setattr(network.get_submodule(owner), own_name, buffer.to(device))


def diverting(kind: type, take: Callable[[str, Tensor], None]) -> contextlib.AbstractContextManager[None]:
    """Hand over each weight that transformers loads, renamed and fused as it needs, and leave the model a stand-in."""
    stand_ins: set[Tensor] = set()

    def divert(name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter in stand_ins:
            return None  # two weights are being tied
        take(name, parameter.detach())
        # One number in the weight's shape, so that transformers can still compare the weights that it should tie.
        stand_in = nn.Parameter(parameter.detach().sum().expand(parameter.shape))
        stand_in._is_hf_initialized = True  # type: ignore[attr-defined]
        stand_ins.add(stand_in)
        return stand_in

    return intercepting(kind, divert)
