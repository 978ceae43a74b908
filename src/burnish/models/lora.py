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
from burnish.models.adapter import ON_NF4, TOKEN_ROWS, head_names, with_lora
from burnish.models.files import ModelFiles, quiet_transformers
from burnish.models.frozen import projections
from burnish.models.policy import ParamScope, Policy
from burnish.models.quantised import write_description
from burnish.models.reward_model import TEMPLATE_DATE, RewardModelFiles
from burnish.models.settings import LoraSettings
from burnish.models.tier import SCORE
from burnish.models.writing import write_trained
from burnish.store.kept import is_temporary, public_path
from burnish.store.weights import ADAPTER, ADAPTER_PREFIX

T = TypeVar("T")
_BESIDE_AN_ADAPTER = ("tokenizer_config.json", "generation_config.json")  # These take the place of the base's.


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
            base_model_name_or_path=public_path(Path(source.path)) if source.is_folder else source.path,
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
        """Add adapters to a frozen network. New ones start as peft's do, but seeded by name, so ranks agree."""
        mode, given = state_of(network), starting_adapter(self._files, device)
        if SCORE in self.shapes:
            network.get_parameter(SCORE).requires_grad_()
        for name in (name.removesuffix(DOWN) for name in self.shapes if name.endswith(DOWN)):
            layer, down = network.get_submodule(name), torch.empty(self.shapes[name + DOWN])
            if given:
                adapt(layer, given[name + DOWN], given[name + UP], self.scale, lambda: mode.adapted)
                continue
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
        return with_lora(layer, base, adapter, self.scale, self._transposed)

    def write(self, adapter: Weights, folder: Path) -> None:
        """Write a folder that vLLM and SGLang load, on top of the base as `ModelFiles` loads it."""
        self._write(adapter, copy.copy(self._config), folder)

    def export(self, adapter: Weights, folder: Path) -> None:
        """Write a folder that peft loads on top of the model's own files, with whatever the run changed in those."""
        files, config, tensors = self._files, copy.copy(self._config), dict(adapter)
        if rows := files.new_rows:
            layer = head_names(files.skeleton)[0]  # peft wants the rows of a tied head under the embedding's name.
            config.trainable_token_indices = {layer: list(rows)}
            tensors[layer + TOKEN_ROWS] = torch.stack(list(rows.values()))
        if needs_own_base := brings_base(files):
            config.base_model_name_or_path = config.revision = None
        self._write(tensors, config, folder)
        if files.quantises:
            write_description(files.skeleton, files.nf4_weights, folder / ON_NF4)
        if needs_own_base:
            write_trained(files, {}, folder / "base")
        own_files = files.adapter is not None and any(map(files.adapter.source.find, _BESIDE_AN_ADAPTER))
        if files.tokenizer.chat_template != files.own_template or own_files or files.processor is not None:
            with quiet_transformers():
                files.save_tokenizer(folder)

    def _write(self, adapter: Weights, config: Any, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        tensors = {ADAPTER_PREFIX + name: weight.cpu().contiguous() for name, weight in adapter.items()}
        notes = {TEMPLATE_DATE: str(self._files.today)} if isinstance(self._files, RewardModelFiles) else {}
        # With two keys, the order of the header would differ from process to process.
        save_file(tensors, folder / ADAPTER, notes or {"format": "pt"})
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


class _AsItBegan(ParamScope):
    def __init__(self, scope: ParamScope, start: dict[nn.Parameter, Tensor]) -> None:
        self._scope, self._start = scope, start

    def __call__(self, work: Callable[[], T]) -> T:
        trained = {weight: weight.data for weight in self._start}
        try:
            for weight, first in self._start.items():
                weight.data = first
            return self._scope(work)
        finally:
            for weight, now in trained.items():
                weight.data = now

    def release(self) -> None:
        self._scope.release()


def as_it_began(policy: Policy, files: ModelFiles) -> Policy:
    """Return a view of a policy with the adapters that it was loaded with, for scoring. It shares the base."""
    if not (start := starting_adapter(files, policy.device)):
        return without_adapters(policy)
    view = copy.copy(policy)
    view.scope = _AsItBegan(policy.scope, {policy.network.get_parameter(name): start[name] for name in start})
    return view


def starting_adapter(files: ModelFiles, device: torch.device) -> dict[str, Tensor]:
    """Return a copy of the factors of a model's adapter if that goes on training, and otherwise nothing."""
    stored = files.adapter.tensors if files.adapter and files.trains_adapter else {}
    return {name: each.to(device, copy=True).contiguous() for name, each in stored.items() if name.endswith((DOWN, UP))}


def brings_base(files: ModelFiles) -> bool:
    """Return whether an adapter of this model is saved with its base, since no lasting folder has those weights."""
    return files.merges_adapter or is_temporary(Path(files.source.path))


def cannot_go_on(files: ModelFiles) -> str | None:
    """Return why a model's adapter cannot go on training, as the rest of a sentence about it, or None if it can."""
    assert files.adapter is not None
    others = files.adapter.layers - projections(files.skeleton).keys()
    return files.adapter.beyond_lora(files.skeleton) or (f"adapts {min(others)}" if others else None)


def settings_of(files: ModelFiles) -> LoraSettings:
    """Return the settings that describe a model's adapter, which must be able to go on training."""
    assert files.adapter is not None
    adapter, every = files.adapter, projections(files.skeleton)
    own = [name for name in every if name in adapter.layers]
    targets = () if len(own) == len(every) else tuple(_target_names(files.skeleton, own))
    return LoraSettings(rank=adapter.rank, alpha=adapter.alpha, targets=targets, base="nf4" if adapter.on_nf4 else None)


def goes_on(files: ModelFiles, settings: LoraSettings) -> bool:
    """Return whether a model has an adapter that these settings describe, and which therefore goes on training."""
    if files.adapter is None or settings.rank is None or cannot_go_on(files):
        return False
    layers = set(_target_layers(files, projections(files.skeleton), settings.targets))
    return (settings.rank, settings.alpha, layers) == (files.adapter.rank, files.adapter.alpha, files.adapter.layers)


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
