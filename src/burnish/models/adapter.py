"""This module reads an adapter that peft saved, finds its base, and says how it can be applied."""

import copy
import hashlib
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from burnish.core.errors import BurnishError, need
from burnish.kernels.linear import DOWN, UP
from burnish.models.source import Source
from burnish.models.targets import (
    EmbeddingTarget,
    HeadTarget,
    StackTarget,
    Target,
    every_target,
    from_peft,
    is_named,
    peft_shapes,
)
from burnish.models.tier import SCORE, head_of
from burnish.store.folder import ADAPTER_CONFIG, RunFolder, check_base
from burnish.store.kept import is_kept
from burnish.store.weights import ADAPTER, ADAPTER_PREFIX

PEFT_DEFAULT = 8  # of the rank and of alpha
PICKLED = "adapter_model.bin"  # as peft saved adapters before it used safetensors
ON_NF4 = "base_quantization_config.json"  # An adapter has this file if it was trained on its base in nf4.
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # peft's name for rows that take the place of a layer's own
WHOLE = ".base_layer.weight"  # peft's name for the weight of an adapted embedding or head, which it saves whole
FUSED = r".*\.gate_up_proj"  # the pattern whose rank and alpha peft doubles, if told to adapt both halves of it
# Whatever their values, these keys of a config leave an adapter plain LoRA, provided that its tensors are.
_PLAIN = {"peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "base_model_name_or_path"}
_PLAIN |= {"revision", "r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out", "trainable_token_indices"}
_PLAIN |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"}
_PLAIN |= {"megatron_core", "qalora_group_size", "eva_config", "target_parameters"}
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_NOT_MERGEABLE = (
    "num_virtual_tokens",
    "adapter_len",
    "alora_invocation_tokens",
    "layer_replication",
    "megatron_config",
)


@dataclass(frozen=True, eq=False)
class StoredAdapter:
    """A StoredAdapter is a peft adapter in a folder or on the hub."""

    name: str
    source: Source
    config: dict[str, Any]
    file: Path  # of its tensors
    tensors: dict[str, Tensor]  # by the names that they have in the stock model
    beside_weights: bool  # whether its folder also holds a whole model, which is then its base
    score: Tensor | None = None  # a reward model's head, which is not among the `tensors`
    on_nf4: bool = False  # whether it was trained on its base's weights as nf4 rounds them

    @classmethod
    def find(cls, name: str, source: Source) -> "StoredAdapter | None":
        """Return the adapter that a source holds, or None if it holds none."""
        if (config_file := source.find(ADAPTER_CONFIG)) is None:
            return None
        source, config = source.at(config_file.parent.name), json.loads(config_file.read_bytes())
        if feature := next(filter(config.get, _NOT_MERGEABLE), None):
            raise BurnishError(
                f"The adapter in {name} has {feature}, so it is no change of its base's weights, and can be neither "
                "trained nor merged. Choose a LoRA adapter without it, or the base model."
            )
        if (file := source.find(ADAPTER) or source.find(PICKLED)) is None:
            raise BurnishError(f"The adapter in {name} has no {ADAPTER}. Save it again with peft's save_pretrained.")
        stored = load_file(file) if file.name == ADAPTER else torch.load(file, "cpu", weights_only=True)
        # The tensors are copied, since they would otherwise change with the file that they are mapped from.
        tensors = {key.removeprefix(ADAPTER_PREFIX): each.to(torch.float32, copy=True) for key, each in stored.items()}
        weights = (Path(source.path).glob(pattern) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
        if (score := tensors.pop(SCORE, None)) is not None:
            config["modules_to_save"] = sorted({*config.get("modules_to_save", ())} - {"score", "classifier"})
        beside_weights, on_nf4 = source.is_folder and any(map(any, weights)), source.find(ON_NF4) is not None
        return cls(name, source, config, file, tensors, beside_weights, score, on_nf4)

    def metadata(self) -> dict[str, str]:
        """Return the notes in the header of the tensors' file."""
        if self.file.name != ADAPTER:
            return {}
        with safe_open(self.file, "pt") as file:
            return file.metadata() or {}

    def base(self) -> str:
        """Return the name of the model that this adapter is applied to. One that was kept with it comes first."""
        folder, named = Path(self.source.path).absolute(), self.config.get("base_model_name_or_path")
        if self.beside_weights:
            return self.source.path
        if self.source.is_folder:
            run = RunFolder(folder.parent)
            if not named and (folder / "base").is_dir():
                return str(folder / "base")
            if run.holds_run and folder in (run.adapter, run.start):
                if is_kept(run.base):
                    return str(run.base)
                check_base(run, named or "")
        if named and Path(named).is_dir():
            return str(Path(named).absolute())
        if not named or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", named):
            problem = f"has the base {named}, which does not exist" if named else "does not name its base"
            raise BurnishError(
                f"The adapter in {self.name} {problem}. Set base_model_name_or_path in its {ADAPTER_CONFIG} to the "
                "folder or the hub name of the model that it was trained on."
            )
        return f"{named}@{revision}" if (revision := self.config.get("revision")) else named

    @property
    def rank(self) -> int:
        return int(self.config.get("r", PEFT_DEFAULT))

    @property
    def alpha(self) -> float:
        """Return the alpha for which the adapter's scale is alpha / rank. rsLoRA divides by the rank's root."""
        alpha = float(self.config.get("lora_alpha", PEFT_DEFAULT))
        return alpha * self.rank**0.5 if self.config.get("use_rslora") else alpha

    def targets(self, network: Any) -> dict[str, Target]:
        """Return, by name, the weights of a network that have factors here."""
        found, stacks = dict[str, Target](), self.config.get("target_parameters") or ()
        for name, target in every_target(network).items():
            if not isinstance(target, StackTarget):
                found |= {name: target} if target.peft_names(())[0] in self.tensors else {}
            elif is_named(name, stacks):
                found[name] = replace(target, doubled=self._doubles and bool(re.fullmatch(FUSED, name)))
        return found

    @property
    def _doubles(self) -> bool:
        """Return whether the adapter's only patterns are those that peft writes for the fused stacks of experts."""
        patterns = self.config.get("rank_pattern"), self.config.get("alpha_pattern")
        return patterns == ({FUSED: 2 * self.rank}, {FUSED: 2 * self.alpha}) and not self.config.get("use_rslora")

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of what the adapter does. A layer whose B is still zero does nothing, whatever its A is."""
        digest = hashlib.sha256(repr([self.config.get(key) for key in ("r", "lora_alpha", "use_rslora")]).encode())
        for name, tensor in sorted(self.tensors.items()):
            if self.tensors.get(name.replace(DOWN, UP), tensor).any():
                digest.update(name.encode() + tensor.numpy().tobytes())
        if self.score is not None:
            digest.update(self.score.numpy().tobytes())
        return digest.hexdigest()

    def beyond_lora(self, network: Any) -> str | None:
        """Return what makes this more than plain LoRA on a network's targets and rows of its head, or None."""
        if self.beside_weights:
            return "lies beside its base's weights"
        if (kind := self.config.get("peft_type")) != "LORA":
            return f"is of the type {kind}"
        plain = _PLAIN | {"rank_pattern", "alpha_pattern"} if self._doubles else _PLAIN
        for key, value in self.config.items():
            if value and key not in plain and value not in _PLAIN_VALUES.get(key, ()):
                return f"has {key} = {json.dumps(value):.60}"
        targets, heads = self.targets(network), head_names(network)
        shapes, ends = peft_shapes(targets, self.rank), ends_among(targets)
        if missing := shapes.keys() - self.tensors.keys():
            return f"lacks the tensor {min(missing)}"
        if len(heads) > 1 and ends and self.config.get("ensure_weight_tying"):
            return "has ensure_weight_tying = true"
        shapes |= {name + WHOLE: network.get_submodule(name).weight.shape for name in ends}
        # peft cannot give one weight both new rows and an adapter.
        rows = {name + TOKEN_ROWS for name in heads} if self.rows(network) and ends.isdisjoint(heads) else set()
        for name, tensor in self.tensors.items():
            if name not in rows and shapes.get(name) != tensor.shape:
                return f"has the tensor {name}"
        copies = [self.tensors[name + WHOLE] for name in heads if name + WHOLE in self.tensors]
        if any(not each.equal(copies[0]) for each in copies[1:]):
            return "has an embedding and a head that differ, although its base ties them"
        return None if targets else "adapts no layer"

    def rows(self, network: Any) -> dict[int, Tensor]:
        """Return the rows of the output head that the adapter replaces, by id, such as that of a stop token."""
        layer, indices = head_names(network)[0], self.config.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            indices = next((ids for key, ids in indices.items() if f".{layer}".endswith(f".{key}")), [])
        rows = self.tensors.get(layer + TOKEN_ROWS)
        return {} if rows is None else dict(zip(indices, rows, strict=True))

    def fit(self, config: Any, network: Any) -> Any:
        """Return a copy of the base's config that describes the merged model, whose head may be larger, or untied."""
        names = {module: name for name, module in network.named_modules()}
        ends = tuple(f"{names[each]}." for each in (network.get_input_embeddings(), head_of(network)))
        changed = {key: x for key, x in self.tensors.items() if key.startswith(ends) and not key.endswith(TOKEN_ROWS)}
        config = untied(config) if changed and network.get_output_embeddings() else copy.deepcopy(config)
        for name, tensor in changed.items():
            if name.endswith(".weight") and ".lora_" not in name:
                config.get_text_config().vocab_size = len(tensor)
        return config

    @torch.no_grad()
    def merged_by_peft(self, base: Any, config: Any) -> Any:
        """Return a whole network with the adapter merged into it. `config` is the one that `fit` gives."""
        peft, ids = need("peft", "lora", f"The adapter in {self.name}"), torch.tensor([[1, 2, 3, 4]])
        if (size := config.get_text_config().vocab_size) != base.config.get_text_config().vocab_size:
            base.resize_token_embeddings(size, mean_resizing=False)
        head, options = base.get_output_embeddings(), {"torch_device": "cpu", "strict_adapter_check": "error"}
        adapted = peft.PeftModel.from_pretrained(base, self.source.path, revision=self.source.revision, **options)
        expected = adapted.eval()(input_ids=ids, use_cache=False).logits
        if not getattr(config, "tie_word_embeddings", True):  # A change to one of the two must not reach the other.
            head.weight = nn.Parameter(head.weight.clone())
            base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
        merged = adapted.merge_and_unload()
        if not (merged(input_ids=ids, use_cache=False).logits - expected).abs().max() <= 1e-2 * expected.abs().max():
            raise BurnishError(
                f"The adapter in {self.name} gives other outputs once peft has merged it, so it cannot be trained "
                "exactly. Choose another adapter, or its base model."
            )
        return merged


class PlainLora:
    """A PlainLora is a stored adapter that is no more than plain LoRA, read for one network without peft."""

    def __init__(self, adapter: StoredAdapter, network: Any) -> None:
        self.targets, self._scale = adapter.targets(network), adapter.alpha / adapter.rank
        self.factors, self.rows = from_peft(self.targets, adapter.tensors), adapter.rows(network)
        heads = head_names(network)
        self.whole: dict[str, Tensor] = {}  # the base's weights that the adapter replaces, under each of their names
        for name in self.targets:
            if (weight := adapter.tensors.get(name + WHOLE)) is not None:
                self.whole |= {f"{each}.weight": weight for each in (heads if name in heads else [name])}
        self._head = next((each for each in self.targets.values() if isinstance(each, HeadTarget)), None)
        # Merging unties a head, unless a reward model is about to drop it. Its adapter must not reach the embedding.
        self._merged = {each.weight: each for name, each in self.targets.items() if name not in heads[1:]}

    def base(self, name: str, weight: Tensor) -> Tensor:
        """Return the weight that the adapter is applied to, given the one in the base's files."""
        return self.whole[name].clone() if name in self.whole else weight

    def merged(self, name: str, weight: Tensor) -> Tensor:
        base, target = self.base(name, weight), self._merged.get(name)
        return base if target is None else target.merged(base, self.factors, self._scale)

    def adapted_head(self, base: Tensor) -> Tensor:
        return base if self._head is None else self._head.merged(base, self.factors, self._scale)


def ends_among(targets: dict[str, Target]) -> set[str]:
    """Name the embedding and the output head, as far as they are among some targets."""
    return {name for name, each in targets.items() if isinstance(each, EmbeddingTarget | HeadTarget)}


def is_tied(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


def untied(config: Any) -> Any:
    """Return a copy of a model's config in which the output head has a weight of its own."""
    config = copy.deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def head_names(network: Any) -> list[str]:
    """Name the layers that hold the output head's weight. The embedding comes first if the two are tied."""
    head, named = head_of(network).weight, network.named_parameters(remove_duplicate=False)
    return [name.removesuffix(".weight") for name, weight in named if weight is head]
