"""This module makes a model body's inputs: ids, positions and, for a vision-language model, pictures' features."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoProcessor, ProcessorMixin

from burnish.core.errors import BurnishError, first_line, need
from burnish.core.images import Expansion, Picture, Placed
from burnish.core.targets import Array
from burnish.core.tree import Tree
from burnish.kernels.device import free_memory
from burnish.kernels.linear import Linear, state_of
from burnish.models.source import Source
from burnish.models.tier import body_of
from burnish.models.tokenizer import load_corrected

CACHED_INFOS = 4096  # the most pictures whose PictureInfo is kept
WHOLE_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
VIDEO_CONFIG = "video_preprocessor_config.json"
MEMORY_SHARE = 0.1  # the share of the host's free memory that cached features may take
SAMPLED_VALUES = 64  # how many values of each weight are hashed, to notice that an encoder has changed


@dataclass(frozen=True)
class PictureInfo:
    expansion: Expansion  # the tokens that the picture expands to
    grid: Tensor | None  # [1, 3], for a model whose positions have three axes


class PictureProcessor:
    """A PictureProcessor wraps a model's transformers processor, which turns pictures into tokens and pixel values."""

    def __init__(self, source: Source, config: Any, options: Mapping[str, Any], fix_pattern: bool = True) -> None:
        name = source.path
        need("PIL", "vision", f"The vision-language model {name}")
        self._name, self._stock = name, load_corrected(partial(_open, source, config, **options), fix_pattern)
        self._video = _video_settings(source) if _takes_video(type(self._stock)) else None
        self.tokenizer = self._stock.tokenizer
        self.tokenizer.chat_template = self._stock.chat_template or self.tokenizer.chat_template
        self.placeholder = str(getattr(self._stock, "image_token", None) or "")
        self.feature_id: int = getattr(config, "image_token_id", -1)
        if not self.placeholder or self.feature_id in (None, -1):
            raise BurnishError(
                f"{name} ({config.model_type}) does not put a picture's features in place of an image token, so it "
                "cannot be trained with pictures. Choose another model, such as SmolVLM or Qwen3-VL."
            )
        self.reserved_ids = frozenset({self.feature_id, self.tokenizer.convert_tokens_to_ids(self.placeholder)})
        self._special = self.reserved_ids | {i for i, t in self.tokenizer.added_tokens_decoder.items() if t.special}
        known = set(self._stock.image_processor.valid_kwargs.__annotations__) - {"return_tensors", "device"}
        own = {"image_seq_len", "image_seq_length"} & vars(self._stock).keys()  # the tokens of a tile
        if unknown := options.keys() - known - own:
            raise BurnishError(
                f"vision.processor.{min(unknown)} is not an argument of the processor of {name}. "
                f"It takes {', '.join(sorted(known | own))}."
            )
        # These are given at each call too, since a processor may have defaults of its own for them.
        self._options = {name: value for name, value in options.items() if name not in own}
        self.description = self._stock.to_json_string() + repr(self._options)
        self._infos: dict[str, PictureInfo] = {}

    def __deepcopy__(self, _: object) -> "PictureProcessor":
        return self

    def expand(self, picture: Picture) -> Expansion:
        return self.info(picture).expansion

    def info(self, picture: Picture) -> PictureInfo:
        if (info := self._infos.get(picture.digest)) is None:
            inputs = self.inputs(self.placeholder, [picture])
            ids = inputs["input_ids"][0].tolist()
            special = [index for index, id_ in enumerate(ids) if id_ in self._special]
            start, end = special[0], special[-1] + 1
            text, before, after = (
                self.tokenizer.decode(part, skip_special_tokens=False, clean_up_tokenization_spaces=False)
                for part in (ids, ids[:start], ids[end:])
            )
            info = PictureInfo(Expansion(text, before, tuple(ids[start:end]), after), inputs.get("image_grid_thw"))
            if len(self._infos) >= CACHED_INFOS:
                self._infos = {}  # It is replaced whole, since conversations and tensor work are on different threads.
            self._infos[picture.digest] = info
        return info

    def inputs(self, text: str, pictures: Sequence[Picture]) -> dict[str, Any]:
        """Return the stock model's keyword arguments for one sequence."""
        try:
            images = [picture.image() for picture in pictures]
        except Exception as error:
            raise BurnishError(f"A picture cannot be read: {first_line(error)}. Replace its file.") from error
        try:
            process = partial(self._stock, add_special_tokens=False, return_tensors="pt")
            return dict(process(images=[images], text=[text], **self._options))
        except Exception as error:
            raise BurnishError(
                f"The processor of {self._name} refuses a picture of {images[0].width} by {images[0].height} pixels: "
                f"{first_line(error)}. Resize the picture, or change vision.processor."
            ) from error

    def save(self, folder: Path) -> None:
        """Save the processor with its tokenizer and template, and the settings of an omitted video processor."""
        self._stock.chat_template = self.tokenizer.chat_template  # which chat.template may have replaced
        self._stock.save_pretrained(folder)
        if self._video:
            (folder / VIDEO_CONFIG).write_text(json.dumps(self._video, indent=2))


