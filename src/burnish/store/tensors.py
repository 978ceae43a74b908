"""A checkpoint's tensors are stored as safetensors files under a JSON index.

torch.distributed.checkpoint decides which rank writes and reads which part. Its own files are pickles, so the writing
and the reading are done here.
"""

import contextlib
import io
import itertools
import math
import pickle
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, model_validator
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from burnish.core.errors import BurnishError, first_line
from burnish.core.protocols import OnDemand, State, Weights
from burnish.store import durable
from burnish.store.weights import buckets

INDEX = "index.json"
PICKLED_INDEX = ".metadata"  # Runs of format 1 have this one, which torch.distributed.checkpoint wrote.
DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_CLASSES = ("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata")
TENSORS = "tensors"
MAPPED_BYTES = 2**26  # how much of a large tensor is read at once
TENSOR_FILES = re.compile(r"index\.json|rank\d+-\d+\.safetensors|\.metadata|__\d+_\d+\.distcp")  # of either format


class Chunk(BaseModel):
    """A Chunk locates the part of a tensor that one rank wrote."""

    offsets: tuple[NonNegativeInt, ...]
    sizes: tuple[NonNegativeInt, ...]
    file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # A bare name, so that it cannot lead out of the folder.
    key: str | None = None  # its name in a safetensors file
    span: tuple[NonNegativeInt, NonNegativeInt] | None = None  # in format 1, its first byte and its length


class Entry(BaseModel):
    """An Entry describes one whole tensor in the index."""

    dtype: Annotated[str, Field(pattern=f"^({'|'.join(DTYPES)})$")]
    shape: tuple[NonNegativeInt, ...]
    chunks: list[Chunk]

    @model_validator(mode="after")
    def _filled(self) -> "Entry":
        if sum(math.prod(chunk.sizes) for chunk in self.chunks) != math.prod(self.shape):
            raise ValueError("its chunks do not add up to the tensor")
        return self


Index = dict[str, Entry]
_INDEX = TypeAdapter(Index)


def read_index(folder: Path) -> Index:
    """Read the index of either format. Nothing that it names is imported or called."""
    path = folder / PICKLED_INDEX if (folder / PICKLED_INDEX).exists() else folder / INDEX
    try:
        return _INDEX.validate_json(path.read_bytes()) if path.name == INDEX else _read_pickled(path)
    except OSError:
        raise
    except Exception as error:  # A pickle that is not what it should be can raise any error.
        raise BurnishError(
            f"{path} is not the index of a checkpoint ({first_line(error)}). Restore the checkpoint from a copy."
        ) from error


class _Record:
    """A _Record takes the place of each of torch's classes in a pickled index, and only holds its state."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


_KNOWN: dict[tuple[str, str], Any] = {
    **{("torch.distributed.checkpoint.metadata", name): _Record for name in _CLASSES},
    ("torch.distributed.checkpoint.metadata", "TensorProperties"): _Record,
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"): _Record,
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): _Record,
    ("torch.serialization", "_get_layout"): _Record,
    ("pathlib", "PosixPath"): _Record,
    ("pathlib._local", "PosixPath"): _Record,  # where Python 3.13 has it
    ("torch", "Size"): tuple,
    **{("torch", name): name for name in DTYPES},
}


class _KnownTypes(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _KNOWN:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which was not run")
        return _KNOWN[module, name]


def _read_pickled(path: Path) -> Index:
    with path.open("rb") as file:
        metadata = _KnownTypes(file).load().state
    places = {(at.state["fqn"], at.state["offset"]): place.state for at, place in metadata["storage_data"].items()}

    def chunk(name: str, part: dict[str, Any]) -> Chunk:
        place = places[name, part["offsets"]]
        span = place["offset"], place["length"]
        return Chunk(offsets=part["offsets"], sizes=part["sizes"], file=place["relative_path"], span=span)

    return {
        name: Entry(
            dtype=tensor.state["properties"].state[0],
            shape=tensor.state["size"],
            chunks=[chunk(name, part.state) for part in tensor.state["chunks"]],
        )
        for name, tensor in metadata["state_dict_metadata"].items()
    }


def write_tensors(folder: Path, states: Mapping[str, State], together: bool = False) -> None:
    """Write the states' tensors. With `together`, every rank calls this. Any number of ranks can read the result."""
    with durable.writing(durable.final_path(folder)), _plain_errors():
        dcp.save(_tensors(states), storage_writer=_Writer(folder), no_dist=not together)


