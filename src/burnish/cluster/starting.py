"""Starting the ranks of any learner."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from burnish.cluster.rank import Rank
from burnish.cluster.remote import Remote, Spawn
from burnish.cluster.settings import ClusterSettings
from burnish.parallel.mesh import Ranks, join
from burnish.runtime.threads import Compute, Stop

Load = Callable[[Ranks, Compute, Stop, ExitStack], tuple[Any, Any]]
"""Runs on each rank once all have joined. Gives its learner, and a note for the main process."""


def spawn_ranks(spawn: Spawn, settings: ClusterSettings, device: str, folder: Path, load: Load) -> list[Remote]:
    """They meet through a file in `folder`, which all must see."""
    rendezvous = folder.absolute() / f".rendezvous-{uuid.uuid4().hex}"
    for stale in rendezvous.parent.glob(".rendezvous-*"):  # of ranks that died
        stale.unlink(missing_ok=True)
    make = partial(_make_rank, settings, device, rendezvous, load)
    return [spawn("learner", n, partial(make, n)) for n in range(settings.learners * settings.tensor_parallel)]


def _make_rank(
    settings: ClusterSettings, device: str, rendezvous: Path, load: Load, index: int, compute: Compute, stack: ExitStack
) -> Rank:
    def build(compute: Compute, stop: Stop, tick: Callable[[], None]) -> tuple[Any, Any]:
        stack.callback(rendezvous.unlink, missing_ok=True)  # not sooner, since NCCL connects a group at its first use
        join(rendezvous, index, settings.learners * settings.tensor_parallel, device)
        return load(Ranks(device, settings.tensor_parallel, tick), compute, stop, stack)

    return Rank(index, build, compute)
