"""This module reads from a model's files only what one rank holds: its stage's layers, and its own experts.

transformers still does the loading, so that it renames, fuses and dequantises as it always does. It is given a model
that lacks the other stages' weights, and a view of the files that lacks the other ranks' experts.
"""

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from burnish.models.files import ModelFiles
from burnish.models.source import Source
from burnish.models.tier import head_of
from burnish.parallel.cut import UNCUT, Cut
from burnish.parallel.experts import routed_experts
from burnish.parallel.stages import held_elsewhere, hollow

_EXPERTS = re.compile(r"\.experts\.(?:(\d+)\.|[^.]+$)")  # a tensor of one expert, with its number, or of all of them
_INDEX, _WHOLE = "model.safetensors.index.json", "model.safetensors"


def own_share(files: ModelFiles, cut: Cut, ways: int, place: int) -> ModelFiles:
    """Return files whose `divert_weights` gives only a stage's weights, and only share `place` of `ways` of experts.

    It gives more where it cannot tell: everything from pickles, nf4 or peft, and whole stacks to merge an adapter.
    """
    source, by_peft = files.source, files.adapter is not None and files.plain_lora is None
    if (
        (cut == UNCUT and ways == 1)
        or by_peft
        or files.published_nf4
        or not (source.find(_INDEX) or source.find(_WHOLE))
    ):
        return files
    share = (1, 0) if files.merges_adapter else (ways, place)
    is_tied = head_of(files.skeleton).weight is files.skeleton.get_input_embeddings().weight
    must_learn = files.must_learn if cut.last in cut.own or (is_tied and 0 in cut.own) else ()  # It reads the head.
    return replace(files, source=_Share(source.path, source.revision, cut, *share), must_learn=must_learn)


@dataclass(frozen=True)
class _Share(Source):
    cut: Cut = UNCUT
    ways: int = 1
    place: int = 0

    def load(self, kind: Any, **options: Any) -> Any:
        """Return the network, with stand-ins for other stages' weights, and the report of its loading."""
        config = options.pop("config")
        with torch.device("meta"):
            empty = kind.from_config(copy.deepcopy(config))
        empty.config._attn_implementation = empty.config._experts_implementation = None
        if described := getattr(config, "quantization_config", None):
            empty.config.quantization_config = described
        stock, counts = type(empty), {len(module.down_proj) for module in routed_experts(empty)}
        taken = {} if self.cut == UNCUT else held_elsewhere(empty, self.cut)

        def build(network: Any, *args: Any, **kwargs: Any) -> None:
            stock.__init__(network, *args, **kwargs)
            for module in routed_experts(network) if deals else ():
                for name, stack in list(module.named_parameters(recurse=False)):
                    setattr(module, name, nn.Parameter(stack.detach()[: len(stack) // self.ways]))
            hollow(network, taken)
            for name in taken:  # Or transformers would give it random numbers.
                network.get_submodule(name.rpartition(".")[0])._is_hf_initialized = True
            ties = network.all_tied_weights_keys
            network.all_tied_weights_keys = {name: ties[name] for name in ties if name not in taken}

        part: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
        with self._stored() as stored:
            deals = self.ways > 1 and len(counts) == 1 and any(map(_EXPERTS.search, stored))
            given = dict(self._without_other_experts(stored, *counts)) if deals else stored
            network, report = part.from_pretrained(None, config=empty.config, state_dict=given, **options)
        weights = {name: weight for name, weight in taken.items() if isinstance(weight, nn.Parameter)}
        stand_ins = {weight: nn.Parameter(torch.zeros(()).expand(weight.shape)) for weight in weights.values()}
        for name, weight in weights.items():
            owner, _, own_name = name.rpartition(".")
            delattr(module := network.get_submodule(owner), own_name)
            module._parameters[own_name] = stand_ins[weight]  # Registering it would hand it over as if it were read.
        # A spare tensor is refused by the stage that holds its module.
        owners = {name.rpartition(".")[0] for name in taken}
        report["unexpected_keys"] = [key for key in report["unexpected_keys"] if key.rpartition(".")[0] not in owners]
        return network, report

    @contextlib.contextmanager
    def _stored(self) -> Iterator[dict[str, Any]]:
        """Yield the files' tensors by name. None is read until it is indexed."""
        index = self.find(_INDEX)
        shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index else {_WHOLE}
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(safe_open(self.require(shard), "pt")) for shard in sorted(shards)]
            yield {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118 (it is no dict)

    def _without_other_experts(self, stored: Mapping[str, Any], count: int) -> Iterator[tuple[str, Any]]:
        own = range(self.place * count // self.ways, (self.place + 1) * count // self.ways)
        for key, tensor in stored.items():
            if (found := _EXPERTS.search(key)) is None or (found[1] and int(found[1]) in own):
                yield key, tensor
            elif not found[1]:
                yield key, _Experts(tensor, own)


@dataclass(frozen=True)
class _Experts:
    """_Experts reads some experts of a stored stack, when it is indexed."""

    stack: Any
    own: range

    def __getitem__(self, _: Any) -> Tensor:
        return self.stack[self.own.start : self.own.stop]
