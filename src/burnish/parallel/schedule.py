"""This module orders a pipeline's passes by 1F1B (Narayanan et al. 2021), interleaved if a stage has several chunks.

Each rank works out the same timetable of all stages, and posts its transfers in that timetable's order. So both ends of
any transfer have already posted every earlier one, and no two ranks can wait for each other.
"""

from collections import deque
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from burnish.parallel.cut import Cut


class Pass(NamedTuple):
    """A Pass takes one micro-batch through one chunk."""

    microbatch: int
    chunk: int
    backward: bool = False

    @property
    def then(self) -> "Pass":
        """Return the pass that is sent this one's result. Its chunk lies outside the model if there is none."""
        return self._replace(chunk=self.chunk + (-1 if self.backward else 1))


RUN, SEND, RECEIVE = "run", "send", "receive"
Step = tuple[str, Pass]  # run a pass, send its result, or start to receive its input


def passes_ahead(cut: Cut) -> int:
    """Return the number of forward passes that a stage makes before it takes turns with backward ones."""
    later = cut.stages - 1 - cut.stage
    return later if cut.chunks == 1 else 2 * later + (cut.chunks - 1) * cut.stages


def most_in_flight(cut: Cut) -> int:
    """Return the most passes through a chunk whose activations any stage keeps at once. That is the first stage."""
    return passes_ahead(Cut(cut.stages, cut.chunks)) + 1


def passes_of(cut: Cut, count: int, learns: bool) -> list[Pass]:
    """Return a stage's passes over `count` micro-batches. The last chunk goes backward as soon as it can."""
    # Micro-batches go through the chunks in groups of one for each stage. What the last group lacks is left out.
    groups = [range(first, first + cut.stages) for first in range(0, count, cut.stages)]
    order = forward = [Pass(number, chunk) for group in groups for chunk in cut.own for number in group]
    if learns:
        backward = [Pass(number, chunk, True) for group in groups for chunk in cut.own[::-1] for number in group]
        ahead = min(passes_ahead(cut), len(forward))
        steady = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
        order = forward[:ahead] + steady + backward[len(forward) - ahead :]
    return [each for each in order if each.microbatch < count]


def steps_of(cut: Cut, count: int, learns: bool) -> list[Step]:
    """Return all that a stage does, in order. In the timetable, a backward pass takes twice as long."""
    queues = [deque(passes_of(Cut(cut.stages, cut.chunks, stage), count, learns)) for stage in range(cut.stages)]
    ready = {Pass(number, 0): 0 for number in range(count)}  # when each pass has its input
    clocks, timed = [0] * cut.stages, list[tuple[int, int, Step]]()
    while any(queues):
        stage = next(stage for stage, queue in enumerate(queues) if queue and queue[0] in ready)
        now = queues[stage].popleft()
        start = max(clocks[stage], ready[now])
        clocks[stage] = end = start + 1 + now.backward
        ready[now.then if now.then.chunk <= cut.last else now._replace(backward=True)] = end
        if stage == cut.stage:
            timed.append((start, cut.stages, (RUN, now)))
        if stage == cut.stage and 0 <= now.then.chunk <= cut.last:
            timed.append((end, stage, (SEND, now)))
        elif now.then.chunk in cut.own:
            timed.append((end, stage, (RECEIVE, now.then)))
    return [step for *_, step in sorted(timed)]


class Transfers:
    """Transfers moves the inputs of passes between stages, while the ranks compute."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._sending: tuple[Tensor, dist.Work | None] | None = None
        self._arriving: dict[Pass, tuple[Tensor, dist.Work | None]] = {}

    def send(self, tensor: Tensor, taker: Pass) -> None:
        self.finish()
        tensor, stage = tensor.detach().contiguous(), taker.chunk % self._group.size()
        self._sending = tensor, dist.isend(tensor, group=self._group, group_dst=stage)

    def expect(self, buffer: Tensor, taker: Pass) -> None:
        stage = (taker.chunk + (1 if taker.backward else -1)) % self._group.size()
        self._arriving[taker] = buffer, dist.irecv(buffer, group=self._group, group_src=stage)

    def take(self, taker: Pass) -> Tensor | None:
        """Wait for a pass's input, and return it. A micro-batch's first pass has none."""
        buffer, transfer = self._arriving.pop(taker, (None, None))
        if transfer is not None:
            transfer.wait()
        return buffer

    def finish(self) -> None:
        """Wait until the last tensor has been sent."""
        if self._sending is not None and self._sending[1] is not None:
            self._sending[1].wait()
        self._sending = None
