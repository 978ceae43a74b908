"""A stack of experts as two grouped products, which never wait for the host, and so can be part of a graph."""

from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels.embedding import look_up
from burnish.kernels.grouped import grouped_linear
from burnish.kernels.linear import Mode


class GroupedExperts(nn.Module):
    """It is mixed into the modules that take transformers' interface for experts, whose attributes describe them."""

    compute_dtype: torch.dtype
    mode: Mode

    @staticmethod
    def suits(module: Any) -> bool:
        described = all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))
        return described and not getattr(module, "has_post_expert_norm", False)

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (tokens, chosen), device = top_k_index.shape, hidden_states.device
        experts, order = top_k_index.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(self.down_proj), device=device), right=True, out_int32=True)
        rows = look_up(hidden_states.float(), order // chosen).to(self.compute_dtype)
        rows = self._project(rows, _first_stack(self), experts, ends)
        rows = self._apply_gate(rows) if self.has_gate else self.act_fn(rows)
        rows = self._project(rows, "down_proj", experts, ends)
        by_token = torch.empty_like(rows).index_copy(0, order, rows).view(tokens, chosen, -1)
        return (by_token * top_k_weights.float()[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self: Any, rows: Tensor, name: str, experts: Tensor, ends: Tensor) -> Tensor:
        stack, mode, dtype = getattr(self, name), self.mode, self.compute_dtype
        output = grouped_linear(rows, stack, lambda: mode.copy_of([stack], dtype), ends, self.is_transposed)
        return (output + getattr(self, f"{name}_bias")[experts]).to(dtype) if self.has_bias else output


def expert_stacks(network: Any) -> set[str]:
    """Name the weights that `GroupedExperts` multiplies by."""
    modules = {name: module for name, module in network.named_modules() if GroupedExperts.suits(module)}
    return {f"{name}.{stack}" for name, module in modules.items() for stack in (_first_stack(module), "down_proj")}


def _first_stack(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"
