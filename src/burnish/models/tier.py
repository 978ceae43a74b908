"""The two ways of running a stock model's body: what they have in common."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.core.records import Call
from burnish.core.tree import Tree


class Decoder(Protocol):
    """Holds the cache of the replies in flight and, if it can reuse it, of finished ones."""

    def step(self, calls: Sequence[Call], burst: int = 1) -> Tensor:
        """The hidden state that predicts each call's next token, [calls, width].

        A call that is new has sampled nothing; any other has sampled one token more than it has been given.
        Each is given room in the cache for the `burst` tokens that will be drawn before the next step.
        """

    def leave(self, call: Call, finished: bool) -> None:
        """A call will not be given again. Nothing is kept of one that did not finish."""

    def continues(self, context: Sequence[int]) -> bool:
        """Whether a context goes on from one that is kept."""

    def limit(self, cache_tokens: int, expects_returns: bool) -> None:
        """Bound the cache. Unless it `expects_returns`, finished calls only have the room that others leave free."""

    def clear(self) -> None:
        """Forget every call, and free the cache. What does not depend on it, such as a graph, is kept."""


@runtime_checkable
class BurstDecoder(Decoder, Protocol):
    def advance(self, ids: Tensor) -> Tensor:
        """The next hidden states of the same calls, given the tokens drawn for them. It never waits for the device."""


class Tier(Protocol):
    name: str
    shares_prefixes: bool  # whether a common prefix is computed once
    cache_dtype: torch.dtype

    def hidden(self, tree: Tree) -> Tensor:
        """The last hidden state of every row, [rows, width]."""

    def decoder(self) -> Decoder: ...

    def cache_needed(self, context: Sequence[int]) -> tuple[set[int], int]:
        """A name for each page of cache that a context would share with others, and the tokens that it needs alone."""


def body_of(network: Any) -> Any:
    """The model without its output head."""
    inner = (child for child in network.children() if isinstance(child, PreTrainedModel))
    return network.base_model if network.base_model is not network else next(inner, network)


def decoder_layers(network: Any) -> list[GradientCheckpointingLayer]:
    """The outermost ones: to checkpoint a layer within a layer would give a wrong gradient."""
    layers = [module for module in network.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    inner = {module for layer in layers for child in layer.children() for module in child.modules()}
    return [layer for layer in layers if layer not in inner]
