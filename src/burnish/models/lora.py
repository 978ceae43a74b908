"""This module makes and saves LoRA adapters. peft decides their names, shapes and format, but `kernels` runs them."""

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from burnish.core.errors import BurnishError, first_line, need, suggestion
from burnish.core.protocols import Weights
from burnish.core.seeds import derive_seed
from burnish.kernels.linear import LinearState, state_of
from burnish.kernels.shards import shard_like
from burnish.models.adapter import FUSED, ON_NF4, TOKEN_ROWS, WHOLE, ends_among, head_names
from burnish.models.files import ModelFiles, quiet_transformers, with_rows
from burnish.models.frozen import projections, read_directly
from burnish.models.policy import ParamScope, Policy
from burnish.models.quantised import write_description
from burnish.models.reward_model import TEMPLATE_DATE, RewardModelFiles
from burnish.models.settings import LoraSettings
from burnish.models.targets import (
    EmbeddingTarget,
    HeadTarget,
    StackTarget,
    Target,
    every_target,
    from_peft,
    is_named,
    linear_target,
    peft_shapes,
    to_peft,
)
from burnish.models.tier import SCORE
from burnish.models.writing import write_trained
from burnish.models.yarn import YARN_FACTOR
from burnish.store.kept import is_temporary, public_path
from burnish.store.weights import ADAPTER, ADAPTER_PREFIX, Stored

T = TypeVar("T")
ALL_LINEAR = "all-linear"  # peft's name for every target but the embedding and the head
_BESIDE_AN_ADAPTER = ("tokenizer_config.json", "generation_config.json")  # These take the place of the base's.


class Share:
    """A Share says which adapters a process holds. This one has them all, whole."""

    def holds(self, weight: str) -> bool:
        """Return whether the process has the adapter of the weight of this name."""
        return True

    def of(self, weight: str, factor: Tensor) -> Tensor:
        """Return one factor of that weight's adapter as the process holds it."""
        return factor


