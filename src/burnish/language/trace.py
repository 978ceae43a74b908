"""This module traces one rank of a layout: its real sharding and passes, on fake tensors and a fake process group.

A model whose layers are all alike is traced twice, with a few layers and with one more, and the difference is scaled to
the stage's depth. Each rank is taken to get an equal share of the tokens that go to experts.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from burnish.core.tree import Batch, build_tree
from burnish.kernels.head import LogitTransform
from burnish.kernels.linear import state_of
from burnish.kernels.shards import local
from burnish.kernels.tracing import Meter, fake_gpu, fake_ranks
from burnish.language.layouts import RankLayout
from burnish.learner.moments import moment_bytes
from burnish.models.fast import FastTier
from burnish.models.files import ModelFiles
from burnish.models.hybrid import recurrent_layers
from burnish.models.lora import FrozenBase
from burnish.models.rungs import Rung
from burnish.models.setup import ModelLoader
from burnish.models.source import Source
from burnish.models.tier import SCORE, decoder_layers
from burnish.models.vision import VisionInputs
from burnish.parallel.context import DealtBatch
from burnish.parallel.cut import Cut
from burnish.parallel.experts import DealtExperts
from burnish.parallel.fsdp import Sharded
from burnish.parallel.mesh import DistributedMesh
from burnish.parallel.policy import PartialPolicy
from burnish.parallel.schedule import passes_ahead

T = TypeVar("T")
FEW_LAYERS = 3  # With these, one layer runs while the next is gathered and the last one's gradient is summed.


@dataclass(frozen=True)
class RankTrace:
    """A RankTrace gives the bytes of the policy on one rank. Those that it sends are for one micro-batch."""

    layers: int
    weights: int
    gradient: int
    moments: int
    working: int  # the peak of all else: gathered weights, the buffers of collectives, and activations
    sent: dict[str, int]


def why_untraced(layout: RankLayout) -> str:
    """Return why a layout's policy cannot be traced, or "" if it can."""
    files = layout.job.models["policy"]
    obstacles = {
        "its base is in nf4": files.nf4_weights,
        "it has recurrent layers": recurrent_layers(files.config.get_text_config()),
        "it is not in the fast tier": not layout.job.is_fast,
    }
    return next(filter(obstacles.get, obstacles), "")


def trace_rank(layout: RankLayout, cut: Cut) -> RankTrace:
    """Trace the first rank of a stage through one micro-batch. The passes that it has open beside that are added."""
    job, (rounds, tokens, _) = layout.job, layout.micro_batches
    layers, whole = job.sizes["policy"].layers_of(cut), decoder_layers(job.models["policy"].skeleton)
    are_alike = len({sum(weight.numel() for weight in layer.parameters()) for layer in whole}) == 1
    # The first time that DTensor meets an operation, it tries that on whole tensors. So the first trace is dropped.
    _count(layout, cut, cut.stages if are_alike else len(whole))
    if are_alike and layers > (few := FEW_LAYERS) + 1:
        counts, more = (_count(layout, cut, each * cut.stages) for each in (few, few + 1))
        counts = Counter({name: size + (layers - few) * (more[name] - size) for name, size in counts.items()})
    else:
        counts = _count(layout, cut, layers * cut.stages if are_alike else len(whole))
    wire = job.footprints["policy"].residual * math.ceil(tokens / layout.cluster.mesh_shape["context"])
    others = max(min(passes_ahead(cut) + 1, rounds * cut.chunks) / cut.chunks - 1, 0)
    peak = max(size for name, size in counts.items() if name.startswith("peak/")) + others * (counts["saved"] + wire)
    sent = {name.removeprefix("sent/"): size for name, size in counts.items() if name.startswith("sent/")}
    sent["between stages"] = wire * sum((chunk > 0) + (chunk < cut.last) for chunk in cut.own)
    working = int(peak) - counts["weights"] - counts["gradient"]
    return RankTrace(layers, counts["weights"], counts["gradient"], counts["moments"], working, sent)


