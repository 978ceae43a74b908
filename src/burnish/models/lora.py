"""This module makes and saves LoRA adapters. peft decides their names, shapes and format, but `kernels` runs them."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from burnish.core.errors import BurnishError, first_line, need, suggestion
from burnish.core.protocols import Weights
from burnish.core.seeds import derive_seed
from burnish.kernels.linear import DOWN, UP, LinearState, adapt, state_of
from burnish.models.files import ModelFiles, quiet_transformers
from burnish.models.frozen import projections
from burnish.models.policy import ParamScope, Policy
from burnish.models.settings import LoraSettings
from burnish.models.tier import SCORE
from burnish.models.writing import write_trained
from burnish.store.weights import ADAPTER, ADAPTER_PREFIX

T = TypeVar("T")
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # peft's name for rows that take the place of a layer's own


class Adapters:
    """Adapters describes one model's adapters. It reads no weights, so what cannot be adapted is refused early."""

    def __init__(self, files: ModelFiles, settings: LoraSettings) -> None:
        assert settings.rank is not None
        if files.train_encoder:
            raise BurnishError("With lora.rank only adapters are trained, so unset it or vision.train_encoder.")
        peft, network = need("peft", "lora", "lora.rank"), files.empty_network()
        layers = _target_layers(files, projections(network), settings.targets)
        self._transposed = not any(isinstance(layer, nn.Linear) for layer in layers.values())  # as GPT-2's are
        self.scale, self.targets = settings.alpha / settings.rank, _target_names(network, list(layers))
        self._files, source, kind = files, files.source, type(network)
        causal = kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        self._class = None if causal else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        self._config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=int(settings.alpha) if settings.alpha.is_integer() else settings.alpha,
            target_modules=self.targets,
            fan_in_fan_out=self._transposed,
            task_type="CAUSAL_LM" if causal else None,
            base_model_name_or_path=str(Path(source.path).absolute()) if source.is_folder else source.path,
            revision=source.revision,
            inference_mode=True,
        )
        head = {SCORE: network.get_parameter(SCORE).shape} if files.CLASSIFIES else {}
        if head:  # A reward model's head is new, so it is trained and saved whole.
            self._class, self._config.task_type, self._config.modules_to_save = None, "SEQ_CLS", ["score"]
        try:
            with warnings.catch_warnings(action="ignore"), quiet_transformers(), torch.device("meta"):
                peft.inject_adapter_in_model(copy.deepcopy(self._config), network)
        except (ValueError, TypeError) as error:
            raise BurnishError(f"peft cannot adapt {files.name}: {first_line(error)}. Set lora.targets.") from error
        named = ((name.replace(".default.", "."), weight.shape) for name, weight in network.named_parameters())
        self.shapes: dict[str, torch.Size] = {name: shape for name, shape in named if name.endswith((DOWN, UP))}
        if odd := self.shapes.keys() ^ {name + factor for name in layers for factor in (DOWN, UP)}:
            raise BurnishError(f"peft would not load {min(odd)} as it is trained. Leave it out of lora.targets.")
        self.shapes |= head

    def count_parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def attach(self, network: Any, seed: int, device: torch.device) -> None:
        """Add adapters to a frozen network. They start as peft's do, but seeded by name, and so alike on any rank."""
        mode = state_of(network)
        if SCORE in self.shapes:
            network.get_parameter(SCORE).requires_grad_()
        for name in (name.removesuffix(DOWN) for name in self.shapes if name.endswith(DOWN)):
            layer, down = network.get_submodule(name), torch.empty(self.shapes[name + DOWN])
            bound, generator = down.shape[1] ** -0.5, torch.Generator().manual_seed(derive_seed(seed, "lora", name))
            down.uniform_(-bound, bound, generator=generator)
            up = torch.zeros(self.shapes[name + UP], device=device)
            adapt(layer, down.to(device), up, self.scale, lambda: mode.adapted)

    def merged(self, name: str, base: Tensor, adapter: Weights) -> Tensor:
        """Return the stock model's tensor `base`, with its adapter added in fp32 if it has one."""
        if name in self.shapes:
            return adapter[name]
        layer = name.removesuffix(".weight")
        if layer == name or layer + DOWN not in self.shapes:
            return base
        change = self.scale * adapter[layer + UP].to(base.device) @ adapter[layer + DOWN].to(base.device)
        return base.float() + (change.T if self._transposed else change)

    def write(self, adapter: Weights, folder: Path) -> None:
        """Write a folder that vLLM and SGLang load, on top of the base as `ModelFiles` loads it."""
        self._write(adapter, copy.copy(self._config), folder)

    def export(self, adapter: Weights, folder: Path) -> None:
        """Write a folder that peft loads on top of the model's own files, with whatever the run changed in those."""
        files, config, tensors = self._files, copy.copy(self._config), dict(adapter)
        if rows := files.new_rows:
            network = files.skeleton
            head = network.get_output_embeddings().weight
            # The first of its names is the embedding's if the two are tied, and that is where peft wants the rows.
            layer = next(name for name, weight in network.named_parameters() if weight is head).removesuffix(".weight")
            config.trainable_token_indices = {layer: list(rows)}
            tensors[layer + TOKEN_ROWS] = torch.stack(list(rows.values()))
        if files.has_adapter:  # Given the model's own folder, peft would put this adapter in the place of that one.
            config.base_model_name_or_path = config.revision = None
        self._write(tensors, config, folder)
        if files.has_adapter:
            write_trained(files, {}, folder / "base")
        if files.tokenizer.chat_template != files.own_template:
            with quiet_transformers():
                files.save_tokenizer(folder)

    def _write(self, adapter: Weights, config: Any, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        tensors = {ADAPTER_PREFIX + name: weight.cpu().contiguous() for name, weight in adapter.items()}
        save_file(tensors, folder / ADAPTER, {"format": "pt"})
        config.target_modules = self.targets  # peft's own set has another order in each process.
        config.save_pretrained(folder, auto_mapping_dict=self._class)


@dataclass(frozen=True)
class FrozenBase:
    """A FrozenBase says that a model's own weights are frozen, and gives its adapters if it learns."""

    adapters: Adapters | None
    seed: int

    def attach(self, network: Any, device: torch.device) -> None:
        if self.adapters is not None:
            self.adapters.attach(network, self.seed, device)


class _Unadapted(ParamScope):
    def __init__(self, scope: ParamScope, mode: LinearState) -> None:
        self._scope, self._mode = scope, mode

    def __call__(self, work: Callable[[], T]) -> T:
        before, self._mode.adapted = self._mode.adapted, False
        try:
            return self._scope(work)
        finally:
            self._mode.adapted = before

    def release(self) -> None:
        self._scope.release()


def without_adapters(policy: Policy) -> Policy:
    """Return a view of a policy with its adapters switched off. It is the base model, in the same memory."""
    view = copy.copy(policy)
    view.scope = _Unadapted(policy.scope, state_of(policy.network))
    return view


def _target_layers(files: ModelFiles, layers: dict[str, Any], targets: tuple[str, ...]) -> dict[str, Any]:
    names = sorted({name.rpartition(".")[2] for name in layers})
    if not names:
        raise BurnishError(f"{files.name} has no linear layer that an adapter can be added to. Unset lora.rank.")
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise BurnishError(
                f"lora.targets has {target!r}, which is no layer of {files.name} that can be adapted."
                f"{suggestion(target, names)} Choose from {', '.join(names)}."
            )
    endings = tuple(f".{target}" for target in targets)
    return {name: layer for name, layer in layers.items() if not targets or f".{name}".endswith(endings)}


def _target_names(network: Any, layers: list[str]) -> list[str]:
    """Return the layers' last names, or their full names if peft would match more, such as a stack of experts."""
    last = {name.rpartition(".")[2] for name in layers}
    reached = {name for name, _ in network.named_modules() if name.rpartition(".")[2] in last}
    stacks = any(name.rpartition(".")[2] in last for name, _ in network.named_parameters())
    return sorted(last) if reached == set(layers) and not stacks else layers
