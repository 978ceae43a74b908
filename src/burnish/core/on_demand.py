"""Weights that are never all in memory."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any


class OnDemand(Mapping[str, Any]):
    """Each tensor is read whenever it is asked for, and is not kept."""

    def __init__(self, names: Collection[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
