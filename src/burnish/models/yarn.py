"""This module stretches a model's context with YaRN (Peng et al. 2023), by changing its config as it is opened."""

from dataclasses import replace
from typing import Any, TypeVar

from burnish.core.errors import BurnishError
from burnish.models.files import ModelFiles
from burnish.models.opening import with_positions

Files = TypeVar("Files", bound=ModelFiles)
YARN_FACTOR = "yarn_factor"  # the note in an adapter's file, since peft's config has no place for it
QWEN3_LENGTHS = {40_960: 32_768}  # Qwen3's config allows for more tokens than it was trained on, and YaRN scales those.


def with_yarn(files: Files, factor: float | None) -> Files:
    """Return a model's files with YaRN in their config. With no `factor`, it is that of their adapter, if any."""
    if factor is None and files.adapter is not None:
        factor = float(files.adapter.metadata().get(YARN_FACTOR, 0))
    if not factor:
        return files
    text = files.config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor") == factor:  # as in a model that such a run has saved
        return files
    if rope.get("rope_type") != "default":
        own = f"scales its positions already ({rope['rope_type']})" if "rope_type" in rope else None
        raise BurnishError(
            f"yarn_factor is {factor:g}, but {files.name} {own or 'has no one rotary embedding for all its layers'}. "
            "Unset it, or choose another model."
        )
    native = _native_length(text)
    if (length := int(factor * native)) <= text.max_position_embeddings:
        raise BurnishError(
            f"yarn_factor is {factor:g}, which gives {length} tokens, but {files.name} has a context of "
            f"{text.max_position_embeddings} without it. Raise it, or unset it."
        )
    rope = rope | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": native}
    config, base = (each and with_positions(each, rope, length) for each in (files.config, files.base_config))
    return replace(files, config=config, base_config=base, yarn_factor=factor)


def _native_length(text: Any) -> int:
    length: int = text.max_position_embeddings
    return QWEN3_LENGTHS.get(length, length) if text.model_type in ("qwen3", "qwen3_moe") else length
