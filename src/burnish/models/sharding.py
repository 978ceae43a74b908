"""A network whose parameters are spread over ranks by FSDP2, and loading it a tensor at a time."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import AutoModelForCausalLM

from burnish.core.errors import BurnishError
from burnish.kernels.linear import Linear
from burnish.kernels.shards import local
from burnish.models.files import ModelFiles, reading_model
from burnish.models.policy import Holder
from burnish.models.shrink import decoder_layers
from burnish.models.splitting import split_layers

T = TypeVar("T")
ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # or else transformers' threads read the whole model ahead


class _Root(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Sharded(Holder):
    """Each decoder layer is gathered while it runs, and the rest, with the embedding and the head, for a whole pass.

    `mesh` has the axes "data" and "tensor", and `world` is all of its ranks in a row. `tick` marks progress.
    """

    def __init__(
        self, files: ModelFiles, mesh: DeviceMesh, world: DeviceMesh, offload: bool, tick: Callable[[], None]
    ) -> None:
        self.network = network = _skeleton(files)
        Linear.adopt(network, torch.float32).sharded = True
        self._peers = mesh["tensor"]
        self._on_each_head = split_layers(network, self._peers) if self._peers.size() > 1 else []
        self._root: Any = _Root(network)
        policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
        for layer in decoder_layers(network):
            _shard(layer, mesh["data"], policy, copies=1)
            layer.register_forward_pre_hook(lambda *_: tick(), prepend=True)
        _shard(self._root, world, policy, copies=self._peers.size())
        network.to_empty(device="cpu" if offload else mesh.device_type)
        _fill(network, files, mesh.device_type, tick)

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


def _skeleton(files: ModelFiles) -> Any:
    """The network as `load_network` would give it, with no memory behind it."""
    capped = getattr(files.config.get_text_config(), "attn_logit_softcapping", None) is not None
    with reading_model(files.name), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(files.config), dtype=torch.float32, attn_implementation="eager" if capped else None
        ).eval()


def _shard(module: Any, mesh: DeviceMesh, policy: OffloadPolicy, copies: int) -> None:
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

    with _diverting(type(network), keep_part):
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


@contextlib.contextmanager
def _diverting(kind: type, take: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Hand over each weight that transformers loads, renamed and fused as it needs, and leave the model a stand-in."""
    models: set[nn.Module] = set()
    names: dict[nn.Module, str] = {}
    stand_ins: set[Tensor] = set()

    def note(parent: nn.Module, *_: Any) -> None:
        if isinstance(parent, kind):
            models.add(parent)

    def divert(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or parameter in stand_ins or getattr(module, name, None) is None:
            return None  # the model is still being built, or two weights are being tied
        if module not in names:
            names.update((each, path) for model in models for path, each in model.named_modules())
        take(f"{names[module]}.{name}".lstrip("."), parameter.detach())
        # One number in the weight's shape, so that transformers can still compare the weights that it should tie.
        stand_in = nn.Parameter(parameter.detach().sum().expand(parameter.shape))
        stand_in._is_hf_initialized = True  # type: ignore[attr-defined]
        stand_ins.add(stand_in)
        return stand_in

    os.environ[ONE_AT_A_TIME] = "1"  # a rank's process is its own
    with register_module_module_registration_hook(note), register_module_parameter_registration_hook(divert):
        yield
