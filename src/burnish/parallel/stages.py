"""This module cuts a stock model into the stages of a pipeline.

A stage keeps every module, so that names stay as they are, but the parameters and buffers of other stages become plain
tensors on the meta device. A pass runs the model's own `forward` over one chunk, with stand-ins for all else, so masks
and positions are made as they always are.
"""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.core.errors import BurnishError
from burnish.models.files import quiet_transformers
from burnish.models.parity import agree, shrunken_copy
from burnish.models.rungs import replacing_forward
from burnish.models.tier import body_of, decoder_layers, head_of
from burnish.models.vision import processor_of
from burnish.parallel.cut import Cut


class Stage:
    """A Stage removes from a network, in place, what other stages hold, and runs the rest a chunk at a time."""

    def __init__(self, network: Any, cut: Cut) -> None:
        self.cut, self.chunk = cut, cut.own[-1]
        self._network = network
        self._received: Tensor | None = None
        self._layers: Any = _layer_list(network)
        self._layers.__class__ = _ChunkOfLayers
        self._before, self._after = _ends(network)
        self.width = network.get_input_embeddings().weight.shape[1]
        first, last = ({x for end in ends for x in end.parameters(False)} for ends in (self._before, self._after))
        names = {weight: name for name, weight in network.named_parameters() if weight in first & last}
        self.tied = list(names.values()) if {0, cut.last} & set(cut.own) else []  # Both ends hold these.
        self._sharing = [end for end in self._before + self._after if names.keys() & set(end.parameters(False))]
        self._own = _own_modules(network, cut)
        hollow(network, held_elsewhere(network, cut))

    def holds(self, name: str) -> bool:
        """Return whether this stage runs the module that has the parameter or buffer of this name."""
        return self._network.get_submodule(name.rpartition(".")[0]) in self._own

    def modules(self, chunk: int) -> list[nn.Module]:
        """Return the modules that hold a chunk's parameters."""
        ends = self._before * (chunk == 0) + self._after * (chunk == self.cut.last)
        layers = [self._layers.get_submodule(str(number)) for number in self.cut.layers(chunk, len(self._layers))]
        return [*layers, *ends, *(self._sharing if ends else [])]

    @contextlib.contextmanager
    def at(self, chunk: int, received: Tensor | None) -> Iterator[None]:
        """Choose the chunk that passes run, and give it the hidden states [rows, width] of the chunk before it."""
        self.chunk, self._received = chunk, received
        try:
            yield
        finally:
            self.chunk, self._received = self.cut.own[-1], None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Have the network run only the chosen chunk. With nothing received, it starts from a pattern of the ids."""
        inside = set(self._network.get_decoder().modules())
        others = self._before * (self.chunk != 0) + self._after * (self.chunk != self.cut.last)
        with contextlib.ExitStack() as undo:
            for module in filter(inside.__contains__, others):
                stand_in = partial(_pattern, module.embedding_dim) if isinstance(module, nn.Embedding) else _unchanged
                undo.enter_context(replacing_forward(module, stand_in))
            undo.callback(setattr, self._layers, "received", None)
            self._layers.running = self.cut.layers(self.chunk, len(self._layers))
            self._layers.received = self._received
            yield


class _ChunkOfLayers(nn.ModuleList):
    """A _ChunkOfLayers gives the model's loop a stand-in for each layer that is not `running`."""

    running: range
    received: Tensor | None

    def __iter__(self) -> Iterator[Any]:
        for number, layer in enumerate(self.children()):
            yield layer if number in self.running else _StandIn(layer, self.received, number < self.running.start)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class _StandIn:
    """A _StandIn has a layer's attributes. It returns its input, or before the chunk what that has received."""

    def __init__(self, layer: nn.Module, received: Tensor | None, is_before: bool) -> None:
        self._layer, self._output = layer, received if is_before else None

    def __call__(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states if self._output is None else self._output[None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _unchanged(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states


def _pattern(width: int, ids: Tensor) -> Tensor:
    return (ids[..., None] * torch.arange(1.0, width + 1, device=ids.device)).sin_()


def _layer_list(network: Any) -> nn.ModuleList:
    layers = decoder_layers(network)
    lists = (module for module in network.modules() if isinstance(module, nn.ModuleList))
    if (found := next((each for each in lists if list(each.children()) == layers), None)) is None:
        raise ValueError("its layers are not in one list")
    return found


def _ends(network: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return the modules with parameters that run before the layers, such as an encoder's, and those that run after."""
    layers, inside = set(_layer_list(network).modules()), set(network.get_decoder().modules())
    ends = [module for module in network.modules() if module not in layers and list(module.parameters(False))]
    if any(layers & set(end.modules()) for end in ends):
        raise ValueError("a module around its layers has parameters of its own")
    after = [end for end in ends if end is head_of(network) or (end in inside and not isinstance(end, nn.Embedding))]
    return [end for end in ends if end not in after], after


def _own_modules(network: Any, cut: Cut) -> set[nn.Module]:
    """Return all of a network's modules but those that only other stages run."""
    layers, (before, after) = decoder_layers(network), _ends(network)
    own = {number for chunk in cut.own for number in cut.layers(chunk, len(layers))}
    others = [module for number, layer in enumerate(layers) if number not in own for module in layer.modules()]
    return set(network.modules()).difference(others, before * (0 not in cut.own), after * (cut.last not in cut.own))


def held_elsewhere(network: Any, cut: Cut) -> dict[str, Tensor]:
    """Return, by name, the parameters and buffers that a stage has no use for. It keeps a tied weight's every name."""
    own = _own_modules(network, cut)
    kept = {tensor for module in own for tensor in (*module.parameters(False), *module.buffers(False))}
    named = (*network.named_parameters(remove_duplicate=False), *network.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in named if tensor not in kept}


def hollow(network: Any, tensors: Mapping[str, Tensor]) -> None:
    """Replace some parameters and buffers of a network by plain tensors of their shapes, on the meta device."""
    for name, tensor in tensors.items():
        owner, _, own_name = name.rpartition(".")
        delattr(module := network.get_submodule(owner), own_name)
        setattr(module, own_name, torch.empty_like(tensor, device="meta"))


def check_cut(network: Any, cut: Cut) -> None:
    """Refuse a model that cannot be cut like this. The network may be on the meta device."""
    depth, kind = len(decoder_layers(network)), network.config.get_text_config().model_type
    if depth <= cut.last:
        raise BurnishError(
            f"cluster.pipeline_parallel times pipeline_chunks is {cut.last + 1}, but this {kind} model has only "
            f"{depth} layers. Lower one of the two."
        )
    vision = network.config.vision_config if processor_of(network) else None
    if (stacked := len(getattr(vision, "deepstack_visual_indexes", None) or ())) > len(cut.layers(0, depth)):
        raise BurnishError(
            f"This {kind} model adds a picture's features after each of its first {stacked} layers, so its first "
            "chunk must have them all. Lower cluster.pipeline_parallel or pipeline_chunks."
        )
    if fault := _fault_of_cutting(network):
        raise BurnishError(
            f"cluster.pipeline_parallel is {cut.stages}, but this {kind} model cannot be cut into stages: {fault}. "
            "Use cluster.learners instead, which shards any model."
        )


@torch.no_grad()
def _fault_of_cutting(network: Any) -> str:
    """Say how a small random copy of a model differs when it is run in two chunks, or return "" if it does not."""
    weights = [weight for layer in decoder_layers(network) for weight in layer.parameters()]
    if len(set(weights)) < len(weights) or getattr(network.config.get_text_config(), "num_kv_shared_layers", None):
        return "its layers share weights, or keys and values"
    with quiet_transformers():
        if (small := shrunken_copy(network)) is None:
            return "no small copy of it could be made for the check"
        run = partial(body_of(small), input_ids=torch.tensor([[5, 9, 14, 3, 22, 7]]), use_cache=False)
        whole, hidden = run().last_hidden_state[0], None
        with contextlib.suppress(Exception):
            stage = Stage(small, Cut(chunks=2))
            for chunk in stage.cut.own:
                with stage.at(chunk, hidden), stage.running():
                    hidden = run().last_hidden_state[0].view(len(whole), stage.width)
            if hidden is not None and agree(hidden, whole):
                return ""
    return "more than one hidden state for each token passes between its layers"
