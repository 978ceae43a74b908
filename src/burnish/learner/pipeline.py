"""Running micro-batches on ranks that each compute only a part of a pass: some of its layers, or some of its rows.

Only the last stage gets scores, and so only it computes the loss. Between two stages passes one tensor, the wire, which
holds side by side the hidden states of every model of the pass, and the routing so far if the experts are balanced.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.core.targets import Array, Scores, Targets
from burnish.core.tree import Batch
from burnish.learner.microbatch import Forward, MicrobatchRunner, Scored
from burnish.models.experts import Routers
from burnish.models.rungs import Rung
from burnish.parallel.context import DealtBatch
from burnish.parallel.mesh import DistributedMesh, Stranded
from burnish.parallel.schedule import RECEIVE, SEND, Pass, Transfers, steps_of

T = TypeVar("T")


@dataclass(frozen=True)
class _Job:
    """A _Job is what all passes over some targets have in common."""

    targets: Targets[Array]
    models: list[Any]  # PartialPolicy
    forward: Forward  # of the last chunk
    routers: Routers | None

    @property
    def widths(self) -> list[int]:
        """Return the width of each part of the wire."""
        return [model.stage.width for model in self.models] + ([2 * self.routers.experts] if self.routers else [])


class PipelineRunner(MicrobatchRunner):
    """A PipelineRunner is the runner of a mesh with stages, or with context parallelism, or both."""

    _mesh: DistributedMesh
    _error: BurnishError | None = None  # that the loss raised, while the other stages were in the middle of a batch

    def agreed(self, work: Callable[[], T]) -> T | None:
        """Put off an error until the pipeline has drained, since the other stages cannot hear of it before."""
        if self._mesh.pipeline is None:
            return super().agreed(work)
        try:
            return None if self._error else work()
        except BurnishError as error:
            self._error = error
            return None

    def sum_gradients(self) -> None:
        super().sum_gradients()
        trained: list[Any] = self._models.trained
        for model in trained:
            names = model.stage.tied if model.stage else ()
            self._mesh.sum_tied([weight for weight in map(model.network.get_parameter, names) if weight.requires_grad])

    def _passes(
        self, targets: Targets[Array], models: list[Any], forward: Forward, routers: Routers | None = None
    ) -> Iterator[Scored]:
        job, group = _Job(targets, models, forward, routers), self._mesh.context
        microbatches = (
            (rows, rung, batch if group is None else DealtBatch.of(batch, group))
            for rows, rung, batch in self._split(targets, models)
        )
        if self._mesh.pipeline is None:
            yield from (self._last_chunk(job, *microbatch, None) for microbatch in microbatches)
            return
        self._error, packed = None, list(microbatches)
        try:
            yield from self._pipelined(job, packed, Transfers(self._mesh.pipeline))
        except BurnishError as error:  # A model has refused its input, and the other stages are waiting for this one.
            raise Stranded(str(error)) from error
        self._mesh.agreed(self._raise_any_error)
        self._between()

    def _raise_any_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _pipelined(
        self, job: _Job, microbatches: list[tuple[Array, Rung, Batch]], transfers: Transfers
    ) -> Iterator[Scored]:
        """Make this stage's passes. The caller makes the last chunk's backward pass, before it asks for more scores."""
        cut, learns = self._mesh.cut, torch.is_grad_enabled()
        in_flight: dict[Pass, tuple[Tensor | None, Tensor | None]] = {}  # each chunk's input and output
        result: Any = None
        for kind, step in steps_of(cut, len(microbatches), learns):
            rows, rung, batch = microbatches[step.microbatch]
            if kind == RECEIVE:
                transfers.expect(torch.empty(_count_rows(batch), sum(job.widths), device=job.models[0].device), step)
            elif kind == SEND:
                transfers.send(result, step.then)
            elif step.backward:
                result = _backward(*in_flight.pop(step), transfers.take(step))
            else:
                self._current = len(batch.tree.ids), False, learns
                if (wire := transfers.take(step)) is not None:
                    wire.requires_grad_(learns)
                if step.chunk == cut.last:
                    result = None
                    yield self._last_chunk(job, rows, rung, batch, wire)
                else:
                    result = self._chunk(job, step.chunk, rung, batch, wire)
                if learns:
                    in_flight[step._replace(backward=True)] = wire, result
        transfers.finish()

    def _chunk(self, job: _Job, chunk: int, rung: Rung, batch: Batch, wire: Tensor | None) -> Tensor:
        """Return the wire that leaves a chunk."""

        def advance(model: Any) -> Tensor:
            with torch.no_grad() if model in self._models.teachers else contextlib.nullcontext():
                return model.advance(batch, rung)

        parts, routing = _at_chunk(job, chunk, batch, wire, lambda: list(map(advance, job.models)))
        return torch.cat(parts if routing is None else [*parts, routing.flatten(1)], 1)

    def _last_chunk(self, job: _Job, rows: Array, rung: Rung, batch: Batch, wire: Tensor | None) -> Scored:
        scores: Scores[Tensor]
        scores, routing = _at_chunk(job, self._mesh.cut.last, batch, wire, partial(job.forward, batch, rung))
        if isinstance(batch, DealtBatch):
            scores, routing = batch.all_scores(scores), None if routing is None else batch.all_rows(routing)
        if job.routers is None or routing is None or not len(rows):
            return rows, scores, None
        return rows, scores, job.routers.balance_of(routing, batch.tree, job.targets.select(rows))


def _at_chunk(job: _Job, chunk: int, batch: Batch, wire: Tensor | None, work: Callable[[], T]) -> tuple[T, Any]:
    """Do work in which the models run one chunk. Return its result, and the rows' routing up to the chunk's end."""
    parts: list[Any] = [None] * len(job.models) if wire is None else list(wire.split(job.widths, 1))
    with contextlib.ExitStack() as stack:
        for model, received in zip(job.models, parts, strict=False):
            if model.stage is not None:
                stack.enter_context(model.stage.at(chunk, None if received is None else received.contiguous()))
        recorded = stack.enter_context(job.routers.recording()) if job.routers else []
        result = work()
    if job.routers is None:
        return result, None
    routing = job.routers.routing(recorded[0], _count_rows(batch), job.models[0].device)
    return result, routing if wire is None else routing + parts[-1].view_as(routing)


def _backward(wire: Tensor | None, output: Tensor | None, grad: Tensor | None) -> Tensor | None:
    """Make a chunk's backward pass, unless the loss has, and return the gradient of the wire that entered it."""
    if output is not None and output.requires_grad:  # With adapters, nothing in the first chunk may learn.
        output.backward(grad)
    return None if wire is None else torch.zeros_like(wire) if wire.grad is None else wire.grad


def _count_rows(batch: Batch) -> int:
    return len(batch.own_rows if isinstance(batch, DealtBatch) else batch.tree.ids)
