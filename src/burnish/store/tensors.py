"""The tensors of a checkpoint, in the files of torch.distributed.checkpoint."""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from burnish.core.errors import BurnishError, first_line
from burnish.core.on_demand import OnDemand
from burnish.core.protocols import State, Weights
from burnish.store import durable

TENSORS = "tensors"


def write_tensors(folder: Path, states: Mapping[str, State], together: bool = False) -> None:
    """`together`, every rank calls this and writes its own part. Any number of ranks can read the result."""
    with durable.writing(folder.with_suffix("")), _plain_errors():
        dcp.save(_tensors(states), storage_writer=dcp.FileSystemWriter(folder / TENSORS), no_dist=not together)


def read_tensors(folder: Path, states: Mapping[str, State], whole: bool = False) -> None:
    """Fill the tensors of these states in place. With `whole`, they must be all that the checkpoint holds."""
    reader, tensors = _Reader(folder / TENSORS), _tensors(states)
    with _reading(folder):
        if whole and (unused := reader.read_metadata().state_dict_metadata.keys() - tensors.keys()):
            raise ValueError(f"there is no place for {min(unused)}")
        dcp.load(tensors, storage_reader=reader, no_dist=True)


def read_policy(folder: Path, shapes: Mapping[str, torch.Size], needed: Collection[str]) -> Weights:
    """The policy's weights, whole, however many ranks wrote them. All must fit `shapes`, and include `needed`."""
    reader, prefix = _Reader(folder / TENSORS), "learner/weights/"
    with _reading(folder):
        saved: dict[str, Any] = {
            key.removeprefix(prefix): about
            for key, about in reader.read_metadata().state_dict_metadata.items()
            if key.startswith(prefix) and not key.startswith(f"{prefix}critic/")
        }
        if unfit := [name for name, about in saved.items() if shapes.get(name) != about.size]:
            raise ValueError(f"there is no place for {min(unfit)}")
        if absent := set(needed) - saved.keys():
            raise ValueError(f"it lacks {min(absent)}")

    def read(name: str) -> torch.Tensor:
        tensor = torch.empty(saved[name].size, dtype=saved[name].properties.dtype)
        with _reading(folder):
            dcp.load({prefix + name: tensor}, storage_reader=reader, no_dist=True)
        return tensor

    return OnDemand(saved, read)


class _Reader(dcp.FileSystemReader):
    """Reads the index once, however many loads it serves."""

    _index: dcp.Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        self._index = self._index or super().read_metadata(*args, **kwargs)
        return self._index


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        with _plain_errors():
            yield
    except OSError as error:
        raise BurnishError(
            f"The checkpoint {folder} cannot be read: {error.strerror}. "
            "If the run is going on, a newer one has replaced it, so try again."
        ) from error
    except (RuntimeError, ValueError) as error:
        raise BurnishError(
            f"The checkpoint {folder} does not fit the model ({first_line(error)}). "
            "Put back the model that the run started from."
        ) from error


def _tensors(states: Mapping[str, State]) -> dict[str, torch.Tensor]:
    return {f"{seam}/{k}": v for seam, state in states.items() for k, v in state.items() if torch.is_tensor(v)}


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Without the warning that there is no process group, and with a failure as the error that caused it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            yield
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise error from error.__context__
