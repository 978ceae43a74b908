"""This module shards a network's parameters over ranks with FSDP2, and loads them a tensor at a time."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from burnish.core.errors import BurnishError
from burnish.kernels.device import device_of
from burnish.kernels.linear import adapted_layers
from burnish.kernels.matmul import gradient_of
from burnish.kernels.shards import local, shard_like
from burnish.models.fast import adopt_products
from burnish.models.files import ModelFiles
from burnish.models.frozen import freeze, narrow_weights
from burnish.models.lora import FrozenBase, Share
from burnish.models.policy import ParamScope
from burnish.models.tier import decoder_layers
from burnish.parallel.cut import UNCUT, Cut
from burnish.parallel.experts import deal_experts, dealt, sharding_axis
from burnish.parallel.reading import own_share
from burnish.parallel.stages import Stage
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


class Sharded(ParamScope, Share):
    """This scope shards a network. A decoder layer is gathered while it runs, and all else for a whole pass.

    `mesh`, `world` and `experts` are a stage's ranks, as a `DistributedMesh` arranges them. `tick` reports progress.
    Adapters are small, so every rank holds them whole, on its device, and their gradients are summed once an update.
    Those of other stages' layers and of other ranks' experts are left out.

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
        *,
        cut: Cut = UNCUT,
        experts: DeviceMesh | None = None,
    ) -> None:
        self.network = network = files.empty_network()
        self._mesh, self._world, self._experts, device = mesh, world, experts, device_of(mesh.device_type)
        (mode := adopt_products(network, dtype, device)).sharded = True
        narrow = narrow_weights(network, dtype, device) if tuning is None else set()  # Frozen weights are bf16.
        if tuning is not None:
            freeze(network, dtype, device)
        tp_mesh, policy = mesh["tensor"], offload_policy(offload, mesh.device_type)
        self._on_each_head = split_layers(network, tp_mesh) if tp_mesh.size() > 1 else []
        self.stage = None if cut == UNCUT else Stage(network, cut)
        self._dealt: list[nn.Module] = []
        if experts is not None:
            self._dealt = deal_experts(network, experts, tp_mesh, world, mode, device.activation_dtype(dtype))
        matrices = {weight for name, weight in network.named_parameters() if name in narrow}
        self._shard_layers(matrices, gathering_in(dtype), policy, tick)
        # Each chunk has a root of its own, or its backward pass would end by summing the others' gradients too.
        parts = {chunk: nn.ModuleList(self.stage.modules(chunk)) for chunk in cut.own} if self.stage else {0: network}
        self._roots: dict[int, Any] = {chunk: _Root(part) for chunk, part in parts.items()}
        for root in self._roots.values():
            shard(root, world, policy, copies=tp_mesh.size())
        network.to_empty(device="cpu" if offload else mesh.device_type)
        place = (1, 0) if experts is None else (experts["experts"].size(), experts.get_local_rank("experts"))
        self._load(own_share(files, cut, *place), tick)
        if offload:  # FSDP does not move the replicated parameters, so they stay on the device.
            for name in self._replicated:
                owner, _, own_name = name.rpartition(".")
                weight = network.get_parameter(name)
                setattr(network.get_submodule(owner), own_name, nn.Parameter(weight.detach().to(mesh.device_type)))
        if self.stage is not None:  # A model's `device` is its first parameter's, which a stage may have offloaded.
            network.on_device = nn.Parameter(torch.empty(0, device=mesh.device_type), requires_grad=False)
        if tuning is not None:
            tuning.attach(network, torch.device(mesh.device_type), self)

    def _shard_layers(
        self, matrices: set[Tensor], narrow: MixedPrecisionPolicy, policy: OffloadPolicy, tick: Callable[[], None]
    ) -> None:
        """Shard each layer that this rank holds, and before it any dealt experts. The `matrices` travel in 16 bits."""
        layers = [layer for layer in decoder_layers(self.network) if list(layer.parameters())]
        apart = {weight for module in self._dealt for weight in module.parameters()}
        whole = {weight for layer in layers for weight in _replicated_parameters(layer, matrices)} - apart
        self._replicated = [name for name, weight in self.network.named_parameters() if weight in whole]
        in_16 = [layer for layer in layers if matrices and (matrices | whole | apart).issuperset(layer.parameters())]
        for module in self._dealt:
            assert self._experts is not None
            rest, types = self._experts["rest"], {"mp_policy": narrow} if matrices >= {*module.parameters()} else {}
            shard(module, rest, policy, copies=1, shard_placement_fn=partial(sharding_axis, ways=rest.size()), **types)
        for layer in layers:
            if layer in in_16:
                shard(layer, self._mesh["data"], policy, copies=1, mp_policy=narrow, ignored_params=whole)
                layer.register_forward_pre_hook(_fill_unused_gradients)
            else:
                shard(layer, self._mesh["data"], policy, copies=1)
            layer.register_forward_pre_hook(lambda *_: tick(), prepend=True)

    def __call__(self, work: Callable[[], T]) -> T:
        if self.stage is None:
            return self._roots[0](work)
        with self.stage.running():
            return self._roots[self.stage.chunk](work)

    def holds(self, weight: str) -> bool:
        return self.stage is None or self.stage.holds(weight)

    def of(self, weight: str, factor: Tensor) -> Tensor:
        return dealt(factor, self._experts) if self._experts is not None and self._is_dealt(weight) else factor

    def _is_dealt(self, weight: str) -> bool:
        return self.network.get_submodule(weight.rpartition(".")[0]) in self._dealt

    def release(self) -> None:
        for module in (module for root in self._roots.values() for module in root.modules()):
            if isinstance(module, FSDPModule):
                module.reshard()

    def sum_gradients(self) -> None:
        tp_mesh = self._mesh["tensor"]
        for parameter in (each for module in self._on_each_head for each in module.parameters()):
            if parameter.grad is not None:
                dist.all_reduce(local(parameter.grad), group=tp_mesh.get_group())
        _all_reduce([_gradient(self.network.get_parameter(name)) for name in self._replicated], self._mesh["data"])
        grads, of_experts = [], []
        for layer in adapted_layers(self.network).values():
            own = [_gradient(factor.weight) for factor in (layer.lora_A, layer.lora_B)]
            if isinstance(layer.lora_A.weight, DTensor):
                of_experts += own
            else:  # Each tensor-parallel rank has a part of a split layer's gradient, and all of any other layer's.
                grads += [grad.div_(1 if getattr(layer, "split", None) else tp_mesh.size()) for grad in own]
        _all_reduce(grads, self._world)
        if self._experts is not None:
            _all_reduce(of_experts, self._experts["rest"])

    @torch.no_grad()
    def _load(self, files: ModelFiles, tick: Callable[[], None]) -> None:
        network, held = self.network, dict(self.network.named_parameters(remove_duplicate=False))
        empty = dict(network.named_parameters())
        names = {shard: name for name, shard in empty.items()}

        def keep_part(name: str, tensor: Tensor) -> None:
            if name in held:
                local(held[name]).copy_(self._part_of(name, held[name], tensor))
                empty.pop(names[held[name]], None)
            tick()

        meta_network = files.divert_weights(keep_part)
        if empty:
            raise ValueError(f"transformers did not hand over {min(empty)}")
        if untied := (dict(meta_network.named_parameters()).keys() & held.keys()) - set(names.values()):
            raise BurnishError(
                f"The config of {files.name} ties {min(untied)} to another weight, but its files hold two that differ. "
                "Set tie_word_embeddings to false in its config.json."
            )
        for name, buffer in meta_network.named_buffers(remove_duplicate=False):
            if self.holds(name):
                owner, _, own_name = name.rpartition(".")
                setattr(network.get_submodule(owner), own_name, buffer.to(self._mesh.device_type))

    def _part_of(self, name: str, shard: Any, tensor: Tensor) -> Tensor:
        """Return this rank's part of a tensor that was read. Of a stack, only its own experts may have been."""
        if self._experts is None or tensor.shape == shard.shape or not self._is_dealt(name):
            return shard_like(shard, tensor)
        axis = Shard(shard.placements[0].dim)
        return distribute_tensor(tensor, self._experts["rest"], [axis], src_data_rank=None).to_local()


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
