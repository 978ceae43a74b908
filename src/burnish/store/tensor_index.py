"""The index of a checkpoint's tensors: their types and shapes, and the file that holds each part of them."""

import math
import pickle
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, field_validator, model_validator

from burnish.core.errors import BurnishError, first_line

INDEX = "index.json"
PICKLED_INDEX = ".metadata"  # Runs of format 1 have this one, which torch.distributed.checkpoint wrote.
DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Chunk(BaseModel):
    """The part of a tensor that one rank wrote."""

    offsets: tuple[NonNegativeInt, ...]
    sizes: tuple[NonNegativeInt, ...]
    file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # A bare name, so that it cannot lead out of the folder.
    key: str | None = None  # its name in a safetensors file
    span: tuple[NonNegativeInt, NonNegativeInt] | None = None  # in format 1, its first byte and its length


class Entry(BaseModel):
    """One whole tensor."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    chunks: list[Chunk]

    @field_validator("dtype")
    @classmethod
    def _known(cls, dtype: str) -> str:
        if dtype not in DTYPES:
            raise ValueError(f"{dtype} is no type of tensor")
        return dtype

    @model_validator(mode="after")
    def _filled(self) -> "Entry":
        if sum(math.prod(chunk.sizes) for chunk in self.chunks) != math.prod(self.shape):
            raise ValueError("its chunks do not add up to the tensor")
        return self


Index = dict[str, Entry]
_INDEX = TypeAdapter(Index)


def write_index(folder: Path, index: Index) -> None:
    (folder / INDEX).write_bytes(_INDEX.dump_json(index, exclude_none=True))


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
    """Takes the place of each of torch's classes in a pickled index. It only holds what it is given."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


_CLASSES = ("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata")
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