def read_tensors(
    folder: Path, states: Mapping[str, State], whole: bool = False, elsewhere: Collection[str] = ()
) -> None:
    """Fill these states' tensors in place. With `whole`, the checkpoint may hold only them and those `elsewhere`."""
    with _reading(folder):
        reader, tensors = _Reader(folder / TENSORS), _tensors(states)
        _require_same_moments(folder, reader.index, tensors)
        if whole and (unused := reader.index.keys() - tensors.keys() - set(elsewhere)):
            raise ValueError(f"there is no place for {min(unused)}")
        dcp.load(tensors, storage_reader=reader, no_dist=True)


def _require_same_moments(folder: Path, saved: Collection[str], wanted: Collection[str]) -> None:
    """Refuse to read a weight's packed moments as fp32 ones, or the other way round."""
    for stored, kind, other in (("8bit", "moments", "exp_avg"), ("fp32", "exp_avg", "moments")):
        if any(name.replace(f"/{other}/", f"/{kind}/", 1) in saved for name in wanted if name not in saved):
            raise BurnishError(
                f"The checkpoint {folder} holds Adam's moments in {stored}, and they cannot change their form. Set "
                f'optim.moments to "{stored}", or start anew with its exported weights as the model.'
            )


def read_policy(folder: Path, shapes: Mapping[str, torch.Size], needed: Collection[str]) -> Weights:
    """Return the policy's whole weights, however many ranks wrote them. They must fit `shapes` and cover `needed`."""
    prefix = "learner/weights/"
    with _reading(folder):
        reader = _Reader(folder / TENSORS)
        weights = {key.removeprefix(prefix): entry for key, entry in reader.index.items() if key.startswith(prefix)}
        saved = {name: entry for name, entry in weights.items() if not name.startswith("critic/")}
        if unfit := [name for name, entry in saved.items() if shapes.get(name) != entry.shape]:
            raise ValueError(f"there is no place for {min(unfit)}")
        if absent := set(needed) - saved.keys():
            raise ValueError(f"it lacks {min(absent)}")

    def read(name: str) -> torch.Tensor:
        tensor = torch.empty(saved[name].shape, dtype=DTYPES[saved[name].dtype])
        with _reading(folder):
            dcp.load({prefix + name: tensor}, storage_reader=reader, no_dist=True)
        return tensor

    return OnDemand(saved, read)


class _Writer(dcp.FileSystemWriter):
    """Each rank writes its chunks a bucket at a time, and the first rank then writes the index."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint / TENSORS)
        self._folder, self._shown = checkpoint / TENSORS, durable.final_path(checkpoint)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        items = {f"{item.index.fqn}@{list(item.index.offset or ())}": item for item in plan.items}
        tensors: Any = ((key, planner.resolve_data(item)) for key, item in items.items())
        results = []
        for number, bucket in enumerate(buckets(tensors), 1):
            path = self._folder / f"rank{self.rank or 0}-{number:05}.safetensors"
            with durable.writing(self._shown):
                save_file(_unshared(bucket), path)
                durable.sync(path)  # On a network file system, only the machine that wrote a file can sync it.
            results += [WriteResult(items[key].index, each.nbytes, (path.name, key)) for key, each in bucket.items()]
        return _done(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        places = {result.index: result.storage_data for result in itertools.chain(*results)}

        def entry(name: str, tensor: Any) -> Entry:
            chunks = []
            for part in tensor.chunks:
                file, key = places[MetadataIndex(name, part.offsets)]
                chunks.append(Chunk(offsets=tuple(part.offsets), sizes=tuple(part.sizes), file=file, key=key))
            dtype = str(tensor.properties.dtype).removeprefix("torch.")
            return Entry(dtype=dtype, shape=tuple(tensor.size), chunks=chunks)

        index = {name: entry(name, each) for name, each in metadata.state_dict_metadata.items()}
        (self._folder / INDEX).write_bytes(_INDEX.dump_json(index, exclude_none=True))


def _unshared(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors in host memory. safetensors refuses tensors that share memory, so those are copied."""
    seen, own = set(), {}
    for name, tensor in tensors.items():
        host = tensor.detach().cpu().contiguous()
        address = host.untyped_storage().data_ptr()
        own[name] = host.clone() if address in seen else host
        seen.add(address)
    return own


