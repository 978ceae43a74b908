"""Reading and writing a model's files, with errors that say what to do."""

import contextlib
import copy
import hashlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from burnish.core.errors import BurnishError, first_line
from burnish.kernels.device import device_of
from burnish.kernels.machine import is_out_of_memory
from burnish.models.intercepting import intercepting
from burnish.models.settings import VisionSettings
from burnish.models.vision_encoder import encoder_parameters, has_encoder
from burnish.models.vision_processor import PictureProcessor, processor_files


@dataclass(frozen=True)
class ModelFiles:
    """All that can be known of a model without reading its weights."""

    name: str
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]
    generation: Any = None
    processor: PictureProcessor | None = None  # None for a model that reads only text
    train_encoder: bool = False
    unread: Mapping[str, str] = field(default_factory=dict)  # the files of a processor that is only passed on

    @classmethod
    def open(cls, name: str, vision: VisionSettings | None = None) -> "ModelFiles":
        _check_folder(name)
        vision = vision or VisionSettings()
        with reading_model(name):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            processor = PictureProcessor(name, config, vision.processor) if _sees(name, config, vision) else None
            tokenizer = (
                processor.tokenizer if processor else AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            )
            unread = processor_files(name) if processor is None and has_encoder(config) else {}
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise BurnishError(f"The model {name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
        declared = [getattr(source, "eos_token_id", None) for source in (config, config.get_text_config(), tokenizer)]
        generation = None
        with contextlib.suppress(OSError):  # many models have no generation config
            generation = GenerationConfig.from_pretrained(name)
            declared.append(generation.eos_token_id)
        stop_ids = {id_ for ids in declared for id_ in (ids if isinstance(ids, list) else [ids]) if id_ is not None}
        return cls(name, config, tokenizer, frozenset(stop_ids), generation, processor, vision.train_encoder, unread)

    @property
    def context_length(self) -> int | None:
        text = self.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Beyond this, every position's rotation depends on the longest sequence in the batch.
            return rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
        return getattr(text, "max_position_embeddings", None)

    def detokenise(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def fingerprint(self) -> str:
        """Of what turns tasks into ids and ends a reply."""
        parts = sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template, sorted(self.stop_ids)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def count_parameters(self) -> int:
        return self.skeleton.num_parameters()

    @cached_property
    def skeleton(self) -> Any:
        """The model with no memory behind its weights."""
        with reading_model(self.name), torch.device("meta"):
            return self._prepared(self._loader.from_config(copy.deepcopy(self.config)))

    def empty_network(self) -> Any:
        """The network as `load_network` would give it, with no memory behind it."""
        with reading_model(self.name), torch.device("meta"):
            return self._prepared(self._loader.from_config(copy.deepcopy(self.config), **self._as_trained))

    def load_network(self, device: torch.device, narrow: Collection[str] = ()) -> Any:
        """Return the stock model, with dropout off for good. It is in fp32, but for the weights named `narrow`.

        Each weight takes its type and goes to its device as it is read, so the host never holds a whole copy.
        """

        def place(name: str, parameter: nn.Parameter) -> None:
            parameter.data = parameter.data.to(device, torch.bfloat16 if name in narrow else parameter.dtype)

        as_read = device_of(device).in_host_memory and not narrow
        placing = contextlib.nullcontext() if as_read else intercepting(type(self.skeleton), place)
        with reading_model(self.name), placing:
            # Left to itself, transformers would fetch kernels from the hub for a model that is on a GPU.
            loaded: Any = self._loader.from_pretrained(
                self.name, trust_remote_code=False, use_kernels=False, output_loading_info=True, **self._as_trained
            )
        network, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise BurnishError(
                f"The model {self.name} lacks {len(missing)} of its weights, such as {missing[0]}. "
                "Choose a complete causal language model."
            )
        return self._prepared(network.to(device))

    @property
    def _loader(self) -> Any:
        return (
            AutoModelForCausalLM if self.processor is None and _is_causal(self.config) else AutoModelForImageTextToText
        )

    @property
    def _as_trained(self) -> dict[str, Any]:
        # The default attention ignores a soft cap.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None) is not None
        return {"dtype": torch.float32, "attn_implementation": "eager" if capped else None}

    def _prepared(self, network: Any) -> Any:
        network.picture_processor = self.processor
        if self._loader is AutoModelForImageTextToText and not self.train_encoder:
            for parameter in encoder_parameters(network):
                parameter.requires_grad_(False)
        return network.eval()

    def save(self, network: Any, folder: Path) -> None:
        """Write a folder that plain transformers loads."""
        with quiet_transformers():
            # A config may hold sampling flags that transformers loads but refuses to save; they must not cost a model.
            generation, network.generation_config = network.generation_config, GenerationConfig()
            try:
                network.save_pretrained(folder)
            finally:
                network.generation_config = generation
            generation.to_json_file(folder / "generation_config.json")
            self._save_tokenizer(folder)

    def as_published(self, weights: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Under the names of the family's own checkpoints, in which experts, say, are stored one by one."""
        for _, layer in itertools.groupby(weights.items(), lambda named: re.findall(r"\.\d+\.", named[0])[:1]):
            yield from revert_weight_conversion(self.skeleton, dict(layer)).items()

    def describe(self, folder: Path, dtype: torch.dtype, **more: Any) -> None:
        """Write all of a model's folder but its weights."""
        config = copy.deepcopy(self.skeleton.config)
        vars(config).pop("quantization_config", None)  # of the source's weights, and not of those that are written
        config.update({"dtype": dtype, "architectures": [type(self.skeleton).__name__], **more})
        for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
            part.dtype = dtype
        with quiet_transformers():
            config.save_pretrained(folder)
            self._save_tokenizer(folder)
            if self.generation is not None:
                self.generation.to_json_file(folder / "generation_config.json")

    def _save_tokenizer(self, folder: Path) -> None:
        if self.processor is None:
            self.tokenizer.save_pretrained(folder)
        else:
            self.processor.save(folder)
        for name, text in self.unread.items() if self.unread and has_encoder(self.skeleton.config) else ():
            (folder / name).write_text(text, encoding="utf-8")


def _is_causal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _sees(name: str, config: Any, vision: VisionSettings) -> bool:
    """Unless asked to, a model does not if it has a form for text only, whose parameters may have other names."""
    can = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not (can or _is_causal(config)) or config.is_encoder_decoder:
        raise BurnishError(
            f"{name} is a {config.model_type} model. Choose a causal language model, or a vision-language one."
        )
    asked = bool(vision.enabled or vision.processor or vision.train_encoder)
    if asked and vision.enabled is False:
        raise BurnishError("vision.enabled is false, so the other [vision] settings would be ignored. Remove them.")
    if asked and not can:
        raise BurnishError(
            f"{name} is a {config.model_type} model, which reads only text. Remove the [vision] settings, "
            "or choose a vision-language model."
        )
    return asked or (vision.enabled is None and not _is_causal(config))


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _check_folder(name: str) -> None:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        if (path / "adapter_config.json").is_file() or (path / "manifest.json").is_file():
            raise BurnishError(
                f"{name} holds an adapter or a checkpoint, which is not a whole model. Name the run's own folder, or "
                "one that `burnish export RUN DEST` wrote. peft's merge_and_unload merges an adapter from elsewhere."
            )
        inner = f" Did you mean {path / 'model'}?" if (path / "model").is_dir() else ""
        raise BurnishError(f"The model folder {name} has no config.json. Name one that save_pretrained wrote.{inner}")
    if not path.is_dir() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise BurnishError(f"The model folder {name} does not exist. Set model to a folder or a hub name.")


@contextlib.contextmanager
def reading_model(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except BurnishError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, OSError) and not Path(name).is_dir():
            raise BurnishError(
                f"The model {name} is not a folder, and could not be fetched from the Hugging Face hub. "
                "Check its spelling and your connection; a private or gated model needs `hf auth login`."
            ) from error
        raise BurnishError(
            f"The model {name} cannot be loaded: {first_line(error)}. Check that transformers itself loads it."
        ) from error