def processor_files(source: Source) -> dict[str, str]:
    """Return the text of each of the processor's config files that the model has, by file name."""
    paths = {file: source.find(file) for file in (WHOLE_CONFIG, IMAGE_CONFIG, VIDEO_CONFIG)}
    return {file: path.read_text(encoding="utf-8") for file, path in paths.items() if path}


def _video_settings(source: Source) -> Any:
    """Return the video processor's settings, from the file that transformers would take them from."""
    files = {file: json.loads(text) for file, text in processor_files(source).items()}
    return files.get(WHOLE_CONFIG, {}).get("video_processor") or files.get(VIDEO_CONFIG) or files.get(IMAGE_CONFIG)


def _takes_video(kind: type[ProcessorMixin]) -> bool:
    return "video_processor" in inspect.signature(kind.__init__).parameters


def _open(source: Source, config: Any, /, **options: Any) -> Any:
    kind: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if kind is None or not _takes_video(kind):
        return source.load(AutoProcessor, **options)
    return source.load(without_video(kind), video_processor=None, **options)


def without_video(kind: Any) -> Any:
    """Return a subclass with no video processor, which needs torchvision. It has the same name, since that is saved."""
    parts = [part for part in kind.get_attributes() if part != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})


def has_encoder(config: Any) -> bool:
    return "vision_config" in config.sub_configs


def encoder_parameters(network: Any) -> list[nn.Parameter]:
    """Return every parameter outside the language model, which includes the projector's."""
    language = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    return [parameter for parameter in network.parameters() if parameter not in language]


class FeatureCache:
    """A FeatureCache keeps the features that one encoder gave each picture, and evicts the least recently used."""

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


# Caches are keyed by the encoder's weights, so a reference model or a sampler's copy reuses the policy's features.
_KEPT: WeakValueDictionary[str, FeatureCache] = WeakValueDictionary()


