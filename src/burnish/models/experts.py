"""This module runs the experts of a mixture as grouped products, and computes their load-balancing loss.

The loss is taken over each episode. transformers takes it over a whole forward pass, and as it is a product of two
means, it would then change with the micro-batch split, the sharing of prefixes and the number of ranks.
"""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.core.errors import BurnishError
from burnish.core.targets import Array, Targets
from burnish.core.tree import Tree
from burnish.kernels.embedding import look_up
from burnish.kernels.linear import LinearState
from burnish.kernels.matmul import grouped_linear
from burnish.kernels.nf4 import NF4, grouped_nf4_linear
from burnish.kernels.shards import local

RouterLogits = list[tuple[Tensor, ...]]  # for each pass through the decoder, every router's logits, [rows, experts]
STACK_ADAPTER = "_adapter"  # A stack's adapter lies beside it, under its name with this ending.


class StackAdapter(nn.Module):
    """A StackAdapter is a LoRA adapter for each expert of a stack, and runs as two more grouped products."""

    def __init__(self, down: Tensor, up: Tensor, scale: float) -> None:
        """Hold `down` [experts, rank, inputs] and `up` [experts, outputs, rank] as parameters."""
        super().__init__()
        self.lora_A, self.lora_B = nn.ParameterDict({"weight": down}), nn.ParameterDict({"weight": up})
        self.lora_scale = scale

    def forward(self, output: Tensor, rows: Tensor, ends: Tensor, mode: LinearState) -> Tensor:
        """Add the adapter's part to the stack's `output`. The sum is in fp32, since bf16 would lose a small change."""
        for factor in (self.lora_A["weight"], self.lora_B["weight"]):
            rows = grouped_linear(rows, factor, partial(mode.copy_of, [factor], rows.dtype), ends, False)
        return output.float().add(rows, alpha=self.lora_scale)