class _Reader(dcp.FileSystemReader):
    """This reader reads the index once, however many loads it serves."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder, self.index = folder, read_index(folder)
        tensors: dict[str, Any] = {}
        chunks: dict[MetadataIndex, Chunk] = {}
        for name, entry in self.index.items():
            parts = [dcp.ChunkStorageMetadata(torch.Size(at.offsets), torch.Size(at.sizes)) for at in entry.chunks]
            properties = TensorProperties(DTYPES[entry.dtype])
            tensors[name] = dcp.TensorStorageMetadata(properties, torch.Size(entry.shape), parts)
            chunks |= {MetadataIndex(name, chunk.offsets): chunk for chunk in entry.chunks}
        self._metadata = dcp.Metadata(tensors, storage_data=chunks)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            chunk, target = self.storage_data[item.storage_index], planner.resolve_tensor(item).detach()
            within = tuple(slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True))
            if chunk.span is not None or target.nbytes <= MAPPED_BYTES:
                target.copy_(self._read_chunk(chunk)[within])
            else:  # The file is mapped anew for each run of rows, since what was read stays resident until then.
                rows = max(MAPPED_BYTES // target[0].nbytes, 1)
                for row in range(0, len(target), rows):
                    target[row : row + rows].copy_(self._read_chunk(chunk)[within][row : row + rows])
            planner.commit_tensor(item, target)
        return _done(None)

    def _read_chunk(self, chunk: Chunk) -> torch.Tensor:
        path = self._folder / chunk.file
        try:
            if chunk.span is None:
                with safe_open(path, "pt") as file:
                    tensor = file.get_tensor(chunk.key)
            else:
                with path.open("rb") as stream:
                    stream.seek(chunk.span[0])
                    # With weights_only, torch's unpickler admits tensors and plain containers, and nothing else.
                    tensor = torch.load(io.BytesIO(stream.read(chunk.span[1])), "cpu", weights_only=True)
        except (SafetensorError, pickle.UnpicklingError):
            tensor = None
        if not isinstance(tensor, torch.Tensor) or tensor.shape != chunk.sizes:
            raise BurnishError(
                f"{path} holds something other than a checkpoint's tensors. Restore the checkpoint from a copy."
            )
        return tensor


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        with _plain_errors():
            yield
    except OSError as error:
        raise BurnishError(
            f"The checkpoint {folder} cannot be read: {error.strerror or first_line(error)}. "
            "If the run is going on, a newer one has replaced it, so try again."
        ) from error
    except (RuntimeError, ValueError) as error:
        raise BurnishError(
            f"The checkpoint {folder} does not fit the model ({first_line(error)}). "
            "Put back the model that the run started from."
        ) from error


def _tensors(states: Mapping[str, State]) -> dict[str, torch.Tensor]:
    return {f"{part}/{k}": v for part, state in states.items() for k, v in state.items() if torch.is_tensor(v)}


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Silence torch's warning that there is no process group, and raise the cause of any CheckpointException."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            yield
    except dcp.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        raise error from error.__context__
