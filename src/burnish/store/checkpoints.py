"""A checkpoint holds the state of each part of a run, such as its learner, under a manifest of checksums."""

import itertools
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from burnish.core.errors import BurnishError
from burnish.core.protocols import State, Stateful, Weights
from burnish.store import durable
from burnish.store.tensors import TENSOR_FILES, TENSORS, read_policy, read_tensors, write_tensors

log = logging.getLogger("burnish")
MANIFEST, PLAIN = "manifest.json", "state.json"


@dataclass(frozen=True)
class Shards:
    """A Shards stands in one part's state for tensors that other processes hold, and write and read themselves."""

    # Each function takes the checkpoint's folder, the part's name, and the tensors of the other parts.
    write: Callable[[Path, str, Mapping[str, State]], None]
    read: Callable[[Path, str, Mapping[str, State]], None]


class Checkpoints:
    """This class saves, verifies, prunes and restores the checkpoints of one run."""

    def __init__(self, folder: Path | Callable[[], Path]) -> None:
        """Use a folder, or a function that returns it, if the folder may be renamed while it is in use."""
        self._folder = folder if callable(folder) else lambda: folder

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order. A folder that holds only a user's files is none."""
        matches = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", path.name) for path in self._folder().glob("step-*"))
        steps = (int(match[1]) for match in matches if match)
        return sorted(step for step in steps if any(map(_is_own, durable.files_in(self._path(step)))))

    def save(self, step: int, states: Mapping[str, State]) -> None:
        plain = {
            part: {k: v for k, v in state.items() if not isinstance(v, torch.Tensor | Shards)}
            for part, state in states.items()
        }
        with durable.replacing(self._path(step)) as partial:
            partial.mkdir()
            (partial / PLAIN).write_text(json.dumps(plain))
            if sharded := _shards(states):
                ((part, shards),) = sharded
                shards.write(partial.absolute(), part, _tensors_by_part(states))
            else:
                write_tensors(partial, states)
            files = sorted(path for path in partial.rglob("*") if path.is_file())
            with ThreadPoolExecutor() as pool:
                names = (path.relative_to(partial).as_posix() for path in files)
                checksums = dict(zip(names, pool.map(durable.checksum, files), strict=True))
            (partial / MANIFEST).write_text(json.dumps({"step": step, "sha256": checksums}, indent=2))
            earlier = self._set_aside(step, "earlier") if self._path(step).exists() else None
        if earlier and _only_repeats(earlier, checksums):
            durable.remove(earlier)

    def prune(self, keep: int, spare: Collection[int] = ()) -> None:
        for step in self.steps()[:-keep]:
            if step not in spare:
                with durable.writing(self._folder()):
                    self._delete(step)

    def _delete(self, step: int) -> None:
        """Delete a checkpoint, except for any files that a user put in it. One that is only a link is left alone."""
        path = self._path(step)
        if path.is_symlink():
            return
        names = durable.files_in(path)
        if all(map(_is_own, names)):
            durable.remove(path)
        else:
            durable.delete_files(path, filter(_is_own, names))

    def newest_whole(self, or_else: int = 0) -> int:
        """Return the newest step above `or_else` whose checkpoint is intact, or else `or_else`, which needs none."""
        steps = [step for step in self.steps() if step > or_else]
        for step in reversed(steps):
            if not (damage := self.damage(step)):
                return step
            log.warning("The checkpoint %s is damaged (%s), so it is passed over.", self._path(step), damage)
        if steps and not or_else:
            raise BurnishError(
                f"Every checkpoint in {self._folder()} is damaged. Restore one from a copy, "
                "or start a new run with another `out`."
            )
        return or_else

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints after a step, so that they do not count among those that are kept."""
        for later in self.steps():
            if later > step:
                self._set_aside(later, "damaged")

    def _set_aside(self, step: int, label: str) -> Path:
        path = self._path(step)
        names = (path.with_suffix(f".{label}{f'-{number}' if number > 1 else ''}") for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        with durable.writing(aside):
            return path.rename(aside)

    def damage(self, step: int) -> str | None:
        """Return what is wrong with a checkpoint, or None if it matches its manifest."""
        path = self._path(step)
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            names = manifest["sha256"].keys()
            if manifest["step"] != step or PLAIN not in names or not all(_is_own(Path(name)) for name in names):
                return f"{MANIFEST} is not its own"
            for name, checksum in manifest["sha256"].items():
                if durable.checksum(path / name) != checksum:
                    return f"{name} does not match its checksum"
        except OSError as error:
            return f"{Path(error.filename or path).name}: {error.strerror}"
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"{MANIFEST} cannot be read"
        return None

    def restore(self, step: int, parts: Mapping[str, Stateful]) -> None:
        states = {name: part.state_dict() for name, part in parts.items()}
        sharded = _shards(states)
        for name, shards in sharded:
            shards.read(self._path(step).absolute(), name, _tensors_by_part(states))
        read_tensors(self._path(step), states, whole=not sharded)
        plain = self.plain(step)
        for name, part in parts.items():
            part.load_state_dict(states[name] | plain[name])

    def files(self, step: int) -> list[Path]:
        """Return the files of a checkpoint, without any that a user put in it."""
        return [self._path(step) / name for name in durable.files_in(self._path(step)) if _is_own(name)]

    def plain(self, step: int) -> dict[str, State]:
        """Return each part's state without its tensors."""
        return json.loads((self._path(step) / PLAIN).read_bytes())

    def read_tensors(self, step: int, states: Mapping[str, State]) -> None:
        read_tensors(self._path(step), states)

    def weights(self, step: int, shapes: Mapping[str, torch.Size], needed: Collection[str]) -> Weights:
        return read_policy(self._path(step), shapes, needed)

    def _path(self, step: int) -> Path:
        return self._folder() / f"step-{step:06}"


def _is_own(name: Path) -> bool:
    """Return whether a file of a checkpoint's folder is one that burnish writes."""
    return str(name) in (MANIFEST, PLAIN) or (name.parent == Path(TENSORS) and bool(TENSOR_FILES.fullmatch(name.name)))


def _only_repeats(folder: Path, checksums: Mapping[str, str]) -> bool:
    """Return whether a folder holds nothing but a checkpoint whose tensors have these checksums."""
    names = {name.as_posix() for name in durable.files_in(folder)} - {MANIFEST, PLAIN}
    return not folder.is_symlink() and all(durable.checksum(folder / name) == checksums.get(name) for name in names)


def _shards(states: Mapping[str, State]) -> list[tuple[str, Shards]]:
    return [(part, v) for part, state in states.items() for v in state.values() if isinstance(v, Shards)]


def _tensors_by_part(states: Mapping[str, State]) -> dict[str, State]:
    return {part: {k: v for k, v in state.items() if torch.is_tensor(v)} for part, state in states.items()}
