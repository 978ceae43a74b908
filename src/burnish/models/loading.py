"""This module loads a model's weights one at a time, checks that none is missing, and makes stop tokens learnable.

Tokens that pre-training never saw end with the same row in the output head, so they get the same logit whatever the
layers below do. Adapters leave the head frozen, and could never make one of them likelier than the others. Training the
head too separates the rows, but at a fine-tuning rate far too slowly.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from burnish.core.errors import BurnishError
from burnish.kernels.nf4 import has_nf4

ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # Without it, transformers' threads read the whole model ahead.
DEQUANTISED = ("fp8", "mxfp8", "mxfp4", "compressed-tensors")  # transformers turns these into plain weights
_CONSTANTS = re.compile(r"\.(masked_bias|attn\.bias|attention\.bias)$")  # masks that old releases saved
_ENCODER = re.compile(r"(^|\.)(vision_\w+|visual|multi_modal_projector|audio_\w+|embed_vision|embed_audio)\.")
_SCALES = re.compile(r"scale|qweight|qzeros|absmax")
_UNQUANTISED = "Choose the model that it was quantised from. With lora.rank, that takes far less memory to train."
SAMPLED_ROWS = 4096
ALIKE = 0.05  # Rows closer than this share of the usual distance from the mean row cannot be told apart.


@contextlib.contextmanager
def intercepting(kind: type, replace: Callable[[str, nn.Parameter], nn.Parameter | None]) -> Iterator[None]:
    """Call `replace` on each weight that transformers loads, once renamed and fused. The model gets its result."""
    models: set[nn.Module] = set()
    names: dict[nn.Module, str] = {}

    def note(parent: nn.Module, *_: Any) -> None:
        if isinstance(parent, kind):
            models.add(parent)

    def intercept(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or getattr(module, name, None) is None:
            return None  # The model is still being built.
        if module not in names:
            names.update((each, path) for model in models for path, each in model.named_modules())
        return replace(f"{names[module]}.{name}".lstrip("."), parameter) if module in names else None

    with (
        variable(ONE_AT_A_TIME, "1"),
        torch_module.register_module_module_registration_hook(note),
        torch_module.register_module_parameter_registration_hook(intercept),
    ):
        yield


def holding(parameter: nn.Parameter, weight: Tensor) -> nn.Parameter:
    """Return a loaded parameter with other numbers. It is a new one only if either of the two is in nf4."""
    if not has_nf4([parameter, weight]):
        parameter.data = weight
        return parameter
    replacement = nn.Parameter(weight, requires_grad=not has_nf4([weight]))
    replacement._is_hf_initialized = True  # type: ignore[attr-defined]
    return replacement


@contextlib.contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable that transformers reads, for as long as the block lasts."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


def diverting(kind: type, take: Callable[[str, Tensor], None]) -> contextlib.AbstractContextManager[None]:
    """Pass each weight that transformers loads to `take`, and give the model a stand-in that takes no memory."""
    stand_ins: set[Tensor] = set()

    def divert(name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter in stand_ins:
            return None  # Two weights are being tied.
        take(name, parameter.detach())
        # The stand-in is one number in the weight's shape, so transformers can still compare the weights that it ties.
        stand_in = nn.Parameter(parameter.detach().sum().expand(parameter.shape))
        stand_in._is_hf_initialized = True  # type: ignore[attr-defined]
        stand_ins.add(stand_in)
        return stand_in

    return intercepting(kind, divert)


def is_nf4(described: Mapping[str, Any] | None) -> bool:
    """Return whether a `quantization_config` is that of bitsandbytes' nf4."""
    return bool(described and described.get("load_in_4bit") and described.get("bnb_4bit_quant_type") == "nf4")


def ask_for_plain_weights(name: str, config: Any) -> None:
    """Change a quantised model's config so that it loads as plain weights on any device, or refuse the model."""
    for part in (config, config.get_text_config()):
        if is_nf4(described := getattr(part, "quantization_config", None)):
            del part.quantization_config  # `quantised` reads these weights, and transformers must not.
        elif described:
            method = described.get("quant_method") or described.get("quant_algo") or "an unnamed method"
            if described.get("load_in_4bit") or described.get("load_in_8bit"):
                kind = "fp4" if described.get("load_in_4bit") else "int8"
                raise BurnishError(
                    f"The model {name} is quantised by bitsandbytes to {kind}, and only its nf4 can be read. Choose "
                    "the model that it was quantised from, and set lora.rank, and lora.base to nf4."
                )
            if method not in DEQUANTISED:
                raise BurnishError(
                    f"The model {name} is quantised by {method}, which transformers cannot turn back into plain "
                    f"weights, so it cannot be trained exactly. {_UNQUANTISED}"
                )
            part.quantization_config = described | {"dequantize": True}


def require_every_weight(name: str, report: Mapping[str, Any]) -> None:
    """Refuse a model if the `report` of its loading shows that transformers initialised some weights at random."""
    if missing := sorted(report["missing_keys"]):
        fix = "Choose a complete causal language model"
        raise BurnishError(f"The model {name} lacks {len(missing)} of its weights, such as {missing[0]}. {fix}.")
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


def distinct_rows(head: Tensor, choices: Iterable[Collection[int]]) -> dict[int, Tensor]:
    """Return new rows of `head` [vocabulary, width], by id, so that each of the `choices` has an id that can be learnt.

    A new row is the old one, moved by the usual distance between rows in a direction that only its id decides. It is
    rounded to bf16, so that every process gets the same row, whichever type it holds the head in.
    """
    sample = head[:: max(len(head) // SAMPLED_ROWS, 1)].double()
    spread = float((sample - sample.mean(0)).norm(dim=1).median())
    rows = {}
    for ids in choices:
        known = [id_ for id_ in ids if id_ < len(head)]
        if known and all(_has_near_duplicate(head, id_, ALIKE * spread) for id_ in known):
            id_ = min(known)
            signs = 2 * torch.randint(2, head.shape[1:], generator=torch.Generator().manual_seed(id_)) - 1
            rows[id_] = (head[id_].double() + signs.double() * spread / len(signs) ** 0.5).bfloat16().float()
    return rows


def _has_near_duplicate(head: Tensor, id_: int, within: float) -> bool:
    distances = torch.cdist(head[id_, None], head, compute_mode="donot_use_mm_for_euclid_dist")
    return int((distances < within).sum()) > 1
