"""A picture's features, computed once for as long as the encoder's weights stay the same."""

import hashlib
import inspect
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.core.images import Picture
from burnish.kernels.device import free_memory
from burnish.kernels.linear import Linear
from burnish.models.tier import body_of

MEMORY_SHARE = 0.1  # of the host's free memory
SAMPLED = 64  # numbers of each weight, by which a change is noticed


def has_encoder(config: Any) -> bool:
    return "vision_config" in config.sub_configs


def encoder_parameters(network: Any) -> list[nn.Parameter]:
    """All but the language model's, so the projector's too."""
    language = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    return [parameter for parameter in network.parameters() if parameter not in language]


class Kept:
    """The features that one set of weights gave, least recently used first."""

    def __init__(self) -> None:
        self._features: dict[str, Tensor] = {}
        self._room = MEMORY_SHARE * free_memory(torch.device("cpu"))

    def get(self, digest: str) -> Tensor | None:
        if digest in self._features:
            self._features[digest] = self._features.pop(digest)
        return self._features.get(digest)

    def put(self, digest: str, features: Tensor) -> None:
        self._features[digest] = features.cpu()
        self._room -= features.nbytes
        while self._room < 0:
            self._room += self._features.pop(next(iter(self._features))).nbytes


# By the encoder's weights, so that a reference model, or a sampler's own copy, encodes nothing that the policy has.
_KEPT: WeakValueDictionary[str, Kept] = WeakValueDictionary()


class Encoder:
    def __init__(self, network: Any, processor: Any) -> None:
        self._network, self._body, self._processor = network, body_of(network), processor
        self._kept: Kept | None = None

    def features(self, pictures: Iterable[Picture]) -> dict[Picture, Tensor]:
        """Each is [tokens, levels, width]. The first level replaces an embedding; others are added after layers."""
        parameters = encoder_parameters(self._network)
        self._kept = kept = _KEPT.setdefault(self._identity(parameters), Kept())
        learns = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters)

        def look(picture: Picture, _: Tensor) -> Tensor:
            if learns and torch.is_grad_enabled():
                return self._encode(picture)
            if (features := kept.get(picture.digest)) is None:
                with torch.no_grad():
                    kept.put(picture.digest, features := self._encode(picture))
            return features.to(self._network.device).detach()

        # A reentrant checkpoint goes forward with no gradient, so from the cache, and encodes in the backward pass.
        # An encoder's activations, which no token budget counts, are thus held for one picture at a time.
        anchor = torch.empty(0, device=self._network.device, requires_grad=True)
        return {
            picture: checkpoint(look, picture, anchor, use_reentrant=True) if learns else look(picture, anchor)
            for picture in dict.fromkeys(pictures)
        }

    @torch.no_grad()
    def _identity(self, parameters: list[nn.Parameter]) -> str:
        samples = torch.cat([each.flatten()[:: max(each.numel() // SAMPLED, 1)].float() for each in parameters])
        dtypes = {layer.compute_dtype for layer in self._linear_layers()}
        described = self._description, dtypes, samples.device.type
        return hashlib.sha256(samples.cpu().numpy().tobytes() + repr(described).encode()).hexdigest()

    @cached_property
    def _description(self) -> str:
        return self._processor.description + self._network.config.to_json_string()

    def _linear_layers(self) -> list[Linear]:
        return [module for module in self._body.modules() if isinstance(module, Linear)]

    def _encode(self, picture: Picture) -> Tensor:
        taken = inspect.signature(self._body.get_image_features).parameters
        inputs = {
            name: value.to(self._network.device) if isinstance(value, Tensor) else value
            for name, value in self._processor.inputs(self._processor.placeholder, [picture]).items()
            if name in taken and name not in ("input_ids", "attention_mask")
        }
        # Never from the copies that decoding uses, or the features would depend on who asked first.
        modes = [(layer.mode, layer.mode.decoding) for layer in self._linear_layers()[:1]]
        try:
            for mode, _ in modes:
                mode.decoding = False
            output = self._body.get_image_features(**inputs, return_dict=True)
        finally:
            for mode, decoding in modes:
                mode.decoding = decoding
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels], 1)
