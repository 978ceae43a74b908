"""Expert parallelism deals the routed experts of each layer among ranks, and sends each token to its experts' ranks.

A stack of experts becomes a DTensor that is split on its first axis, so it keeps its name and its whole shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from burnish.core.errors import BurnishError
from burnish.kernels.linear import LinearState
from burnish.models.experts import GroupedExperts
from burnish.parallel.exchange import all_to_all, deal_rows, gather_rows


@dataclass(frozen=True)
class _Peers:
    experts: ProcessGroup  # the ranks that together hold each expert once
    tensor: ProcessGroup  # those that have the same tokens
    stage: ProcessGroup  # all that run this layer


class DealtExperts(GroupedExperts):
    """DealtExperts is a mixin for an experts module that holds only one rank's experts."""

    peers: _Peers

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Send each token once, although tensor-parallel ranks all have it. A rank with no token sends a blank one."""
        group, tokens, inputs = self.peers.tensor, len(hidden_states), (hidden_states, top_k_index, top_k_weights)
        if blanks := -tokens % group.size() if tokens else group.size():
            inputs = tuple(F.pad(each, (0, 0, 0, blanks)) for each in inputs)  # type: ignore[assignment]
        if group.size() == 1:
            output = super().forward(*inputs)
        else:
            output = gather_rows(super().forward(*(deal_rows(each, group) for each in inputs)), group)
        return output[:tokens].clone() if blanks or output._is_view() else output  # FSDP's hooks need no view.

    def apply_experts(self: Any, rows: Tensor, experts: Tensor) -> Tensor:
        group, every = self.peers.experts, torch.arange(len(self.down_proj) + 1, device=rows.device)
        leaving = torch.searchsorted(experts, every).diff()  # the number of rows for each expert
        arriving = all_to_all(leaving, group)  # by the rank that sends them, and then by this rank's expert
        sent, received = torch.stack([leaving, arriving]).view(2, group.size(), -1).sum(2).tolist()
        own = (every[:-1] % (len(leaving) // group.size())).repeat_interleave(arriving, output_size=sum(received))
        # One blank row is added, so that a rank whose experts nobody chose makes the same passes as the others.
        own, order = F.pad(own, (0, 1)).sort(stable=True)
        rows = F.pad(all_to_all(rows, group, sent, received), (0, 0, 0, 1)).index_select(0, order)
        rows = super().apply_experts(rows, own)
        return all_to_all(torch.empty_like(rows).index_copy(0, order, rows)[:-1], group, received, sent)

    def most_tokens(self: Any, tokens: int) -> int:
        """Return the most tokens that any rank has, since all must call this layer on the same number of slices."""
        most = torch.tensor(tokens, device=self.down_proj.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, group=self.peers.stage)
        return int(most)


def routed_experts(network: Any) -> list[Any]:
    return [module for module in network.modules() if GroupedExperts.suits(module)]


def count_other_experts(layer: nn.Module) -> int:
    """Count the parameters of a layer's experts that were dealt to other ranks, and which this one never gathers."""
    modules = [module for module in layer.modules() if isinstance(module, DealtExperts)]
    sizes = [(sum(map(Tensor.numel, module.parameters())), module.peers.experts.size()) for module in modules]
    return sum(size - size // ways for size, ways in sizes)


def check_experts_can_be_dealt(networks: Sequence[Any], ways: int) -> None:
    """Refuse a run unless one of its models has experts, and all that have can deal them among `ways` ranks."""
    if not (modules := [module for network in networks for module in routed_experts(network)]):
        raise BurnishError(
            f"cluster.expert_parallel is {ways}, but this {networks[0].config.model_type} model is dense, or "
            "transformers does not hold its experts as plain stacks. Unset it."
        )
    if counts := [len(module.down_proj) for module in modules if len(module.down_proj) % ways]:
        raise BurnishError(
            f"cluster.expert_parallel is {ways}, which does not divide the {counts[0]} experts of a layer. "
            "Choose a number that does."
        )


def deal_experts(
    network: Any, mesh: DeviceMesh, tensor: DeviceMesh, stage: DeviceMesh, mode: LinearState, dtype: torch.dtype
) -> list[Any]:
    """Deal the experts that a network holds along the "experts" axis of `mesh`, and return their modules."""
    modules = [module for module in routed_experts(network) if list(module.parameters())]
    peers = _Peers(mesh.get_group("experts"), tensor.get_group(), stage.get_group())
    for module in modules:
        module.__class__ = type(f"Dealt{type(module).__name__}", (DealtExperts, type(module)), {})
        module.peers, module.mode, module.compute_dtype = peers, mode, dtype
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(dealt(weight, mesh), weight.requires_grad))
    return modules


def dealt(stack: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return a DTensor of which this rank holds its own experts' part."""
    return distribute_tensor(stack.detach(), mesh["experts"], [Shard(0)], src_data_rank=None)


def sharding_axis(stack: Any, ways: int) -> Shard:
    """Return the axis along which FSDP shards a rank's experts: their rows, if there are too few to go round."""
    return Shard(1 if len(stack.to_local()) % ways and stack.ndim > 1 and not stack.shape[1] % ways else 0)
