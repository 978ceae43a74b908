"""A tier is a way to run a model's body: `fast` with a paged KV cache, or `general` with the stock attention."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.core.records import Call
from burnish.core.tree import Tree

SCORE = "score.weight"  # the head of a reward model, which is trained whole even beside adapters


class RouteRecorder(Protocol):
    """A RouteRecorder keeps a mixture's routes for each owner that a decoder names, such as a prompt or a call."""

    def fork(self, owner: Any, source: Any, length: int = ...) -> None:
        """Begin an owner's routes with those of another, or of its first `length` tokens."""

    def share(self, owner: Any, other: Any) -> None:
        """Give an owner the very routes of another, including those that are still to come."""

    def note(self, parts: Iterable[tuple[Any, int]]) -> None:
        """Give the rows of the pass that has just run to their owners, each with its count. None is no owner."""


class Decoder(Protocol):
    """A Decoder holds the KV cache of the replies in flight and, if it can reuse them, of finished ones."""

    route_log: RouteRecorder | None  # If it is given one, the decoder tells it whose rows each pass had.

    def step(self, calls: Sequence[Call], burst: int = 1) -> Tensor:
        """Return the hidden state that predicts each call's next token, [calls, width].

        A new call has sampled nothing. Any other call has sampled one token that the decoder has not yet read. Each
        call is given room in the cache for the `burst` tokens that will be drawn before the next step.
        """

    def leave(self, call: Call, finished: bool) -> None:
        """Remove a call from the batch. Its keys and values may stay cached only if it `finished`."""

    def continues(self, context: Sequence[int]) -> bool:
        """Return whether a context extends a prompt that is in the cache."""

    def limit(self, cache_tokens: int, expects_returns: bool) -> None:
        """Bound the cache. It grows to keep finished calls only if it `expects_returns`, which are later turns."""

    def clear(self) -> None:
        """Forget every call, and free the cache. Whatever does not depend on it, such as a CUDA graph, is kept."""


@runtime_checkable
class BurstDecoder(Decoder, Protocol):
    """A BurstDecoder can decode several tokens in a row, a burst, without waiting for the device."""

    def advance(self, ids: Tensor) -> Tensor:
        """Return the next hidden states of the last step's calls, given the `ids` [calls] just drawn for them."""


class Tier(Protocol):
    """A Tier runs a model's body, on a token tree for the learner and through a Decoder for the sampler."""

    name: str
    shares_prefixes: bool  # whether a common prefix is computed once
    cache_dtype: torch.dtype
    state_tokens: int  # the size of a cached recurrent state, in tokens of the KV cache; 0 if it caches none

    def hidden(self, tree: Tree) -> Tensor:
        """Return the last hidden state of every row of the tree, [rows, width]."""

    def decoder(self) -> Decoder: ...

    def cache_needed(self, context: Sequence[int]) -> tuple[set[int], int]:
        """Return a hash for each page that a context could share, and the number of tokens that it cannot share."""


def body_of(network: Any) -> Any:
    """Return the model without its output head."""
    inner = (child for child in network.children() if isinstance(child, PreTrainedModel))
    return network.base_model if network.base_model is not network else next(inner, network)


def head_of(network: Any) -> Any:
    """Return a model's last layer: its output head, or the score layer of a reward model."""
    return network.get_output_embeddings() or network.score


def decoder_layers(network: Any) -> list[GradientCheckpointingLayer]:
    """Return the outermost decoder layers. Checkpointing a layer within a layer would give a wrong gradient."""
    layers = [module for module in network.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    inner = {module for layer in layers for child in layer.children() for module in child.modules()}
    return [layer for layer in layers if layer not in inner]
