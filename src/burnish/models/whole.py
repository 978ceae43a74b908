"""Making sure that a model is loaded whole: in plain floating point, with no tensor missing and none left over."""

import re
from collections.abc import Mapping
from typing import Any

from burnish.core.errors import BurnishError

DEQUANTISED = ("fp8", "mxfp8", "mxfp4", "compressed-tensors")  # transformers turns these into plain weights
_CONSTANTS = re.compile(r"\.(masked_bias|attn\.bias|attention\.bias)$")  # masks that old releases saved
_ENCODER = re.compile(r"(^|\.)(vision_\w+|visual|multi_modal_projector|audio_\w+|embed_vision|embed_audio)\.")
_SCALES = re.compile(r"scale|qweight|qzeros|absmax")
_UNQUANTISED = "Choose the model that it was quantised from. With lora.rank, that takes far less memory to train."


def ask_for_plain_weights(name: str, config: Any) -> None:
    """Change a quantised model's config so that it loads as plain weights on any device, or refuse the model."""
    for part in (config, config.get_text_config()):
        if described := getattr(part, "quantization_config", None):
            method = described.get("quant_method") or described.get("quant_algo") or "an unnamed method"
            if method not in DEQUANTISED:
                raise BurnishError(
                    f"The model {name} is quantised by {method}, which transformers cannot turn back into plain "
                    f"weights, so it cannot be trained exactly. {_UNQUANTISED}"
                )
            part.quantization_config = described | {"dequantize": True}


def require_every_weight(name: str, report: Mapping[str, Any]) -> None:
    """Refuse a model that transformers has filled in at random, by the `report` of its loading."""
    if missing := sorted(report["missing_keys"]):
        raise BurnishError(
            f"The model {name} lacks {len(missing)} of its weights, such as {missing[0]}. "
            "Choose a complete causal language model."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        key, stored, expected = mismatched[0]
        raise BurnishError(
            f"The model {name} stores {key} in the shape {tuple(stored)}, but its config.json calls for "
            f"{tuple(expected)}. Give it the config.json that was saved with its weights."
        )


def require_no_spare_tensor(name: str, report: Mapping[str, Any], without_encoder: bool) -> None:
    """Refuse a model with tensors that were not used, other than the encoder of one that is loaded for text only."""
    spare = sorted(key for key in report["unexpected_keys"] if not _CONSTANTS.search(key))
    spare = [key for key in spare if not (without_encoder and _ENCODER.search(key))]
    if scales := list(filter(_SCALES.search, spare)):
        raise BurnishError(
            f"The model {name} is quantised in a way that transformers does not undo: it would leave out "
            f"{len(scales)} tensors, such as {scales[0]}, and so train another model. {_UNQUANTISED}"
        )
    if spare:
        raise BurnishError(
            f"The model {name} has {len(spare)} tensors that its config.json has no place for, such as {spare[0]}, so "
            "another model than the saved one would be trained. Give it the config.json that was saved with its "
            "weights. If those tensors are not wanted, load it in transformers and save it again, which drops them."
        )