class GroupedExperts(nn.Module):
    """GroupedExperts is a mixin that gives a transformers experts module a `forward` made of grouped products."""

    compute_dtype: torch.dtype
    mode: LinearState

    @staticmethod
    def suits(module: Any) -> bool:
        described = all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))
        return described and not getattr(module, "has_post_expert_norm", False)

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, chosen = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        rows = self.apply_experts(look_up(hidden_states.float(), order // chosen).to(self.compute_dtype), experts)
        by_token = torch.empty_like(rows).index_copy(0, order, rows).view(tokens, chosen, -1)
        return (by_token * top_k_weights.float()[..., None]).sum(1).to(hidden_states.dtype)

    def apply_experts(self: Any, rows: Tensor, experts: Tensor) -> Tensor:
        """Pass each of the rows through its one of `experts` [rows], by which they are sorted."""
        held = torch.arange(len(local(self.down_proj)), device=rows.device)
        ends = torch.searchsorted(experts, held, right=True, out_int32=True)
        rows = self._adapted(rows, _first_stack(self), experts, ends)
        rows = self._apply_gate(rows) if self.has_gate else self.act_fn(rows)
        return self._adapted(rows.to(self.compute_dtype), "down_proj", experts, ends)

    def _adapted(self: Any, rows: Tensor, name: str, experts: Tensor, ends: Tensor) -> Tensor:
        output, adapter = self._project(rows, name, experts, ends), getattr(self, name + STACK_ADAPTER, None)
        return output if adapter is None or not self.mode.adapted else adapter(output, rows, ends, self.mode)

    def _project(self: Any, rows: Tensor, name: str, experts: Tensor, ends: Tensor) -> Tensor:
        stack, mode, dtype = getattr(self, name), self.mode, self.compute_dtype
        if isinstance(stack, NF4):
            output = grouped_nf4_linear(rows, stack, ends)
        else:
            output = grouped_linear(rows, stack, lambda: mode.copy_of([stack], dtype), ends, self.is_transposed)
        return (output + local(getattr(self, f"{name}_bias"))[experts]).to(dtype) if self.has_bias else output


def expert_stacks(network: Any) -> set[str]:
    """Return the names of the stacked weights that `GroupedExperts` multiplies by."""
    modules = {name: module for name, module in network.named_modules() if GroupedExperts.suits(module)}
    return {f"{name}.{stack}" for name, module in modules.items() for stack in (_first_stack(module), "down_proj")}


def has_stack_adapter(module: nn.Module) -> bool:
    return any(isinstance(child, StackAdapter) for child in module.children())


def _first_stack(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


class Routers:
    """Routers records a network's router logits for the balancing loss. The network may be on the meta device."""

    def __init__(self, network: Any) -> None:
        self._decoder, text = network.get_decoder(), network.config.get_text_config()
        recorder = getattr(self._decoder, "can_record_outputs", {}).get("router_logits")
        kind = getattr(recorder, "target_class", None)
        routers = [module for module in self._decoder.modules() if kind and isinstance(module, kind)]
        self._chosen: int = getattr(network, "num_experts_per_tok", 0) or getattr(text, "num_experts_per_tok", 0)
        refusal = f"experts.balance is set, but this {text.model_type} model"
        if not routers:
            raise BurnishError(f"{refusal} is dense, or transformers does not report its routers. Set it to 0.")
        # Families with no such loss choose by sigmoids, biases or groups, and not by the largest logits.
        if not (self._chosen and hasattr(inspect.getmodule(kind), "load_balancing_loss_func")):
            raise BurnishError(f"{refusal} has no balancing loss in transformers. Set it to 0.")
        self._count, self._refusal, self._first = len(routers), refusal, routers[0]

    @property
    def experts(self) -> int:
        """Return the number of a layer's experts, which is that of the rows of a router's last matrix."""
        weights: list[Any] = [getattr(module, "weight", None) for module in self._first.modules()]
        return [len(weight) for weight in weights if isinstance(weight, Tensor) and weight.ndim == 2][-1]

    @contextlib.contextmanager
    def recording(self) -> Iterator[RouterLogits]:
        """Record the router logits of one forward pass over a tree. Layers that are recomputed are not recorded."""
        recorded: RouterLogits = []

        def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"output_router_logits": True}

        asking = self._decoder.register_forward_pre_hook(ask, with_kwargs=True)
        with asking, self._decoder.register_forward_hook(lambda _, __, out: recorded.append(out["router_logits"])):
            yield recorded

    def balance(self, recorded: RouterLogits, tree: Tree, targets: Targets[Array]) -> Tensor:
        """Return the load-balancing loss of each episode that was packed into this tree, [episodes].

        It is experts * sum(f * P), where f is the share of rows that chose an expert and P is its mean probability,
        both over every layer (Fedus et al. 2021, equation 4). Even routing gives the number chosen for each token.
        """
        # A tier makes one pass over the whole tree, or else one over each leaf's path.
        passes = [np.arange(len(tree.ids))] if len(recorded) == 1 else tree.leaf_paths()
        if any(len(layers) != self._count for layers in recorded):
            raise self._not_one_logit()
        by_pass = zip(recorded, passes, strict=True)
        routing = torch.cat([self.routing(layers, len(rows), layers[0].device) for layers, rows in by_pass])
        place = np.unique(np.concatenate(passes), return_index=True)[1]  # where each row was first computed
        return self.balance_of(routing, tree, targets, place)

    def balance_of(self, routing: Tensor, tree: Tree, targets: Targets[Array], place: Array | None = None) -> Tensor:
        """Return the same losses from the `routing` of all layers, whose rows are the tree's, or lie at `place`."""
        path_of = dict(zip(np.unique(targets.call).tolist(), tree.paths, strict=False))  # Filler paths come last.
        own = [
            np.unique(np.concatenate([path_of[call] for call in np.unique(targets.call[rows]).tolist()]))
            for rows in targets.episode_rows()
        ]
        index = np.concatenate(own) if place is None else place[np.concatenate(own)]
        gathered = routing.index_select(0, torch.as_tensor(index, device=routing.device))
        means = torch.stack([part.mean(0) for part in gathered.split(list(map(len, own)))])
        return means.shape[-1] * (means[:, 0] * means[:, 1]).sum(-1)

    def _not_one_logit(self) -> BurnishError:
        return BurnishError(f"{self._refusal} does not give each token one logit for each expert. Set it to 0.")

    def routing(self, layers: tuple[Tensor, ...], rows: int, device: torch.device) -> Tensor:
        """Return [rows, 2, experts]: whether each expert was chosen, and its probability, as means over the layers.

        Given only some of the model's layers, this is their part of those means.
        """
        shape = rows, layers[0].shape[-1] if layers else self.experts
        if any(logits.shape != shape for logits in layers):
            raise self._not_one_logit()
        chosen = probability = torch.zeros(shape, device=device)
        for logits in layers:
            probabilities = logits.float().softmax(-1)
            top = probabilities.detach().topk(self._chosen).indices
            chosen = chosen.scatter_add(1, top, torch.ones_like(top, dtype=chosen.dtype))
            probability = probability + probabilities
        return torch.stack([chosen, probability], 1) / self._count