class Encoder:
    """An Encoder runs a network's vision encoder, and caches the features."""

    def __init__(self, network: Any, processor: Any) -> None:
        self._network, self._body, self._processor = network, body_of(network), processor
        self._cache: FeatureCache | None = None

    def features(self, pictures: Iterable[Picture]) -> dict[Picture, Tensor]:
        """Return each picture's [tokens, levels, width]. Level 0 replaces embeddings; the rest add to later layers."""
        parameters = encoder_parameters(self._network)
        self._cache = cache = _KEPT.setdefault(self._identity(parameters), FeatureCache())
        learns = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters)

        def features_of(picture: Picture, _: Tensor) -> Tensor:
            if learns and torch.is_grad_enabled():
                return self._encode(picture)
            if (features := cache.get(picture.digest)) is None:
                with torch.no_grad():
                    features = self._encode(picture)
                    cache.put(picture.digest, features)
            return features.to(self._network.device).detach()

        # A reentrant checkpoint runs forward with no gradient, so it reads the cache, and encodes in the backward pass.
        # An encoder's activations, which no token budget counts, are thus held for one picture at a time.
        anchor = torch.empty(0, device=self._network.device, requires_grad=True)
        encode = partial(checkpoint, features_of, use_reentrant=True) if learns else features_of
        return {picture: encode(picture, anchor) for picture in dict.fromkeys(pictures)}

    @torch.no_grad()
    def _identity(self, parameters: list[nn.Parameter]) -> str:
        samples = torch.cat([each.flatten()[:: max(each.numel() // SAMPLED_VALUES, 1)].float() for each in parameters])
        dtypes = {layer.compute_dtype for layer in self._body.modules() if isinstance(layer, Linear)}
        described = self._description, dtypes, samples.device.type
        return hashlib.sha256(samples.cpu().numpy().tobytes() + repr(described).encode()).hexdigest()

    @cached_property
    def _description(self) -> str:
        return self._processor.description + self._network.config.to_json_string()

    def _encode(self, picture: Picture) -> Tensor:
        taken = inspect.signature(self._body.get_image_features).parameters
        inputs = {
            name: value.to(self._network.device) if isinstance(value, Tensor) else value
            for name, value in self._processor.inputs(self._processor.placeholder, [picture]).items()
            if name in taken and name not in ("input_ids", "attention_mask")
        }
        # Decoding's packed weights are never used, or the features would depend on whether the sampler asked first.
        mode = state_of(self._body)
        decoding, mode.decoding = mode.decoding, False
        try:
            output = self._body.get_image_features(**inputs, return_dict=True)
        finally:
            mode.decoding = decoding
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels], 1)


def processor_of(network: Any) -> Any:
    """Return the PictureProcessor that `ModelFiles` gave a network, or None if the network reads only text."""
    return getattr(network, "picture_processor", None)


@dataclass(frozen=True)
class Rows:
    """Rows holds the inputs of one forward pass, with a row for each token."""

    ids: Tensor  # [rows]
    positions: Tensor  # [axes, rows]
    pictured: Tensor | None = None  # [rows], true where a feature stands in for the id
    features: Tensor | None = None  # [pictured rows, levels, width]

    def select(self, rows: Array) -> "Rows":
        index = torch.as_tensor(rows, device=self.ids.device)
        if self.pictured is None or self.features is None or not (pictured := self.pictured[index]).any():
            return Rows(self.ids[index], self.positions[:, index])
        features = self.features[(self.pictured.cumsum(0) - 1)[index][pictured]]
        return Rows(self.ids[index], self.positions[:, index], pictured, features)

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        ids, positions = torch.cat([part.ids for part in parts]), torch.cat([part.positions for part in parts], 1)
        if not (features := [part.features for part in parts if part.features is not None]):
            return cls(ids, positions)
        pictured = [torch.zeros_like(p.ids, dtype=torch.bool) if p.pictured is None else p.pictured for p in parts]
        return cls(ids, positions, torch.cat(pictured), torch.cat(features))


class VisionInputs:
    """VisionInputs makes the Rows of a tree and runs a model's body on them. For a text model it refuses pictures."""

    def __init__(self, network: Any) -> None:
        self._network, self._body, self.device = network, body_of(network), network.device
        self._tensor = partial(torch.as_tensor, device=self.device)
        self._processor = processor_of(network)
        self._encoder = Encoder(network, self._processor)
        self.axes = 3 if self._processor and hasattr(self._body, "get_rope_index") else 1

    def rows(self, tree: Tree, first: int = 0) -> Rows:
        """Return the tree's rows from `first` on. A picture that lies wholly before that row is not encoded."""
        ids, positions = (self._tensor(column[..., first:]) for column in (tree.ids, self.positions(tree)))
        if not (shown := [placed for placed in tree.media if placed.end > first]):
            return Rows(ids, positions)
        features = self._encoder.features(placed.picture for placed in shown)
        pictured, parts = np.zeros(len(tree.ids), dtype=bool), []
        for placed in shown:
            own = np.array(self._processor.expand(placed.picture).ids) == self._processor.feature_id
            if own.sum() != len(features[placed.picture]):
                raise BurnishError(
                    f"The processor gives a picture {own.sum()} tokens, but the model gives it "
                    f"{len(features[placed.picture])} features. Make the sizes in vision.processor agree with "
                    "the model, and with vision.processor.image_seq_len if it has that."
                )
            pictured[placed.start : placed.end] = own
            parts.append(features[placed.picture][int(pictured[placed.start : first].sum()) :])
        return Rows(ids, positions, self._tensor(pictured[first:]), torch.cat(parts))

    def positions(self, tree: Tree) -> Array:
        """Return position ids [axes, rows]. With three axes, a picture takes fewer positions than it has tokens."""
        positions = np.tile(tree.depth, (self.axes, 1))
        for placed in tree.media:
            if self._processor is None:
                raise BurnishError(
                    f"There are pictures, but this {self._network.config.model_type} model was opened for text only. "
                    "Choose a vision-language model; Qwen3.5 and Gemma 3 also need vision.enabled = true."
                )
            if tuple(tree.ids[placed.start : placed.end].tolist()) != self._processor.expand(placed.picture).ids:
                raise BurnishError(
                    f"A picture's tokens are not those that the processor of this {self._network.config.model_type} "
                    "model gives it. Every model of a run must have the same processor: set whatever differs "
                    "between theirs in vision.processor, which applies to them all."
                )
            if self.axes > 1:
                own = self._own_positions(placed.picture)
                positions[:, placed.start : placed.end] = positions[0, placed.start] + own[:, :-1]
                positions[:, placed.end : tree.end[placed.start]] += own[0, -1] - (placed.end - placed.start)
        return positions

    def shift(self, media: Sequence[Placed]) -> int:
        """Return how far the positions of the tokens after some pictures differ from their depths in the tree."""
        owns = [self._own_positions(placed.picture) for placed in media if self.axes > 1]
        return sum(int(own[0, -1]) - (own.shape[1] - 1) for own in owns)

    def read(self, rows: Rows, positioned: bool = True, **arguments: Any) -> Any:
        """Return the body's output for a batch of one. Unless `positioned`, the rows must be a whole sequence."""
        if positioned or self.axes > 1:
            arguments["position_ids"] = rows.positions[:, None] if self.axes > 1 else rows.positions
        if rows.pictured is None or rows.features is None:
            return self._body(input_ids=rows.ids[None], **arguments)
        embedded = self._network.get_input_embeddings()(rows.ids.masked_fill(rows.pictured, 0))
        first, *deeper = rows.features.to(embedded.dtype).unbind(1)
        arguments["inputs_embeds"] = embedded.index_put((rows.pictured,), first)[None]
        if deeper:  # Qwen3-VL's deep stack, which only the language model takes
            arguments |= {"visual_pos_masks": rows.pictured[None], "deepstack_visual_embeds": deeper}
            return self._network.get_decoder()(**arguments)
        if "token_type_ids" in inspect.signature(self._body.forward).parameters:  # Gemma 3 makes its mask from them.
            arguments["token_type_ids"] = rows.pictured[None].long()
        return self._body(**arguments)

    def _own_positions(self, picture: Picture) -> Array:
        """Return the model's positions [3, tokens + 1] for a leading picture and one token of text after it."""
        info = self._processor.info(picture)
        ids = torch.tensor([[*info.expansion.ids, -1]])
        kinds = (ids == self._processor.feature_id).int()
        positions, _ = self._body.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=info.grid)
        return positions[:, 0].numpy()
