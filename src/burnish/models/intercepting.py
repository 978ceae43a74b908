"""Getting hold of each weight as transformers loads it, so that the whole model is never in host memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # or else transformers' threads read the whole model ahead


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

    with (
        variable(ONE_AT_A_TIME, "1"),
        register_module_module_registration_hook(note),
        register_module_parameter_registration_hook(intercept),
    ):
        yield


@contextlib.contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Set one of the environment variables by which transformers is steered."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


def diverting(kind: type, take: Callable[[str, Tensor], None]) -> contextlib.AbstractContextManager[None]:
    """Hand over each weight that transformers loads, renamed and fused as it needs, and leave the model a stand-in."""
    stand_ins: set[Tensor] = set()

    def divert(name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter in stand_ins:
            return None  # two weights are being tied
        take(name, parameter.detach())
        # One number in the weight's shape, so that transformers can still compare the weights that it should tie.
        stand_in = nn.Parameter(parameter.detach().sum().expand(parameter.shape))
        stand_in._is_hf_initialized = True  # type: ignore[attr-defined]
        stand_ins.add(stand_in)
        return stand_in

    return intercepting(kind, divert)