class Adapters:
    """Adapters describes one model's adapters. It reads no weights, so what cannot be adapted is refused early."""

    def __init__(self, files: ModelFiles, settings: LoraSettings, with_head: bool = True) -> None:
        """Choose the targets that the settings name. A critic has no use for its head, and so is not `with_head`."""
        assert settings.rank is not None
        if files.train_encoder:
            raise BurnishError("With lora.rank only adapters are trained, so unset it or vision.train_encoder.")
        peft, network = need("peft", "lora", "lora.rank"), files.empty_network()
        chosen = _chosen(files, network, settings)
        if files.plain_lora and files.trains_adapter:
            chosen |= files.plain_lora.targets  # They are the same ones, but a stack may have twice the rank.
        self._chosen = {name: each for name, each in chosen.items() if with_head or not isinstance(each, HeadTarget)}
        if not self._chosen:
            raise BurnishError("lora.targets names only the output head, which a critic does not use. Add a layer.")
        self._by_weight = {each.weight: each for each in self._chosen.values()}
        self._rank, self.scale = settings.rank, settings.alpha / settings.rank
        self.targets, stacks = _peft_targets(network, self._chosen)
        self._files, source, kind = files, files.source, type(network)
        causal = kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        self._class = None if causal else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        self._config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=int(settings.alpha) if settings.alpha.is_integer() else settings.alpha,
            target_modules=self.targets,
            target_parameters=stacks or None,
            fan_in_fan_out=not stacks and any(each.transposed for each in self._chosen.values()),
            task_type="CAUSAL_LM" if causal else None,
            base_model_name_or_path=public_path(Path(source.path)) if source.is_folder else source.path,
            revision=source.revision,
            inference_mode=True,
        )
        if any(isinstance(each, StackTarget) and each.doubled for each in self._chosen.values()):
            self._config.rank_pattern = {FUSED: 2 * self._config.r}
            self._config.alpha_pattern = {FUSED: 2 * self._config.lora_alpha}
        head = {SCORE: network.get_parameter(SCORE).shape} if files.CLASSIFIES else {}
        if head:  # A reward model's head is new, so it is trained and saved whole.
            self._class, self._config.task_type, self._config.modules_to_save = None, "SEQ_CLS", ["score"]
        try:
            with warnings.catch_warnings(action="ignore"), quiet_transformers(), torch.device("meta"):
                peft.inject_adapter_in_model(copy.deepcopy(self._config), network)
        except (ValueError, TypeError) as error:
            raise BurnishError(f"peft cannot adapt {files.name}: {first_line(error)}. Set lora.targets.") from error
        theirs = {(x.replace(".default", ""), each.shape) for x, each in network.named_parameters() if ".lora_" in x}
        if odd := theirs ^ peft_shapes(self._chosen, self._rank).items():
            raise BurnishError(f"peft would not load {min(odd)[0]} as it is trained. Leave it out of lora.targets.")
        pairs = (zip(each.factors, each.shapes(self._rank), strict=True) for each in self._chosen.values())
        self.shapes: dict[str, torch.Size] = {name: torch.Size(shape) for pair in pairs for name, shape in pair} | head

    def count_parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def attach(self, network: Any, seed: int, device: torch.device, share: Share | None = None) -> None:
        """Add adapters to a frozen network. New ones start as peft's do, but seeded by name, so ranks agree."""
        given, share = starting_adapter(self._files, torch.device("cpu")), share or Share()
        if SCORE in self.shapes and share.holds(SCORE):
            network.get_parameter(SCORE).requires_grad_()
        for name, target in self._chosen.items():
            if not share.holds(target.weight):
                continue
            generator = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
            down, up = [given[each] for each in target.factors] if given else target.start(self._rank, generator)
            down, up = (share.of(target.weight, each.to(device)) for each in (down, up))
            target.attach(network, down, up, self.scale)

    def require_only_linear(self, engine: str) -> None:
        """Refuse to send an engine adapters of anything but linear layers, which it may skip or lay out otherwise."""
        ends, fixes = ends_among(self._chosen), []
        if _has_stacks(self._chosen.values()):
            fixes.append("set lora.experts to false")
        if ends:
            fixes.append(f"leave {' and '.join(sorted(name.rpartition('.')[2] for name in ends))} out of lora.targets")
        if fixes:
            raise BurnishError(
                f"{engine} is sent only the adapters of linear layers, and not those of routed experts, the embedding "
                f"or the output head. Use the embedded sampler, or in a new run, {' and '.join(fixes)}."
            )

    def merged(self, name: str, base: Tensor, adapter: Weights) -> Tensor:
        """Return the stock model's tensor `base`, with its adapter added in fp32 if it has one."""
        if name in self.shapes:
            return adapter[name]
        return self._by_weight[name].merged(base, adapter, self.scale) if name in self._by_weight else base

    def write_merged(self, adapter: Weights, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Write the base with an adapter merged in. An adapter of a tied embedding or head unties the two."""
        heads = head_names(self._files.skeleton)
        untie = len(heads) > 1 and not self._chosen.keys().isdisjoint(heads)
        write_trained(self._files, {}, folder, dtype, partial(self.merged, adapter=adapter), untie)

    def read(self, folder: Path) -> dict[str, Tensor]:
        """Return the trained tensors of an adapter that `export` wrote."""
        stored = Stored(folder)
        head = {SCORE: stored[ADAPTER_PREFIX + SCORE]} if SCORE in self.shapes else {}
        return from_peft(self._chosen, stored, ADAPTER_PREFIX) | head

    def write(self, adapter: Weights, folder: Path) -> None:
        """Write a folder that vLLM and SGLang load, on top of the base as `ModelFiles` loads it."""
        self._write(to_peft(self._chosen, adapter), copy.copy(self._config), folder)

    def export(self, adapter: Weights, folder: Path) -> None:
        """Write a folder that peft loads on top of the model's own files, with whatever the run changed in those."""
        files, config, tensors = self._files, copy.copy(self._config), to_peft(self._chosen, adapter)
        if SCORE in self.shapes:
            tensors[SCORE] = adapter[SCORE]
        whole = files.plain_lora.whole if files.plain_lora and files.trains_adapter else {}
        tensors |= {name + WHOLE: whole[x.weight].clone() for name, x in self._chosen.items() if x.weight in whole}
        heads = head_names(files.skeleton)
        if (rows := files.new_rows) and self._chosen.keys().isdisjoint(heads):
            # peft wants the rows of a tied head under the embedding's name.
            config.trainable_token_indices = {heads[0]: list(rows)}
            tensors[heads[0] + TOKEN_ROWS] = torch.stack(list(rows.values()))
        elif rows and not files.merges_adapter:  # peft cannot give one weight both new rows and an adapter.
            names = [name + WHOLE for name in heads if name in self._chosen]
            tensors = {name: tensor for name, tensor in tensors.items() if name not in names}
            tensors[names[0]] = with_rows(files.read_head(), rows)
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
        notes |= {YARN_FACTOR: str(self._files.yarn_factor)} if self._files.yarn_factor else {}
        # With two keys, the order of the header would differ from process to process.
        save_file(tensors, folder / ADAPTER, notes or {"format": "pt"})
        config.target_modules = self.targets  # peft's own set has another order in each process.
        config.save_pretrained(folder, auto_mapping_dict=self._class)


@dataclass(frozen=True)
class FrozenBase:
    """A FrozenBase says that a model's own weights are frozen, and gives its adapters if it learns."""

    adapters: Adapters | None
    seed: int

    def attach(self, network: Any, device: torch.device, share: Share | None = None) -> None:
        if self.adapters is not None:
            self.adapters.attach(network, self.seed, device, share)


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
    view.scope, view.replay = _Unadapted(policy.scope, state_of(policy.network)), None
    return view


class _AsItBegan(ParamScope):
    def __init__(self, scope: ParamScope, start: dict[Tensor, Tensor]) -> None:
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
    if not (start := starting_adapter(files, torch.device("cpu"))):
        return without_adapters(policy)
    view, held = copy.copy(policy), {x: start[name] for name, x in policy.network.named_parameters() if name in start}
    # The adapter of dealt experts is a DTensor, whose `to_local` gives only a view of the tensor that must be swapped.
    own = {getattr(x, "_local_tensor", x): shard_like(x, held[x]).to(policy.device, copy=True) for x in held}
    view.scope = _AsItBegan(policy.scope, own)
    view.replay = None
    return view


def starting_adapter(files: ModelFiles, device: torch.device) -> dict[str, Tensor]:
    """Return a copy of the factors of a model's adapter if that goes on training, and otherwise nothing."""
    stored = files.plain_lora.factors if files.plain_lora and files.trains_adapter else {}
    return {name: each.to(device, copy=True).contiguous() for name, each in stored.items()}


def brings_base(files: ModelFiles) -> bool:
    """Return whether an adapter of this model is saved with its base, since no lasting folder has those weights."""
    return files.merges_adapter or is_temporary(Path(files.source.path))


def going_on(files: ModelFiles) -> ModelFiles:
    """Return a model's files for training its adapter further. The base is then loaded as it is, tied or not."""
    return files if files.trains_adapter else replace(files, trains_adapter=True, config=files.base_config)


def cannot_go_on(files: ModelFiles) -> str | None:
    """Return why a model's adapter cannot go on training, as the rest of a sentence about it, or None if it can."""
    assert files.adapter is not None
    network = going_on(files).skeleton
    others = files.adapter.targets(network).keys() - _adaptable(network).keys()
    return files.adapter.beyond_lora(network) or (f"adapts {min(others)}" if others else None)


def settings_of(files: ModelFiles) -> LoraSettings:
    """Return the settings that describe a model's adapter, which must be able to go on training."""
    assert files.adapter is not None
    adapter, network = files.adapter, files.skeleton
    own = adapter.targets(network)
    experts = _has_stacks(own.values()) or not _has_stacks(_adaptable(network).values())
    usual = LoraSettings(
        rank=adapter.rank, alpha=adapter.alpha, experts=experts, base="nf4" if adapter.on_nf4 else None
    )
    if _chosen(files, network, usual).keys() == own.keys():
        return usual
    layers, stacks = _peft_targets(network, own)
    return usual.model_copy(update={"targets": (*layers, *stacks)})


def goes_on(files: ModelFiles, settings: LoraSettings) -> bool:
    """Return whether a model has an adapter that these settings describe, and which therefore goes on training."""
    if (adapter := files.adapter) is None or settings.rank is None or cannot_go_on(files):
        return False
    chosen, own = _chosen(files, files.skeleton, settings).keys(), adapter.targets(files.skeleton).keys()
    return (settings.rank, settings.alpha, chosen) == (adapter.rank, adapter.alpha, own)


def merged_start(files: ModelFiles, settings: LoraSettings) -> ModelFiles:
    """Return a model's files such that they load, with any adapter merged, as a run with these settings began."""
    if files.adapter is not None and goes_on(files, settings):  # The base is quantised, and the adapter is not.
        return replace(files, adapter=replace(files.adapter, on_nf4=settings.base == "nf4"))
    return replace(files, quantises=settings.base == "nf4")


def adapts_experts(files: ModelFiles, settings: LoraSettings) -> bool:
    return settings.rank is not None and _has_stacks(_chosen(files, files.skeleton, settings).values())


def _has_stacks(targets: Iterable[Target]) -> bool:
    return any(isinstance(each, StackTarget) for each in targets)


def _adaptable(network: Any) -> dict[str, Target]:
    """Return, by name, the targets whose adapters can be trained."""
    found = {name: linear_target(name, layer) for name, layer in projections(network).items()}
    for name, target in every_target(network).items():
        owner, _, last = name.rpartition(".")
        if type(target) is not Target and last not in read_directly(network.get_submodule(owner).__class__):
            found[name] = target
    return found


def _chosen(files: ModelFiles, network: Any, settings: LoraSettings) -> dict[str, Target]:
    """Return, by name, the targets that the settings choose. A name that chooses nothing is refused."""
    every, given = _adaptable(network).values(), settings.targets or (ALL_LINEAR,)
    allowed = [each for each in every if settings.experts or not isinstance(each, StackTarget)]
    if all(isinstance(each, EmbeddingTarget | HeadTarget) for each in allowed) and not settings.targets:
        raise BurnishError(f"{files.name} has no linear layer that an adapter can be added to. Unset lora.rank.")
    for ending in given:
        if not any(is_named(name, [ending]) for each in allowed for name in (*_names(each), *_halves(each))):
            names = sorted({each.name.rpartition(".")[2] for each in allowed})
            unless = "" if len(allowed) == len(every) else " while lora.experts is false"
            raise BurnishError(
                f"lora.targets has {ending!r}, which is no layer of {files.name} that can be adapted{unless}."
                f"{suggestion(ending, names)} Choose from {', '.join(names)}."
            )
    chosen = {}
    for target in allowed:
        halves = sum(is_named(name, given) for name in _halves(target))
        if halves == 2 or any(is_named(name, given) for name in _names(target)):
            chosen[target.name] = target
        elif halves:
            raise BurnishError(
                f"The routed experts of {files.name} hold gate_proj and up_proj as one weight, and lora.targets has "
                "only one of the two. Name both, or set lora.experts to false."
            )
    return chosen


def _names(target: Target) -> tuple[str, str]:
    """Return a target's own name, and the one that stands for its kind in any family."""
    return target.name, {EmbeddingTarget: "embed_tokens", HeadTarget: "lm_head"}.get(type(target), ALL_LINEAR)


def _halves(target: Target) -> list[str]:
    """Return the names that checkpoints give to the two halves of a stack which transformers has fused."""
    owner, _, last = target.name.rpartition(".")
    is_fused = isinstance(target, StackTarget) and last == "gate_up_proj"
    return [f"{owner}.gate_proj", f"{owner}.up_proj"] if is_fused else []


def _peft_targets(network: Any, chosen: dict[str, Target]) -> tuple[list[str], list[str]]:
    """Return peft's target_modules and target_parameters. They are short names, unless those would match more."""
    stacks = [name for name, each in chosen.items() if isinstance(each, StackTarget)]
    layers = [name for name in chosen if name not in stacks]
    modules, weights = [name for name, _ in network.named_modules()], [name for name, _ in network.named_parameters()]
    halves = [name for each in every_target(network).values() for name in _halves(each)]
    return _shortened(layers, 1, modules + weights + halves), _shortened(stacks, 2, weights)


def _shortened(names: list[str], parts: int, among: list[str]) -> list[str]:
    """Return the last `parts` of some dotted names if those match no other name `among` some, or else the names."""
    short = sorted({".".join(name.split(".")[-parts:]) for name in names})
    return short if {name for name in among if is_named(name, short)} == set(names) else names
