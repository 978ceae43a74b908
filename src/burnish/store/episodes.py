"""This module converts episodes to JSON data and back, and stores the vocabulary that decodes their ids.

Pictures are left to the run's writer, which gives each a file. vocabulary.json is a tokenizer that only decodes, and
`Vocabulary` reads either that file or a model's tokenizer.json.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models

from burnish.core.images import Picture, PictureFile, Placed
from burnish.core.plain import as_json
from burnish.core.records import Call, Episode, Group, Sampling
from burnish.core.targets import Array
from burnish.runtime.system import collecting_seldom
from burnish.store import durable

STORED = "$image"  # the one key of the object that names a picture's file
_FILE = re.compile(r"images/([0-9a-f]{64})\.\w+")
_SUFFIXES = {b"\x89P": "png", b"\xff\xd8": "jpg", b"RI": "webp", b"GI": "gif", b"BM": "bmp", b"II": "tif", b"MM": "tif"}
VOCABULARY = "vocabulary.json"
_UNFINISHED = "\ufffd"
_MOST_PENDING = 8  # tokens that may pass before one ends on a whole character


@collecting_seldom()
def encode_groups(groups: list[Group]) -> list[dict[str, Any]]:
    """Return the groups' episodes as JSON data. Those of one task share one object, which is written only once."""
    episodes = [episode for group in groups for episode in group.episodes + group.left_out]
    tasks = {key: _plain(task) for key, task in {id(episode.task): episode.task for episode in episodes}.items()}
    return [_encode(episode) | {"task": tasks[id(episode.task)]} for episode in episodes]


def decode_episode(row: dict[str, Any], run: Path = Path()) -> Episode:
    """Return the episode of a stored row. Its pictures are read from the folder `run` only when they are used."""
    calls: list[Call] = []
    for stored in row["calls"]:
        sampling = Sampling(**stored["sampling"] | {"stop": tuple(stored["sampling"]["stop"])})
        parent = None if stored["parent"] is None else calls[stored["parent"]]
        media = tuple(Placed(**placed) for placed in _restored(stored.get("media", []), run))
        calls.append(Call(**stored | {"sampling": sampling, "parent": parent, "media": media}))
    content = {name: _restored(row[name], run) for name in ("task", "messages", "branches", "tools") if name in row}
    return replace(Episode(**row | content), calls=calls)


def token_table(episodes: Sequence[Episode]) -> dict[str, Array]:
    """Return columns with a row for each sampled token."""
    types = dict.fromkeys(("episode", "call", "position", "id"), np.int64)
    columns: dict[str, list[Any]] = {name: [] for name in (*types, "sampler_logp", "version", "advantage", "drift")}
    for number, episode in enumerate(episodes):
        for place, call in enumerate(episode.calls):
            length, learnt = len(call.sampled_ids), call.learnt or {}
            own = [number], [place], range(length), call.sampled_ids, call.sampler_logp, call.versions
            for name, values in zip(columns, (*own, learnt.get("advantage"), learnt.get("drift")), strict=True):
                columns[name] += np.broadcast_to(values or [math.nan], length).tolist()  # One value may fill a call.
    return {name: np.array(values, types.get(name)) for name, values in columns.items()}


def file_name(picture: Picture) -> str:
    return f"{picture.digest}.{_SUFFIXES.get(picture.data[:2], 'ppm')}"


def _encode(episode: Episode) -> dict[str, Any]:
    calls, numbers = [], {call: number for number, call in enumerate(episode.calls)}
    for call in episode.calls:
        stored = vars(call) | {"sampling": vars(call.sampling), "parent": call.parent and numbers[call.parent]}
        del stored["decode_stats"]
        calls.append(stored | {"media": list(map(vars, call.media))})
    content = {name: _plain(getattr(episode, name)) for name in ("messages", "branches", "tools")}
    return vars(episode) | content | {"calls": calls}


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | Mapping):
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


def write_vocabulary(run: Path, tokenizer: Any) -> None:
    decoding = Tokenizer(models.WordLevel())
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:  # Assume SentencePiece's conventions.
        decoding.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    elif backend.decoder is not None:
        decoding.decoder = backend.decoder
    stored = json.loads(decoding.to_str())
    stored["model"]["vocab"] = tokenizer.get_vocab()
    durable.replace_file(run / VOCABULARY, json.dumps(stored, separators=(",", ":"), sort_keys=True))


class Vocabulary:
    """A Vocabulary turns a run's stored token ids back into text."""

    def __init__(self, file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(file))

    def text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int], before: Sequence[int] = ()) -> Iterator[str]:
        """Yield the text of each id. A character that spans several ids goes to the last of them."""
        # Each id is decoded after its predecessor, since some tokenizers drop the space that opens a text.
        settled: list[int] = [token for token in before[-1:] if _UNFINISHED not in self.text([token])]
        pending: list[int] = []
        for number, token in enumerate(ids, 1):
            pending.append(token)
            text = self.text(settled + pending)[len(self.text(settled)) :]
            if text.endswith(_UNFINISHED) and len(pending) < _MOST_PENDING and number < len(ids):
                yield ""
            else:
                yield text
                settled, pending = pending, []
