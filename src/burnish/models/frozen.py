"""A frozen base: which of its layers are plain products, and loading those in bf16 a tensor at a time."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers.pytorch_utils import Conv1D

from burnish.kernels.linear import Linear
from burnish.models.files import ModelFiles
from burnish.models.shrink import decoder_layers

ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # or else transformers' threads read the whole model ahead
_ROUTER = re.compile(r"\.(gate|shared_expert_gate)$|\.router\b")


def projections(network: Any) -> dict[str, Any]:
    """The decoder layers' linear layers, but not routers, nor any whose owner reads the weight for itself."""
    owners = {module for layer in decoder_layers(network) for module in layer.modules()}
    return {
        f"{path}.{name}": layer
        for path, owner in network.named_modules()
        for name, layer in (owner.named_children() if owner in owners else ())
        if isinstance(layer, nn.Linear | Conv1D)
        and not _ROUTER.search(f"{path}.{name}")
        and name not in _read_directly(owner.__class__)
    }


@cache
def _read_directly(kind: type) -> set[str]:
    """As Mamba's mixer does. An adapter on such a layer would be skipped with no error."""
    with contextlib.suppress(OSError, TypeError):
        source = re.sub(r"def __init__.*?(?=\n    def |$)", "", inspect.getsource(kind), flags=re.DOTALL)
        return set(re.findall(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))", source))
    return set()


def narrow_weights(network: Any, dtype: torch.dtype) -> set[str]:
    """The weights that are only ever multiplied in bf16, so that holding them in it changes no result."""
    plain = (name for name, layer in projections(network).items() if type(layer) in (nn.Linear, Linear))
    return {f"{name}.weight" for name in plain} if dtype == torch.bfloat16 else set()


def frozen_bytes(network: Any, dtype: torch.dtype) -> int:
    narrow = narrow_weights(network, dtype)
    return sum((2 if name in narrow else 4) * weight.numel() for name, weight in network.named_parameters())


def freeze(network: Any, dtype: torch.dtype) -> Any:
    """It may have no memory behind its weights."""
    for name in narrow_weights(network, dtype):
        weight = network.get_parameter(name)
        weight.data = weight.data.to(dtype)
    Linear.adopt(network, dtype)
    return network.requires_grad_(False)


def load_frozen(files: ModelFiles, device: torch.device, dtype: torch.dtype) -> Any:
    """The whole model is never in memory in fp32."""
    narrow = narrow_weights(files.skeleton, dtype)

    def shrink(name: str, parameter: nn.Parameter) -> None:
        if name in narrow:
            parameter.data = parameter.data.to(dtype)

    with intercepting(type(files.skeleton), shrink) if narrow else contextlib.nullcontext():
        network = files.load_network(device)
    return freeze(network, dtype)


@contextlib.contextmanager
def intercepting(kind: type, replace: Callable[[str, nn.Parameter], nn.Parameter | None]) -> Iterator[None]:
    """Show each weight that transformers loads, renamed and fused as it needs. The model gets what is given back."""
    models: set[nn.Module] = set()
    names: dict[nn.Module, str] = {}

    def note(parent: nn.Module, *_: Any) -> None:
        if isinstance(parent, kind):
            models.add(parent)

    def intercept(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or getattr(module, name, None) is None:
            return None  # the model is still being built
        if module not in names:
            names.update((each, path) for model in models for path, each in model.named_modules())
        return replace(f"{names[module]}.{name}".lstrip("."), parameter) if module in names else None

    before, os.environ[ONE_AT_A_TIME] = os.environ.get(ONE_AT_A_TIME), "1"
    try:
        with register_module_module_registration_hook(note), register_module_parameter_registration_hook(intercept):
            yield
    finally:
        os.environ.pop(ONE_AT_A_TIME)
        os.environ.update({} if before is None else {ONE_AT_A_TIME: before})
