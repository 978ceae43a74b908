"""This module reads a run's episodes for the page: a short row for each, to filter and sort by, or one in full.

An episode's id is the name of its batch and the offset of its line, so no index is needed to find it.
"""

import json
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError
from burnish.store.episodes import STORED, VOCABULARY, StepReader, Vocabulary, calls_file, figures_of
from burnish.viewer.reading import MISSHAPEN, Confined, parsed, portable, stamp, whole_lines

Row = dict[str, Any]
SEARCHED = ("task", "messages", "branches", "error")
_ID = re.compile(r"([\w-]+):(\d{1,15})")
_AS_THEY_ARE = ("task_id", "draw", "domain", "reward", "outcome", "failure", "dropped", "length")
_OF_A_CALL = ("stop_reason", "parent", "shared", "trained", "reward", "fork")


def rows(folder: Confined, batch: str, search: str = "") -> list[Row]:
    """Return the short rows of a batch's episodes whose task, messages or error hold `search`, ignoring case."""
    if (path := folder.batch_file(batch)) is None:
        return []
    needle, reader, found = search.lower(), StepReader(folder, path), []
    # An ASCII search rules out most whole-episode lines unparsed. JSON escapes other letters, differently by case.
    written = json.dumps(needle)[1:-1].encode() if needle.isascii() else b""

    def holds(value: Any) -> bool:
        return any(needle in text.lower() for text in strings(value))

    @cache
    def shared_holds(name: str, id_: int) -> bool:
        return holds(reader.shared(name, id_))

    for offset, line in whole_lines(path):
        if (written and b'"tokens":' not in line and written not in line.lower()) or (stored := parsed(line)) is None:
            continue
        shared = (shared_holds(name, stored[name]) for name in ("task", "opening") if name in stored)
        try:
            if not needle or holds([stored.get(name) for name in SEARCHED]) or ("tokens" in stored and any(shared)):
                found.append(_row(stored) | {"id": f"{batch}:{offset}"})
        except (*MISSHAPEN, BurnishError):
            continue
    return found


def episode(folder: Confined, id_: str, tokens: bool = True) -> Row | None:
    """Return one episode in full, with its calls if `tokens` is set, or None if it is missing or damaged."""
    if (match := _ID.fullmatch(id_)) is None or (path := folder.batch_file(match[1])) is None:
        return None
    _, text = next(whole_lines(path, int(match[2])), (0, b""))
    if (line := parsed(text)) is None:
        return None
    try:
        stored = _reader(folder.path, path, stamp(path), stamp(calls_file(path))).whole(line, calls=tokens)
        vocabulary = _vocabulary(folder) if tokens else None
        calls = [_call(call, vocabulary) for call in stored.get("calls", [])] if tokens else []
        return portable(stored | _row(line) | {"id": id_, "calls": calls, "spelt": vocabulary is not None})
    except (*MISSHAPEN, BurnishError):
        return None


@lru_cache(maxsize=2)
def _reader(run: Path, path: Path, *stamps: str) -> StepReader:
    """Return a cached reader, so that a step's tokens are read once for episodes that are opened in a row."""
    return StepReader(Confined(run), path)


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def _row(stored: Row) -> Row:
    """Return the short row for a line as it is stored."""
    row = {name: portable(stored[name]) for name in _AS_THEY_ARE if stored.get(name) not in (None, "")}
    row.setdefault("outcome", "finished" if "reward" in row else "failed")
    if "tokens" in stored:
        row |= {name: portable(stored[name]) for name in ("turns", "advantage") if name in stored}
    elif "calls" in stored:
        row |= portable(figures_of(stored["calls"]))
    else:
        return row
    if (loss := stored.get("logs", {}).get("loss")) is not None:
        row["loss"] = portable(loss)
    return row


def _call(call: Row, vocabulary: Vocabulary | None) -> Row:
    ids, learnt = call["sampled_ids"], call.get("learnt") or {}
    return {name: call.get(name) for name in _OF_A_CALL} | {
        "context": _context(call, vocabulary),
        "new_tokens": len(call["new_ids"]),
        "ids": ids,
        "pieces": list(vocabulary.pieces(ids, call["new_ids"])) if vocabulary else [f"{token} " for token in ids],
        **learnt,
        "logp": learnt.get("logp") or [round(logp, 4) for logp in call["sampler_logp"]],
        "learnt": call.get("learnt") is not None,
    }


def _context(call: Row, vocabulary: Vocabulary | None) -> list[str | Row]:
    """Return the text of the part of a call's context that no earlier call holds, with pictures in place."""
    ids, shared, parts, at = call["new_ids"], call["shared"], list[str | Row](), 0
    spell = vocabulary.text if vocabulary else lambda some: " ".join(map(str, some))
    for placed in (placed for placed in call.get("media", []) if placed["end"] > shared):
        parts += [spell(ids[at : max(placed["start"] - shared, 0)]), {STORED: placed["picture"][STORED]}]
        at = placed["end"] - shared
    return [*parts, spell(ids[at:])]


def _vocabulary(folder: Confined) -> Vocabulary | None:
    """Return the run's vocabulary. An older run stored none, so its finished model's tokenizer is used."""
    files = filter(None, map(folder.file, (folder.path / VOCABULARY, folder.model / "tokenizer.json")))
    return next(filter(None, (_loaded(file, stamp(file)) for file in files)), None)


@lru_cache(maxsize=8)
def _loaded(file: Path, stamp: str) -> Vocabulary | None:
    try:
        return Vocabulary(file)
    except Exception:  # The tokenizers library raises no narrower type.
        return None
