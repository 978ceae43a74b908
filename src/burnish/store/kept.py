"""This module keeps the files of a starting model with its run, so that the run never depends on the originals.

Weights are hard links where those work. A link outlives the deletion or replacement of the original, but shares any
write to it, so a manifest of checksums tells whether the files are still the same.
"""

import errno
import json
import os
import shutil
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError
from burnish.store import durable
from burnish.store.folder import ADAPTER_CONFIG, RunFolder, fingerprint_weights

MANIFEST = "kept.json"
WEIGHTS = (".safetensors", ".bin")
TEMPORARY = (
    ".burnish-loaded-"  # begins the name of a folder that holds a model from memory, for as long as it is in use
)


def is_kept(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def is_temporary(folder: Path) -> bool:
    return any(each.name.startswith(TEMPORARY) for each in (folder, folder.parent))


def kept_model(run: RunFolder) -> Path | None:
    """Return the folder of a run from which its starting model is read, or None if it has not kept that model."""
    if is_kept(run.start):
        return run.start.absolute()
    return run.base.absolute() if is_kept(run.base) and not _manifest(run.base)["has_adapter"] else None


def keep(source: Path, names: Iterable[Path], folder: Path, origin: str | None, has_adapter: bool = False) -> None:
    """Fill a new folder with some files of `source`. Small files are copied, since libraries rewrite those in place.

    Args:
        source: The folder that has the files.
        names: Their paths in it.
        folder: The folder to make.
        origin: The path by which other programs should know these files, for as long as it has the same weights.
        has_adapter: Whether the starting model is these files and an adapter.
    """
    with durable.replacing(folder) as partial:
        files = {}
        for name in names:
            original, path = (source / name).resolve(), partial / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if not (name.suffix in WEIGHTS and durable.try_link(original, path)):
                if (size := original.stat().st_size) > (usage := shutil.disk_usage(partial)).free and usage.total:
                    raise OSError(errno.ENOSPC, f"a copy of {original} needs {size / 1e9:.1f} GB, which are not free")
                shutil.copyfile(original, path)
            files[name.as_posix()] = {"stamp": _stamp(path), "sha256": _checksum(path)}
        manifest = {"origin": origin, "has_adapter": has_adapter, "files": files}
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2))


def bytes_to_copy(source: Path, names: Iterable[Path], place: Path) -> int:
    """Return the room that `keep` would take at a place, which need not exist. Links are tried beside it."""
    near = next(each for each in (place.absolute(), *place.absolute().parents) if each.is_dir())
    total, trial = 0, near / f"link-{os.getpid()}{durable.PARTIAL}"
    for name in names:
        if name.suffix in WEIGHTS and durable.try_link((source / name).resolve(), trial):
            trial.unlink()
        else:
            total += (source / name).stat().st_size
    return total


def check_kept(folder: Path) -> None:
    """Refuse a kept model if a file of it has changed. Only a file with another size or time is read for that."""
    manifest = _manifest(folder) if is_kept(folder) else {"files": {}}
    for name, was in manifest["files"].items():
        path = folder / name
        if not path.is_file() or (_stamp(path) != was["stamp"] and _checksum(path) != was["sha256"]):
            raise BurnishError(
                f"{path} has changed since its run began, so the model that the run started from is lost. Kept weights "
                "are hard links, which change when their original is overwritten in place. Copy the earlier file there."
            )


def has_same_weights(folder: Path, source: Path, names: Collection[Path]) -> bool:
    """Return whether a kept model has exactly the weights that are among these files of `source`."""
    kept = {name: file["sha256"] for name, file in _manifest(folder)["files"].items() if name.endswith(WEIGHTS)}
    return kept == {name.as_posix(): _checksum(source / name) for name in names if name.suffix in WEIGHTS}


def origin_of(folder: Path) -> str | None:
    """Return the folder that a kept model came from, or None if it had no lasting one. Any other is its own."""
    return _manifest(folder)["origin"] if is_kept(folder) else str(folder)


def public_path(folder: Path) -> str:
    """Return where peft should look for a base. For a kept one that is its origin, if that has the same weights."""
    origin = _manifest(folder)["origin"] if is_kept(folder) else None
    return origin if origin and fingerprint_weights(origin) == fingerprint_weights(folder) else str(folder.absolute())


def point_at_base(adapter: Path, run: RunFolder) -> None:
    """Have a copy of a run's adapter name its base by a path that still has it."""
    if is_kept(run.base) and (file := adapter / ADAPTER_CONFIG).is_file():
        config, path = json.loads(file.read_bytes()), public_path(run.base)
        if config["base_model_name_or_path"] not in (None, path):
            file.write_text(json.dumps(config | {"base_model_name_or_path": path}, indent=2, sort_keys=True))


def bring_base(adapter: Path) -> None:
    """Copy an exported adapter's base into its `base/`, if only a run has those weights. It then outlives that run."""
    config = json.loads((file := adapter / ADAPTER_CONFIG).read_bytes())
    if (base := Path(config["base_model_name_or_path"] or "")).is_absolute() and is_kept(base):
        check_kept(base)
        for name in _manifest(base)["files"]:
            (copy := adapter / "base" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(base / name, copy)
        file.write_text(json.dumps(config | {"base_model_name_or_path": None}, indent=2, sort_keys=True))


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return {key: manifest[key] for key in ("origin", "has_adapter", "files")}
    except (ValueError, KeyError, TypeError):
        raise BurnishError(f"{folder / MANIFEST} is damaged. Restore it from a copy of the run.") from None


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _checksum(path: Path) -> str:
    return _checksum_as_of(path, path.stat().st_ctime_ns)


@cache
def _checksum_as_of(path: Path, _changed: int) -> str:
    return durable.checksum(path)
