"""This module finds a model and reads its config, with errors that say what to do."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import RevisionNotFoundError
from transformers import AutoConfig

from burnish.core.errors import BurnishError, first_line
from burnish.kernels.device import is_out_of_memory
from burnish.models import loading
from burnish.models.adapter import StoredAdapter
from burnish.models.settings import VisionSettings
from burnish.models.source import Source
from burnish.store.folder import ADAPTER_CONFIG
from burnish.store.kept import check_kept


def locate(name: str, place: str, commits: Mapping[str, str]) -> tuple[StoredAdapter | None, str, Source]:
    """Return the adapter of a model that is read from `place`, if it has one, and its weights' name and source."""
    source = Source.named(place).at(commits.get(name))
    _check_folder(source)
    with reading_model(name):
        if (adapter := StoredAdapter.find(name, source)) is None or adapter.beside_weights:
            return adapter, name, source
    base = adapter.base()
    source = Source.named(base).at(commits.get(base))
    _check_folder(source)
    with reading_model(base):
        if source.find(ADAPTER_CONFIG):
            raise BurnishError(
                f"The base of the adapter in {name} is {base}, which has an adapter too. Load the model as you mean it "
                "in peft, and give model=(model, tokenizer)."
            )
    return adapter, base, source


def with_file(file: str, adapter: StoredAdapter | None, base: Source) -> Source:
    """Return the source from which a file is read. An adapter's own tokenizer takes the place of its base's."""
    return adapter.source if adapter is not None and adapter.source.find(file) else base


def read_config(name: str, source: Source) -> Any:
    try:
        config = source.load(AutoConfig)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise BurnishError(
                f"The model {name} needs Python code that comes with it, and burnish never runs such code. Choose a "
                "model that transformers itself implements; a newer release of transformers may have this one."
            ) from error
        raise
    # A config may name kernels on the hub, which transformers would fetch and run.
    config._attn_implementation = config._experts_implementation = None
    loading.ask_for_plain_weights(name, config)
    return config


def with_positions(config: Any, rope: Mapping[str, Any], length: int) -> Any:
    """Return a copy of a model's config with other parameters of its rotary embedding, and another context length."""
    config = copy.deepcopy(config)
    config.get_text_config().update({"rope_parameters": dict(rope), "max_position_embeddings": length})
    return config


def forget_default_eos(source: Source, config: Any, eos_id: int | None) -> None:
    """Put the tokenizer's EOS where config.json names none. The class's default is an id of some other tokenizer."""
    written = source.read_config()
    text = config.get_text_config()
    parts = [(config, written)]
    if text is not config:
        parts.append((text, written.get("text_config") or written))
    for part, own in parts:
        if "eos_token_id" not in own and getattr(part, "eos_token_id", None) is not None:
            part.eos_token_id = eos_id


def declared_stops(*sources: Any) -> list[int]:
    declared = [getattr(holder, "eos_token_id", None) for holder in sources]
    ids = (id_ for each in declared for id_ in (each if isinstance(each, list) else [each]) if id_ is not None)
    return list(dict.fromkeys(ids))


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def not_a_language_model(name: str) -> BurnishError:
    return BurnishError(
        f"{name} is a reward model, which scores replies and cannot write them. Choose a language model, and to train "
        'that against this one, set reward = {name = "reward_model", model = ...}.'
    )


def is_causal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def uses_vision(name: str, config: Any, vision: VisionSettings) -> bool:
    """Return whether to load the vision encoder. By default a text-only form is preferred, if the model has one."""
    # The two forms of a model may have different names for their parameters.
    can_see = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    about = f"{name} is a {config.model_type} model"
    if not (can_see or is_causal(config)) or config.is_encoder_decoder:
        raise BurnishError(f"{about}. Choose a causal language model, or a vision-language one.")
    asked = bool(vision.enabled or vision.processor or vision.train_encoder)
    if asked and vision.enabled is False:
        raise BurnishError("vision.enabled is false, so the other [vision] settings would be ignored. Remove them.")
    if asked and not can_see:
        fix = "Remove the [vision] settings, or choose a vision-language model"
        raise BurnishError(f"{about}, which reads only text. {fix}.")
    return asked or (vision.enabled is None and not is_causal(config))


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


def _check_folder(source: Source) -> None:
    name, path = source.path, Path(source.path)
    check_kept(path)
    if path.is_dir() and not any((path / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        if (path / "manifest.json").is_file():
            raise BurnishError(
                f"{name} holds a checkpoint, which is not a whole model. Name the run's own folder, or one that "
                "`burnish export RUN DEST` wrote."
            )
        inner = f" Did you mean {path / 'model'}?" if (path / "model").is_dir() else ""
        raise BurnishError(f"The model folder {name} has no config.json. Name one that save_pretrained wrote.{inner}")


@contextlib.contextmanager
def reading_model(name: str) -> Iterator[None]:
    """Silence transformers, and turn an error in loading the model `name` into one that says what to do."""
    try:
        with quiet_transformers(), loading.variable("USE_HUB_KERNELS", "NO"):
            yield
    except BurnishError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error.__cause__, RevisionNotFoundError):
            repository, _, revision = name.partition("@")
            raise BurnishError(
                f"The model {repository} has no revision {revision}. Name one of its branches, tags or commits."
            ) from error
        if isinstance(error, OSError) and not Path(name).is_dir():
            raise BurnishError(
                f"The model {name} is not a folder, and could not be fetched from the Hugging Face hub. "
                "Check its spelling and your connection; a private or gated model needs `hf auth login`."
            ) from error
        fix = "Check that transformers itself loads it"
        raise BurnishError(f"The model {name} cannot be loaded: {first_line(error)}. {fix}.") from error
