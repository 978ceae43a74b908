"""This module shards a network's parameters over ranks with FSDP2, and loads them a tensor at a time."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from burnish.core.errors import BurnishError
from burnish.kernels.device import device_of
from burnish.kernels.linear import adapted_layers
from burnish.kernels.matmul import gradient_of
from burnish.kernels.shards import local
from burnish.models.fast import adopt_products
from burnish.models.files import ModelFiles
from burnish.models.frozen import freeze, narrow_weights
from burnish.models.lora import FrozenBase
from burnish.models.policy import ParamScope
from burnish.models.tier import decoder_layers
from burnish.parallel.tensor import split_layers

T = TypeVar("T")
gathering_in = partial(MixedPrecisionPolicy, reduce_dtype=torch.float32, cast_forward_inputs=False)
MOST_REPLICATED = 0.05  # the largest fraction of a layer that is replicated so that the rest is gathered in bf16


class _Root(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Sharded(ParamScope):
    """This scope shards a network. A decoder layer is gathered while it runs, and all else for a whole pass.

    `mesh` has the axes "data" and "tensor", and `world` is all of its ranks in a row. `tick` reports progress.
    Adapters are small, so every rank holds them whole, on its device, and their gradients are summed once an update.

    In bf16 a layer's matrices are gathered in bf16, to which one process would round them too, and their gradients are
    summed in fp32. FSDP gathers a layer in one type, so its norms, biases and routers are replicated, like adapters.
    """

    def __init__(
        self,
        files: ModelFiles,
        mesh: DeviceMesh,
        world: DeviceMesh,
        offload: bool,
        tick: Callable[[], None],
        dtype: torch.dtype,
        tuning: FrozenBase | None = None,
    ) -> None:
        self.network = network = files.empty_network()
        self._mesh, self._world, device = mesh, world, device_of(mesh.device_type)
        adopt_products(network, dtype, device).sharded = True
        narrow = narrow_weights(network, dtype, device) if tuning is None else set()  # Frozen weights are bf16.
        if tuning is not None:
            freeze(network, dtype, device)
        tp_mesh = mesh["tensor"]
        self._on_each_head = split_layers(network, tp_mesh) if tp_mesh.size() > 1 else []
        self._root: Any = _Root(network)
        policy, matrices = offload_policy(offload, mesh.device_type), set(map(network.get_parameter, narrow))
        whole = {weight for layer in decoder_layers(network) for weight in _replicated_parameters(layer, matrices)}
        self._replicated = [name for name, weight in network.named_parameters() if weight in whole]
        for layer in decoder_layers(network):
            if matrices and matrices.union(whole).issuperset(layer.parameters()):
                shard(layer, mesh["data"], policy, copies=1, mp_policy=gathering_in(dtype), ignored_params=whole)
                layer.register_forward_pre_hook(_fill_unused_gradients)
            else:
                shard(layer, mesh["data"], policy, copies=1)
            layer.register_forward_pre_hook(lambda *_: tick(), prepend=True)
        shard(self._root, world, policy, copies=tp_mesh.size())
        network.to_empty(device="cpu" if offload else mesh.device_type)
        _load_shards(network, files, mesh.device_type, tick)
        if offload:  # FSDP does not move the replicated parameters, so they stay on the device.
            for name in self._replicated:
                owner, _, own_name = name.rpartition(".")
                weight = network.get_parameter(name)
                setattr(network.get_submodule(owner), own_name, nn.Parameter(weight.detach().to(mesh.device_type)))
        if tuning is not None:
            tuning.attach(network, torch.device(mesh.device_type))

    def __call__(self, work: Callable[[], T]) -> T:
        return self._root(work)

    def release(self) -> None:
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def sum_gradients(self) -> None:
        tp_mesh = self._mesh["tensor"]
        for parameter in (each for module in self._on_each_head for each in module.parameters()):
            if parameter.grad is not None:
                dist.all_reduce(local(parameter.grad), group=tp_mesh.get_group())
        _all_reduce([_gradient(self.network.get_parameter(name)) for name in self._replicated], self._mesh["data"])
        grads = []
        for layer in adapted_layers(self.network).values():
            # Each tensor-parallel rank has a part of a split layer's gradient, and all of any other layer's.
            copies = 1 if getattr(layer, "split", None) else tp_mesh.size()
            grads += [_gradient(factor.weight).div_(copies) for factor in (layer.lora_A, layer.lora_B)]
        _all_reduce(grads, self._world)


def _replicated_parameters(layer: nn.Module, matrices: Collection[Tensor]) -> list[nn.Parameter]:
    """Return a layer's parameters that must stay in fp32, or none if they are too many for every rank to hold."""
    others = [weight for weight in layer.parameters() if weight not in matrices]
    few = sum(map(Tensor.numel, others)) <= MOST_REPLICATED * sum(weight.numel() for weight in layer.parameters())
    return others if few else []


