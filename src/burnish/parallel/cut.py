"""This module says which layers each stage of a pipeline holds. They are cut into chunks, which are dealt in turn."""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True)
class Cut:
    """A Cut says which part of a model a rank holds: that of one of some `stages`, each of which has `chunks`."""

    stages: int = 1
    chunks: int = 1
    stage: int = 0

    @property
    def last(self) -> int:
        """Return the number of the model's last chunk."""
        return self.stages * self.chunks - 1

    @property
    def own(self) -> range:
        """Return the numbers of this stage's chunks."""
        return range(self.stage, self.last + 1, self.stages)

    def layers(self, chunk: int, depth: int) -> range:
        """Return a chunk's layers. The two ends also hold the embedding and the head, so they get extra layers last."""
        each, spare = divmod(depth, self.last + 1)
        longer = [*range(1, self.last), 0][:spare]
        starts = [0, *itertools.accumulate(each + (number in longer) for number in range(self.last + 1))]
        return range(starts[chunk], starts[chunk + 1])


UNCUT = Cut()
