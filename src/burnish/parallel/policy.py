"""A PartialPolicy is a policy of which a rank holds only some layers or experts, or runs only some of a tree's rows."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from burnish.core.errors import BurnishError
from burnish.core.tree import Batch
from burnish.kernels.attention import Layout, TreeLayout
from burnish.kernels.embedding import look_up
from burnish.kernels.head import LogitTransform
from burnish.kernels.linear import adapter_weights
from burnish.kernels.shards import local, whole
from burnish.models.fast import FastTier
from burnish.models.policy import FINGERPRINTED, ParamScope, Policy, short_batch
from burnish.models.rungs import Rung, on_rung
from burnish.models.tier import SCORE
from burnish.models.vision import Rows, VisionInputs
from burnish.parallel.context import DealtBatch, DealtLayout
from burnish.parallel.mesh import DistributedMesh
from burnish.parallel.stages import Stage


class PartialPolicy(Policy):
    """A PartialPolicy runs the chunk that its `stage` is at. Only the last chunk gives scores, and others `advance`."""

    def __init__(
        self, skeleton: Any, network: Any, dtype: torch.dtype, scope: ParamScope, mesh: DistributedMesh, frozen: bool
    ) -> None:
        """Wrap a rank's `network`. The `skeleton` is the whole model, whose own weights may be `frozen`."""
        self.stage: Stage | None = getattr(scope, "stage", None)
        self._mesh, self._frozen, self._names = mesh, frozen, [name for name, _ in skeleton.named_parameters()]
        self._has_head = mesh.cut.last in mesh.cut.own
        super().__init__(network, dtype, scope=scope)
        self.is_reward_model = SCORE in self._names
        if mesh.splits_passes and not isinstance(self.tier, FastTier):
            raise BurnishError(
                f"cluster.pipeline_parallel and context_parallel need the fast tier, and this "
                f"{network.config.model_type} model is not in it: {self.tier_reason}. Unset them, and use "
                "cluster.learners."
            )

    def _prepare(self, network: Any, dtype: torch.dtype) -> None:
        super()._prepare(network, dtype)
        self._vision_inputs = VisionInputs(network)

    def _find_transform(self) -> LogitTransform:
        return super()._find_transform() if self._has_head else LogitTransform()

    def advance(self, batch: Batch, rung: Rung) -> Tensor:
        """Return the hidden states [rows, width] that a chunk passes to the next."""
        return self.scope(lambda: self._rows(batch, rung).clone())  # FSDP's hooks need a tensor that is no view.

    def _hidden(self, batch: Batch, rung: Rung) -> Tensor:
        if not self._mesh.splits_passes:
            return super()._hidden(batch, rung)
        return look_up(self._rows(batch, rung), self._tensor(batch.rows))

    def _rows(self, batch: Batch, rung: Rung) -> Tensor:
        """Return the hidden states of this rank's rows. Only the first chunk encodes pictures."""
        assert isinstance(self.tier, FastTier)
        tree, inputs = replace(batch.tree, ids=self._clamp_ids(batch.tree.ids)), self._vision_inputs
        is_first = self.stage is None or not self.stage.chunk
        rows = inputs.rows(tree) if is_first else Rows(self._tensor(tree.ids), self._tensor(inputs.positions(tree)))
        layout: Layout = TreeLayout(tree, self.device)
        own = batch.own_rows if isinstance(batch, DealtBatch) else None
        if isinstance(batch, DealtBatch):
            rows, layout = rows.select(batch.own_rows), DealtLayout(layout, len(tree.ids), batch.group)
        with self._replaying(batch, own), on_rung(self.network, rung):
            return self.tier.read(tree, rows, layout)

    def warm_up(self, learns: bool) -> None:
        if self._has_head:
            return super().warm_up(learns)
        for with_gradient in {False, learns}:
            with torch.set_grad_enabled(with_gradient):
                if (hidden := self.advance(short_batch(), Rung.KEEP)).requires_grad:
                    hidden.sum().backward()
            self.scope.release()
        self.network.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        held = {name: weight.detach() for name, weight in self.network.named_parameters() if weight.numel()}
        return (
            adapter_weights(self.network) | {name: held[name] for name in {SCORE} & {*held}} if self._frozen else held
        )

    def fingerprint(self) -> str:
        """Return the digest that one process would, from the first few numbers of each weight, wherever those lie."""
        held = dict(self.network.named_parameters())
        own = {name: _first_numbers(held[name].detach()) for name in self._names if name in held}
        samples: dict[str, Any] = {}
        for theirs in self._mesh.all_gather(own):
            samples |= {name: np.fmax(samples.get(name, sample), sample) for name, sample in theirs.items()}
        return hashlib.sha256(b"".join(samples[name].tobytes() for name in self._names)).hexdigest()


def _first_numbers(weight: Tensor) -> Any:
    """Return the numbers that a fingerprint reads of a weight, rounded to bf16, with NaN for those of other ranks."""
    count, part = min(FINGERPRINTED, weight.numel()), local(weight)
    if not isinstance(weight, DTensor):
        return whole(weight).flatten()[:count].bfloat16().float().cpu().numpy()
    column = partial(np.expand_dims, axis=1)
    places = np.stack(np.unravel_index(np.arange(count), weight.shape))
    places -= column(np.array(weight.__create_chunk_list__()[0].offsets))
    inside = ((places >= 0) & (places < column(np.array(part.shape)))).all(0)
    sample = np.full(count, np.nan, np.float32)
    sample[inside] = (
        part[tuple(torch.as_tensor(places[:, inside], device=part.device))].bfloat16().float().cpu().numpy()
    )
    return sample
