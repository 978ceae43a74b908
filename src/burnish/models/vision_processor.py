"""A model's stock processor, asked about one picture at a time."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoProcessor, ProcessorMixin

from burnish.core.errors import BurnishError, first_line, need
from burnish.core.images import Expansion, Picture
from burnish.models.source import Source
from burnish.models.tokenizer import load_corrected

REMEMBERED = 4096  # pictures whose outlines are kept
WHOLE_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
VIDEO_CONFIG = "video_preprocessor_config.json"


@dataclass(frozen=True)
class Outline:
    """All that is known of a picture without its pixels."""

    expansion: Expansion
    grid: Tensor | None  # [1, 3], of its patches, where positions have three axes


class PictureProcessor:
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
        self._outlines: dict[str, Outline] = {}

    def __deepcopy__(self, _: object) -> "PictureProcessor":
        return self

    def expand(self, picture: Picture) -> Expansion:
        return self.outline(picture).expansion

    def outline(self, picture: Picture) -> Outline:
        if (outline := self._outlines.get(picture.digest)) is None:
            inputs = self.inputs(self.placeholder, [picture])
            ids = inputs["input_ids"][0].tolist()
            special = [index for index, id_ in enumerate(ids) if id_ in self._special]
            start, end = special[0], special[-1] + 1
            text, before, after = (
                self.tokenizer.decode(part, skip_special_tokens=False, clean_up_tokenization_spaces=False)
                for part in (ids, ids[:start], ids[end:])
            )
            outline = Outline(Expansion(text, before, tuple(ids[start:end]), after), inputs.get("image_grid_thw"))
            if len(self._outlines) >= REMEMBERED:
                self._outlines = {}  # replaced whole, because conversations and tensor work are on different threads
            self._outlines[picture.digest] = outline
        return outline

    def inputs(self, text: str, pictures: Sequence[Picture]) -> dict[str, Any]:
        """What the stock model takes for one sequence."""
        try:
            images = [picture.image() for picture in pictures]
        except Exception as error:
            raise BurnishError(f"A picture cannot be read: {first_line(error)}. Replace its file.") from error
        try:
            return dict(
                self._stock(
                    images=[images], text=[text], add_special_tokens=False, return_tensors="pt", **self._options
                )
            )
        except Exception as error:
            raise BurnishError(
                f"The processor of {self._name} refuses a picture of {images[0].width} by {images[0].height} pixels: "
                f"{first_line(error)}. Resize the picture, or change vision.processor."
            ) from error

    def save(self, folder: Path) -> None:
        """With its tokenizer and template. The settings of a video processor that was left out are passed on."""
        self._stock.chat_template = self.tokenizer.chat_template  # which chat.template may have replaced
        self._stock.save_pretrained(folder)
        if self._video:
            (folder / VIDEO_CONFIG).write_text(json.dumps(self._video, indent=2))


def processor_files(source: Source) -> dict[str, str]:
    """The text of those that a model has."""
    paths = {file: source.find(file) for file in (WHOLE_CONFIG, IMAGE_CONFIG, VIDEO_CONFIG)}
    return {file: path.read_text(encoding="utf-8") for file, path in paths.items() if path}


def _video_settings(source: Source) -> Any:
    """From wherever transformers would take them."""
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
    """A processor's class, less its video processor, which needs torchvision. It keeps its name, which is saved."""
    parts = [part for part in kind.get_attributes() if part != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
