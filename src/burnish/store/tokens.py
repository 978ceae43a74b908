"""The calls of a step's episodes as one .npz file, with a compact array for each kind of number. Nothing is lost.

The array `index` is JSON. Its `calls` has a list for each episode, in which every list of numbers is replaced by its
[start, stop) in the array of that name. An array that is named in its `values` holds places in the list given there.
"""

import io
import json
import struct
import zipfile
from collections.abc import Callable, Iterable
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from burnish.core.targets import Array

StoredCall = dict[str, Any]
_OF_A_CALL = {"new_ids": "q", "sampled_ids": "q", "sampler_logp": "d", "versions": "q"}  # with struct's type codes
_LEARNT = {"advantage": "d", "drift": "d", "logp": "d", "masked": "q", "clipped": "q"}
_KEPT = {"kept_ids": "q", "kept_counts": "q"}  # the ids of all tokens in a row, and how many each token has
_CODES, _WIDTH = _OF_A_CALL | _LEARNT | _KEPT, 8


def encode_calls(episodes: Iterable[list[StoredCall]], default: Callable[[Any], Any]) -> bytes:
    """Return the file for the calls of each episode. `default` makes JSON data of a picture."""
    columns = {name: bytearray() for name in _CODES}
    prompts: dict[tuple[int, ...], tuple[int, int]] = {}

    def span(name: str, numbers: list[Any]) -> tuple[int, int]:
        start = len(columns[name]) // _WIDTH
        columns[name] += struct.pack(f"{len(numbers)}{_CODES[name]}", *numbers)  # twice as fast as numpy reads a list
        return start, start + len(numbers)

    def with_spans(call: StoredCall) -> StoredCall:
        spans: StoredCall = {name: span(name, call[name]) for name in _OF_A_CALL if name != "new_ids"}
        if call["parent"] is not None:
            spans["new_ids"] = span("new_ids", call["new_ids"])
        else:  # The members of a group have the same prompt, which is stored once.
            prompt = tuple(call["new_ids"])
            spans["new_ids"] = prompts[prompt] = prompts.get(prompt) or span("new_ids", call["new_ids"])
        if (kept := call["kept_ids"]) is not None:
            spans["kept_ids"] = span("kept_ids", list(chain.from_iterable(kept)))
            spans["kept_counts"] = span("kept_counts", list(map(len, kept)))
        if call["learnt"]:
            spans["learnt"] = {name: span(name, numbers) for name, numbers in call["learnt"].items()}
        return call | spans

    index: dict[str, Any] = {"calls": [list(map(with_spans, calls)) for calls in episodes], "values": {}}
    arrays = {}
    for name, column in columns.items():
        if column:
            arrays[name], values = _narrowed(np.frombuffer(column, _CODES[name]))
            index["values"] |= {name: values} if values else {}
    text = json.dumps(index, separators=(",", ":"), default=default)
    return _zipped({"index": np.frombuffer(text.encode(), np.uint8), **arrays})


class StoredCalls:
    """Reads such a file. It holds only numbers and JSON, so nothing in it is run."""

    def __init__(self, path: Path) -> None:
        with np.load(path, allow_pickle=False) as file:
            self._columns: dict[str, Array] = dict(file)
        index = json.loads(self._columns.pop("index").tobytes())
        self._calls: list[list[StoredCall]] = index["calls"]
        self._values = {name: np.array(values, np.float64) for name, values in index["values"].items()}

    def of_episode(self, number: int) -> list[StoredCall]:
        return list(map(self._call, self._calls[number]))

    def _call(self, stored: StoredCall) -> StoredCall:
        call = stored | {name: self._numbers(name, *stored[name]) for name in _OF_A_CALL}
        if stored["kept_ids"] is not None:
            ids, counts = (self._numbers(name, *call.pop(name)) for name in _KEPT)
            call["kept_ids"] = [ids[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
        if stored["learnt"] is not None:
            call["learnt"] = {name: self._numbers(name, *span) for name, span in stored["learnt"].items()}
        return call

    def _numbers(self, name: str, start: int, stop: int) -> list[Any]:
        if start == stop:
            return []
        numbers = self._columns[name][start:stop]
        return (self._values[name][numbers] if name in self._values else numbers).tolist()


def _narrowed(column: Array) -> tuple[Array, list[float]]:
    """Return a column in the smallest type that holds it exactly; or places in a list of its few values, and that."""
    if column.dtype.kind == "i":
        return column.astype(np.min_scalar_type(column.max())) if column.min() >= 0 else column, []
    with np.errstate(over="ignore"):
        single = column.astype(np.float32)
    if single.any() and np.array_equal(single, column):
        return single, []
    bits = column.view(np.int64)  # which tell 0 from -0, and take a NaN for itself
    ordered = np.sort(bits)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if len(distinct) >= min(2**16, len(column) // 2):
        return column, []
    places = np.searchsorted(distinct, bits).astype(np.min_scalar_type(len(distinct)))
    return places, distinct.view(np.float64).tolist()


def _zipped(arrays: dict[str, Array]) -> bytes:
    """Do as `numpy.savez_compressed` does, at a level that is several times as fast. Equal arrays give equal bytes."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", compresslevel=1) as archive:
        for name, numbers in arrays.items():
            # Log-probabilities are nearly noise, which takes the longest to compress and gains the least.
            archive.compression = zipfile.ZIP_STORED if numbers.dtype == np.float32 else zipfile.ZIP_DEFLATED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, numbers, allow_pickle=False)
    return file.getvalue()
