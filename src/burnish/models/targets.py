"""A target is a weight that can have a LoRA adapter: a linear layer's, the embedding, the head or a stack of experts.

An adapter is two factors, `down` and `up`. Each kind of target says how they are held, which suits the kernels, and how
peft's files lay them out.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.kernels.embedding import adapt_embedding
from burnish.kernels.linear import DOWN, UP, adapt, state_of
from burnish.models.experts import STACK_ADAPTER, StackAdapter, expert_stacks
from burnish.models.tier import head_of

Factors = tuple[Tensor, Tensor]  # down and up
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Target:
    """A Target is a linear layer, whose factors are [rank, inputs] and [outputs, rank]. Subclasses are other kinds."""

    name: str
    inputs: int
    outputs: int
    transposed: bool = False  # whether the weight is stored as [inputs, outputs], as GPT-2's are

    @property
    def weight(self) -> str:
        """Return the name of the stock model's parameter."""
        return f"{self.name}.weight"

    @property
    def factors(self) -> tuple[str, str]:
        """Return the names of the adapter's two parameters."""
        return self.name + DOWN, self.name + UP

    def shapes(self, rank: int) -> tuple[Shape, Shape]:
        return (rank, self.inputs), (self.outputs, rank)

    def start(self, rank: int, generator: torch.Generator) -> Factors:
        """Return the factors of a new adapter, which changes nothing. They are drawn as peft draws them."""
        (down, up), bound = self.shapes(rank), self.inputs**-0.5
        return torch.empty(down).uniform_(-bound, bound, generator=generator), torch.zeros(up)

    def attach(self, network: Any, down: Tensor, up: Tensor, scale: float) -> None:
        mode = state_of(network)
        adapt(network.get_submodule(self.name), down, up, scale, lambda: mode.adapted)

    def merged(self, base: Tensor, factors: Mapping[str, Tensor], scale: float) -> Tensor:
        """Return the weight with its adapter added, in fp32."""
        down, up = (factors[name].to(base.device) for name in self.factors)
        return self._add(base.float(), down, up, scale)

    def _add(self, base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        change = scale * up @ down
        return base + (change.T if self.transposed else change)

    def peft_names(self, adapted: Collection[str]) -> tuple[str, str]:
        """Return the names of the factors in the file of an adapter whose targets are named `adapted`."""
        return self.factors

    def to_peft(self, down: Tensor, up: Tensor) -> Factors:
        return down, up

    def from_peft(self, down: Tensor, up: Tensor) -> Factors:
        return down, up

    def peft_shapes(self, rank: int) -> list[torch.Size]:
        return [each.shape for each in self.to_peft(*(torch.empty(size, device="meta") for size in self.shapes(rank)))]


class HeadTarget(Target):
    """A HeadTarget is the output head."""

    def _add(self, base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        return base.addmm(up, down, alpha=scale)


class EmbeddingTarget(Target):
    """An EmbeddingTarget is the input embedding. Its `down` is a table [vocabulary, rank], which peft transposes."""

    def shapes(self, rank: int) -> tuple[Shape, Shape]:
        return (self.inputs, rank), (self.outputs, rank)

    def start(self, rank: int, generator: torch.Generator) -> Factors:
        down, up = self.shapes(rank)
        return torch.zeros(down), torch.randn(up, generator=generator)

    def attach(self, network: Any, down: Tensor, up: Tensor, scale: float) -> None:
        mode = state_of(network)
        adapt_embedding(network.get_submodule(self.name), down, up, scale, lambda: mode.adapted)

    def _add(self, base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        return base.addmm(down, up.T, alpha=scale)

    def peft_names(self, adapted: Collection[str]) -> tuple[str, str]:
        return f"{self.name}.lora_embedding_A", f"{self.name}.lora_embedding_B"

    def to_peft(self, down: Tensor, up: Tensor) -> Factors:
        return down.T, up

    def from_peft(self, down: Tensor, up: Tensor) -> Factors:
        return down.T, up


@dataclass(frozen=True)
class StackTarget(Target):
    """A StackTarget is a stack of routed experts. Its factors are stacks too, with an adapter for each expert.

    peft flattens them, to [experts * rank, inputs] and to [outputs, rank * experts].
    """

    experts: int = 1
    later: tuple[str, ...] = ()  # the parameters of the same module that come after this one
    doubled: bool = False  # whether it has twice the rank, which is what peft makes of gate_proj and up_proj

    @property
    def weight(self) -> str:
        return self.name

    @property
    def factors(self) -> tuple[str, str]:
        return self.name + STACK_ADAPTER + DOWN, self.name + STACK_ADAPTER + UP

    def shapes(self, rank: int) -> tuple[Shape, Shape]:
        rank *= 2 if self.doubled else 1
        return (self.experts, rank, self.inputs), (self.experts, self.outputs, rank)

    def attach(self, network: Any, down: Tensor, up: Tensor, scale: float) -> None:
        owner, _, stack = self.name.rpartition(".")
        network.get_submodule(owner).add_module(stack + STACK_ADAPTER, StackAdapter(down, up, scale))

    def _add(self, base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        return base.baddbmm(*((down.mT, up.mT) if self.transposed else (up, down)), alpha=scale)

    def peft_names(self, adapted: Collection[str]) -> tuple[str, str]:
        # peft wraps the module once for each adapted stack, so the earlier stack's factors lie one level deeper.
        wrapper = self.name.rpartition(".")[0] + ".base_layer" * sum(name in adapted for name in self.later)
        return wrapper + DOWN, wrapper + UP

    def to_peft(self, down: Tensor, up: Tensor) -> Factors:
        return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)

    def from_peft(self, down: Tensor, up: Tensor) -> Factors:
        return down.unflatten(0, (self.experts, -1)), up.unflatten(1, (-1, self.experts)).permute(2, 0, 1)


def every_target(network: Any) -> dict[str, Target]:
    """Return, by name, each weight of a network into which an adapter could be merged."""
    uses = Counter(weight for _, weight in network.named_parameters(remove_duplicate=False))
    found, stacks, last = list[Target](), expert_stacks(network), head_of(network)
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    for name, module in network.named_modules():
        if module is embedding and _only_looks_up(module):
            found.append(EmbeddingTarget(name, *module.weight.shape))
        elif module is head and isinstance(module, nn.Linear):
            found.append(HeadTarget(name, module.in_features, module.out_features))
        elif isinstance(module, nn.Linear | Conv1D) and module is not last and uses[module.weight] == 1:
            found.append(linear_target(name, module))
        own = dict(module.named_parameters(name, recurse=False))
        for index, (stack, weight) in enumerate(own.items()):
            if stack in stacks:
                experts, outputs, inputs = weight.mT.shape if module.is_transposed else weight.shape
                found.append(StackTarget(stack, inputs, outputs, module.is_transposed, experts, (*own,)[index + 1 :]))
    return {target.name: target for target in found}


def linear_target(name: str, layer: Any) -> Target:
    transposed = isinstance(layer, Conv1D)
    outputs, inputs = layer.weight.T.shape if transposed else layer.weight.shape
    return Target(name, inputs, outputs, transposed)


def _only_looks_up(embedding: Any) -> bool:
    """Return whether an embedding returns rows of its weight as they are, or times a scale, as Gemma's does."""
    return (type(embedding) is nn.Embedding or hasattr(embedding, "embed_scale")) and embedding.max_norm is None


def to_peft(targets: Mapping[str, Target], factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the factors of some targets under the names, and in the shapes, that peft's file gives them."""
    stored: dict[str, Tensor] = {}
    for target in targets.values():
        laid_out = target.to_peft(*(factors[name] for name in target.factors))
        stored.update(zip(target.peft_names(targets), laid_out, strict=True))
    return stored


def from_peft(targets: Mapping[str, Target], stored: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Return the factors of some targets as they are trained, from a file of peft's whose names have a `prefix`."""
    factors: dict[str, Tensor] = {}
    for target in targets.values():
        laid_out = target.from_peft(*(stored[prefix + name] for name in target.peft_names(targets)))
        factors.update(zip(target.factors, laid_out, strict=True))
    return factors


def peft_shapes(targets: Mapping[str, Target], rank: int) -> dict[str, torch.Size]:
    """Return the shape of each factor in the file of an adapter of these targets, by its name there."""
    pairs = (zip(target.peft_names(targets), target.peft_shapes(rank), strict=True) for target in targets.values())
    return {name: shape for pair in pairs for name, shape in pair}


def is_named(name: str, endings: Collection[str]) -> bool:
    """Return whether a dotted name ends in one of `endings`, which is how peft matches its targets."""
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))