def _count(layout: RankLayout, cut: Cut, depth: int) -> Counter[str]:
    """Return a rank's bytes, by name, in a pass of the model cut down to some depth, with one chunk for each stage."""
    job, cluster = layout.job, layout.cluster.model_copy(update={"pipeline_chunks": 1})
    files, (_, tokens, rung) = _with_depth(job.models["policy"], depth), layout.micro_batches
    tuning, meter = ModelLoader(job.plan, job.config.lora).tuning(files, "policy"), Meter()
    unit = cluster.mesh_shape["context"] * cluster.mesh_shape["tensor"] * (cluster.expert_parallel or 1)
    rows = np.arange(unit * math.ceil(tokens / unit))  # So many can be dealt evenly.
    batch = Batch(build_tree([[0] * len(rows)]), rows, labels=0 * rows, temperature=np.ones(len(rows)), kept_ids=None)
    skeleton, network, dtype = files.skeleton, files.empty_network(), job.plan.dtype
    with fake_ranks(cut.stage * job.count // cut.stages, job.count):
        mesh = _LoneMesh("cpu", cluster, lambda: None)
        batch = batch if mesh.context is None else DealtBatch.of(batch, mesh.context)
        with fake_gpu():
            scope = _sharded(network, mesh, dtype, tuning)
            with meter:  # FSDP makes the storage of its gathered weights now, and only resizes that later.
                policy = _Unchecked(skeleton, network, dtype, scope, mesh, frozen=tuning is not None)
            meter.sent.clear()
            weights = list(policy.parameters())
            for weight in weights:  # They have one in every micro-batch but the first.
                weight.grad = torch.empty_like(weight) if weight.requires_grad else None
            counts = Counter(
                weights=sum(local(weight).nbytes for weight in weights),
                gradient=sum(local(weight).nbytes for weight in weights if weight.requires_grad),
                moments=moment_bytes(weights, job.config.optim.model_copy(update={"moments": layout.moments})).device,
            )
            meter.hold([*weights, *(weight.grad for weight in weights)])
            _watch(policy, meter)
            with meter, torch.enable_grad():
                output = _forward(policy, batch, rung, len(rows) // mesh.context_size)
                gathered = sum(local(x).nbytes for x in policy.parameters() if all(x is not y for y in weights))
                counts["saved"], meter.phase = meter.held - gathered - counts["weights"] - counts["gradient"], "layers"
                if output.requires_grad:
                    output.backward(torch.empty_like(output))
    counts.update({f"peak/{name}": size for name, size in meter.peaks.items()})
    counts.update({f"sent/{name}": size for name, size in meter.sent.items()})
    return counts


def _sharded(network: Any, mesh: DistributedMesh, dtype: torch.dtype, tuning: FrozenBase | None) -> Sharded:
    """Give a network on the meta device fake weights, and shard it."""
    made: dict[Tensor, Tensor] = {}
    for module in network.modules():
        for name, old in (module._parameters | module._buffers).items():
            if old is not None and old not in made:
                new = torch.empty(old.shape, dtype=old.dtype)
                made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(module, name, made.get(old))
    network.to_empty = lambda device: network  # Torch cannot exchange one fake tensor for another.
    files: Any = _Unloaded(network)
    with unset_fake_temporarily():  # FSDP joins meshes, whose lists of ranks must be real.
        ranks, base = (mesh.device_mesh, mesh.world, False, mesh.tick), tuning and replace(tuning, adapters=None)
        scope = _Unread(files, *ranks, dtype, base, cut=mesh.cut, experts=mesh.experts)
    if tuning is not None:
        tuning.attach(network, network.device, scope)
    return scope


def _forward(policy: PartialPolicy, batch: Batch, rung: Rung, rows: int) -> Tensor:
    """Return the last stage's log-probabilities, or the hidden states that any other stage sends on."""
    if (stage := policy.stage) is None:
        return policy.hidden_and_scores(batch, rung)[1].logp
    chunk = stage.cut.stage
    with stage.at(chunk, torch.empty(rows, stage.width, requires_grad=True) if chunk else None):
        return policy.hidden_and_scores(batch, rung)[1].logp if chunk == stage.cut.last else policy.advance(batch, rung)


def _with_depth(files: ModelFiles, depth: int) -> ModelFiles:
    config = copy.deepcopy(files.config)
    text = config.get_text_config()
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == text.num_hidden_layers:
            setattr(text, name, (value * 2)[:depth])
    text.num_hidden_layers = depth
    return replace(files, config=config, adapter=None, trains_adapter=False)


def _watch(policy: PartialPolicy, meter: Meter) -> None:
    """Have experts get even shares, and start a phase once the layers' backward pass is over.

    Each phase's peak grows with the depth at a rate of its own, so each is scaled by itself.
    """

    def evenly(apply: Callable[..., Tensor], ways: int, rows: Tensor, experts: Tensor) -> Tensor:
        meter.answer = len(rows) // ways
        try:
            return apply(rows, experts)
        finally:
            meter.answer = None

    def end_of_layers(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: setattr(meter, "phase", "ends"))

    for module in policy.network.modules():
        if isinstance(module, DealtExperts):
            vars(module).update(apply_experts=partial(evenly, module.apply_experts, module.peers.experts.size()))
            vars(module).update(most_tokens=int)
    first = next(layer for layer in decoder_layers(policy.network) if list(layer.parameters()))
    first.register_forward_pre_hook(end_of_layers, prepend=True)


class _LoneMesh(DistributedMesh):
    """In a _LoneMesh, every other rank gives the value that this one does."""

    def all_gather(self, value: T) -> list[T]:
        return [value] * self.size


class _NoFiles(Source):
    def find(self, name: str) -> None:
        return None


@dataclass(frozen=True)
class _Unloaded:
    """_Unloaded stands for a model's files, and gives a network that has already been made."""

    network: Any
    source, adapter, published_nf4 = _NoFiles(""), None, None

    def empty_network(self) -> Any:
        return self.network


class _Unread(Sharded):
    """An _Unread scope shards a network, and reads no weights into it."""

    def _load(self, files: ModelFiles, tick: Callable[[], None]) -> None:
        pass


class _Unchecked(PartialPolicy):
    """An _Unchecked policy takes the fast tier and a plain head on trust, since checking them takes real numbers."""

    def _prepare(self, network: Any, dtype: torch.dtype) -> None:
        self.network, self.dtype, self.device = network, dtype, network.device
        self.is_reward_model, self._logit_transform = SCORE in self._names, LogitTransform()
        self.tier, self.tier_reason = FastTier(network, tuned=True, dtype=dtype), ""
        self._mode, self._vision_inputs = state_of(network), VisionInputs(network)
