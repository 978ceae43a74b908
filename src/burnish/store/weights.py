"""This module writes and reads weights as a model folder, a bucket at a time, so that no process holds them all."""

import functools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.core.protocols import OnDemand, Weights
from burnish.store import durable

BUCKET_BYTES = 2**29
INDEX = "model.safetensors.index.json"
ADAPTER, ADAPTER_PREFIX = "adapter_model.safetensors", "base_model.model."  # peft's
Named = Iterable[tuple[str, Tensor]]


def buckets(tensors: Named, size: int = BUCKET_BYTES) -> Iterator[dict[str, Tensor]]:
    """Group named tensors, in order, into dicts of at most `size` bytes. A larger tensor gets a dict to itself."""
    bucket, held = dict[str, Tensor](), 0
    for name, tensor in tensors:
        if bucket and held + tensor.nbytes > size:
            yield bucket
            bucket, held = {}, 0
        bucket[name], held = tensor, held + tensor.nbytes
    if bucket:
        yield bucket


def write_weights(tensors: Named, folder: Path) -> None:
    """Write tensors as the shards and the index that transformers and the engines load."""
    shards = {}
    for number, bucket in enumerate(buckets(tensors), 1):
        shards[shard_name(number)] = write_shard(bucket, folder / shard_name(number))
        bucket.clear()  # Otherwise this bucket would stay in memory while the next is filled.
    write_index(shards, folder)


def shard_name(number: int) -> str:
    return f"model-{number:05}.safetensors"


def write_shard(tensors: Mapping[str, Tensor], path: Path) -> dict[str, int]:
    """Write one file of a model's weights, and return the bytes of each tensor in it."""
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def write_index(shards: Mapping[str, Mapping[str, int]], folder: Path) -> None:
    """Write the index of a model's files, given what `write_shard` returned for each."""
    places = {name: file for file in sorted(shards) for name in shards[file]}
    total = sum(sum(sizes.values()) for sizes in shards.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}))


def drop_needless_index(folder: Path) -> None:
    """If a model has only one shard, give that the name under which transformers saves it, with no index."""
    if len(shards := list(folder.glob("*.safetensors"))) == 1:
        shards[0].rename(folder / "model.safetensors")
        (folder / INDEX).unlink()


class Stored(OnDemand):
    """This mapping reads weights on demand from a folder that `write_weights` wrote, or from an adapter's folder."""

    def __init__(self, folder: Path) -> None:
        if (folder / ADAPTER).exists():
            with safe_open(folder / ADAPTER, "pt") as file:
                places = dict.fromkeys(file.keys(), ADAPTER)
        else:
            places = json.loads((folder / INDEX).read_text())["weight_map"]
        super().__init__(places, functools.partial(_read, folder, places))  # A closure could not be pickled.
        self.folder = folder


def _read(folder: Path, places: Mapping[str, str], name: str) -> Tensor:
    with safe_open(folder / places[name], "pt") as file:
        return file.get_tensor(name)


class WeightStore:
    """A WeightStore hands each version of the weights to engines on disk. A restarted replica finds the newest."""

    def __init__(
        self, folder: Path, write: Callable[[Weights, Path], None], write_base: Callable[[Path], None] | None = None
    ) -> None:
        """Use `write` for each version. `write_base` runs once, for a LoRA base that the model's files lack."""
        self._folder, self._write, self._write_base = folder, write, write_base
        self.base = folder.absolute() / "base" if write_base else None

    def put(self, weights: Weights, version: int) -> Stored:
        """Write a version, and keep the one before for a sampler that is still reading it. Copies need no fsync."""
        path, partial = self._folder / str(version), self._folder / "next.partial"
        with durable.writing(self._folder):
            for stale in set(self._folder.glob("*")) - {self._folder / str(version - 1), self._folder / "base"}:
                shutil.rmtree(stale)
            if self.base and self._write_base and not self.base.exists():
                partial.mkdir(parents=True)
                self._write_base(partial)
                partial.rename(self.base)
            partial.mkdir(parents=True)
            self._write(weights, partial)
            partial.rename(path)
        return Stored(path)

    def newest(self) -> tuple[Stored, int] | None:
        versions = [int(path.name) for path in self._folder.glob("*") if path.name.isdigit()]
        return (Stored(self._folder / str(max(versions))), max(versions)) if versions else None
