"""This module reads the page's files. A report joins them into one HTML file, with every curve and some episodes."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from burnish.store import durable
from burnish.viewer import episodes
from burnish.viewer.overview import names_of, overview
from burnish.viewer.reading import Confined, step_of, to_json

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
EPISODE_BYTES = 16 * 2**20  # with their images and clips, for all the runs together
BATCH_SHARE = 8  # One batch takes at most an eighth of those bytes, unless there are fewer batches.
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)
_LINKS = re.compile(r"<!-- linked -->.*<!-- /linked -->", re.DOTALL)


def read_assets() -> dict[str, str]:
    entries = (files("burnish.viewer") / "page").iterdir()
    return {entry.name: entry.read_text("utf-8") for entry in entries if entry.name.rpartition(".")[2] in TYPES}


def policy(**sources: str) -> str:
    """Return a Content Security Policy that allows only these sources."""
    # With trusted types required and none allowed, no string can be parsed as markup.
    allowed = "".join(f"{kind}-src {source}; " for kind, source in sources.items())
    never = "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    return f"default-src 'none'; {allowed}{never}"


def write_report(folders: Sequence[Confined], path: Path) -> tuple[int, bool]:
    """Write a report of the runs. Return the number of episodes in it, and whether those are all their episodes."""
    assets, runs = read_assets(), []
    for folder, name in zip(folders, names_of(folders), strict=True):
        run = overview(folder, name)
        runs.append(run | _sample(folder, EPISODE_BYTES // len(folders), run["health"]["findings"]))
    script, style = "".join(_modules(assets, "main.js", set())), assets["style.css"]
    csp = policy(script=_digest(script), style=_digest(style), img="data:", media="data:")
    head = (
        f'<meta http-equiv="Content-Security-Policy" content="{csp}">\n<style>{style}</style>\n'
        f'<script type="application/json" id="report">{to_json(runs)}</script>\n<script type="module">{script}</script>'
    )
    durable.replace_file(path, _LINKS.sub(lambda _: head, assets["index.html"]))
    return sum(len(run["episodes"]) for run in runs), all(run["whole"] for run in runs)


def _sample(folder: Confined, budget: int, findings: list[dict[str, Any]]) -> dict[str, Any]:
    """Return about `budget` bytes of episodes: the first whole groups of batches that are spread over the run.

    The groups that the findings link to come first.
    """
    stamps = folder.batches()
    linked: dict[str, set[str | None]] = {}  # the outcomes that are wanted of each batch
    for each in findings:
        linked.setdefault(f"{each['view'].get('set', 'step')}-{each['step']:06}", set()).add(
            each["view"].get("outcome")
        )
    chosen: dict[str, list[episodes.Row]] = {}
    details: dict[str, Any] = {}
    media: dict[str, str] = {}
    left, whole = budget, True
    for number, batch in enumerate(sorted(_spread(list(stamps)), key=lambda batch: batch not in linked)):
        if left <= 0:
            whole = False
            break
        floor = max(left - budget // min(BATCH_SHARE, len(stamps) - number), 0)
        taken = chosen[batch] = []
        rows = episodes.rows(folder, batch)
        wanted = {row.get("draw") for row in rows if row["outcome"] in linked.get(batch, ())}
        for row in sorted(rows, key=lambda row: row.get("draw") not in wanted):
            if left <= floor and taken and ("draw" not in row or row["draw"] != taken[-1].get("draw")):
                whole = False
                break
            if (detail := episodes.episode(folder, row["id"])) is not None:
                taken.append(row)
                details[row["id"]] = detail
                left -= len(to_json(detail)) + _embed(folder, detail, media)
    kept = {batch: stamp for batch, stamp in stamps.items() if batch in chosen}
    return {"batches": kept, "rows": chosen, "episodes": details, "media": media, "whole": whole}


def _spread(batches: list[str]) -> list[str]:
    """Order the batches: the ends of training and evaluation first, then their middles, and so on by halves."""

    def depth(batch: str) -> int:
        place, last = places[batch]
        return 0 if place in (0, last) else last.bit_length() - (place & -place).bit_length() + 1

    sets = ([batch for batch in batches if batch.startswith(kind)] for kind in ("step", "eval"))
    places = {batch: (place, len(own) - 1) for own in sets for place, batch in enumerate(own)}
    return sorted(batches, key=lambda batch: (depth(batch), -step_of(batch)))


def _embed(folder: Confined, detail: episodes.Row, media: dict[str, str]) -> int:
    """Add the files that an episode names, and count their bytes."""
    added = 0
    for name in set(episodes.strings(detail)) - media.keys():
        if (found := folder.media(name)) is not None:
            media[name] = f"data:{found[1]};base64,{base64.b64encode(found[0].read_bytes()).decode()}"
            added += len(media[name])
    return added


def _modules(assets: dict[str, str], name: str, seen: set[str]) -> Iterator[str]:
    """Yield a script's imports and then its text. They will share one scope, so no two may define one name."""
    if name not in seen:
        seen.add(name)
        for imported in _IMPORT.findall(assets[name]):
            yield from _modules(assets, imported, seen)
        yield _IMPORT.sub("", assets[name])


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