def _gradient(weight: Tensor) -> Tensor:
    """Return this rank's part of a parameter's gradient, which is zero if no pass has reached it."""
    total, started = gradient_of(weight)
    return total if started else total.zero_()


def _fill_unused_gradients(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Give a matrix that a pass did not use an fp32 gradient too. FSDP's own would be bf16, and it cannot mix them."""
    matrices = [weight for weight in layer.parameters() if weight.dtype.itemsize == 2]

    def fill(_: Tensor) -> None:
        for weight in matrices:
            _gradient(weight)

    if inputs and inputs[0].requires_grad:
        inputs[0].register_hook(fill)


def _all_reduce(grads: list[Tensor], mesh: DeviceMesh) -> None:
    if grads:
        dist.all_reduce(total := torch.cat([grad.flatten() for grad in grads]), group=mesh.get_group())
        for grad, part in zip(grads, total.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(part.view_as(grad))


def offload_policy(offload: bool, device: str) -> OffloadPolicy:
    return CPUOffloadPolicy(pin_memory=not device_of(device).in_host_memory) if offload else OffloadPolicy()


def shard(module: Any, mesh: DeviceMesh, policy: OffloadPolicy, copies: int, **options: Any) -> None:
    """Shard a module so that its gradients are summed, but averaged over the `copies` ranks that share a batch."""
    fully_shard(module, mesh=mesh, offload_policy=policy, **options)
    module.set_gradient_divide_factor(copies)  # The loss is already divided by the whole batch's count.
    module.set_force_sum_reduction_for_comms(True)  # gloo supports no other reduction here.
    if hasattr(module, "set_reduce_scatter_unused_params"):  # An expert may get no tokens on this rank.
        module.set_reduce_scatter_unused_params(True, recurse=False)


@torch.no_grad()
def _load_shards(network: Any, files: ModelFiles, device: str, tick: Callable[[], None]) -> None:
    empty = dict(network.named_parameters())
    names = {shard: name for name, shard in empty.items()}

    def keep_part(name: str, tensor: Tensor) -> None:
        shard = network.get_parameter(name)
        if isinstance(shard, DTensor):
            tensor = distribute_tensor(tensor, shard.device_mesh, shard.placements, src_data_rank=None)
        local(shard).copy_(local(tensor))
        empty.pop(names[shard], None)
        tick()

    meta_network = files.divert_weights(keep_part)
    if empty:
        raise ValueError(f"transformers did not hand over {min(empty)}")
    if untied := dict(meta_network.named_parameters()).keys() - set(names.values()):
        raise BurnishError(
            f"The config of {files.name} ties {min(untied)} to another weight, but its files hold two that differ. "
            "Set tie_word_embeddings to false in its config.json."
        )
    for name, buffer in meta_network.named_buffers(remove_duplicate=False):
        owner, _, own_name = name.rpartition(".")
        setattr(network.get_submodule(owner), own_name, buffer.to(device))
