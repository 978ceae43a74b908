"""An episode as one line of JSON, and back. Its pictures are left to the writer, which gives each a file."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from burnish.core.media import Picture, Placed
from burnish.core.pictures import PictureFile
from burnish.core.plain import as_json
from burnish.core.records import Call, Episode, Group, Sampling

STORED = "$image"  # the one key of the object that names a picture's file
_FILE = re.compile(r"images/([0-9a-f]{64})\.\w+")
_SUFFIXES = {b"\x89P": "png", b"\xff\xd8": "jpg", b"RI": "webp", b"GI": "gif", b"BM": "bmp", b"II": "tif", b"MM": "tif"}


def encode_groups(groups: list[Group]) -> list[dict[str, Any]]:
    return [_encode(episode) for group in groups for episode in group.episodes + group.left_out]


def decode_episode(row: dict[str, Any], run: Path = Path()) -> Episode:
    """Pictures are read from the run's folder only when they are looked at."""
    calls: list[Call] = []
    for stored in row["calls"]:
        sampling = Sampling(**stored["sampling"] | {"stop": tuple(stored["sampling"]["stop"])})
        parent = None if stored["parent"] is None else calls[stored["parent"]]
        media = tuple(Placed(**placed) for placed in _restored(stored.get("media", []), run))
        calls.append(Call(**stored | {"sampling": sampling, "parent": parent, "media": media}))
    theirs = {name: _restored(row[name], run) for name in ("task", "messages", "branches") if name in row}
    return replace(Episode(**row | theirs), calls=calls)


def file_name(picture: Picture) -> str:
    return f"{picture.digest}.{_SUFFIXES.get(picture.data[:2], 'ppm')}"


def _encode(episode: Episode) -> dict[str, Any]:
    calls = [
        {name: value for name, value in vars(call).items() if name != "company"}
        | {"sampling": asdict(call.sampling), "parent": call.parent and episode.calls.index(call.parent)}
        | {"media": list(map(vars, call.media))}
        for call in episode.calls
    ]
    theirs = {name: _plain(getattr(episode, name)) for name in ("task", "messages", "branches", "tools")}
    return vars(episode) | theirs | {"calls": calls}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, Picture) else as_json(value)


def _restored(value: Any, run: Path) -> Any:
    if isinstance(value, list):
        return [_restored(item, run) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {STORED} and (file := _FILE.fullmatch(str(value[STORED]))):
        return PictureFile(run / file[0], file[1])
    return {key: _restored(item, run) for key, item in value.items()}
