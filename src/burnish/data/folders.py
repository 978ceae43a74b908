"""Which files of a folder hold the split that is wanted."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.core.sources import SUFFIXES, suffix_of
from burnish.data.arrow import choose_split

UNREAD = (".ods", ".zip", ".bz2", ".xz", ".zst", ".pkl")
_ABOUT = re.compile(r"(readme|licen[cs]e|notes?|requirements|dataset_infos?)(\.|\b.*\.txt$)", re.IGNORECASE)
_SHARD = re.compile(r"[-_.]?\d+(?P<of>-of-\d+(-[0-9a-f]+)?)?$")
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing|uation)?(?:[-_ ]?(?:set|data|split))?(?![a-z])"
)


def files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the task files below a folder, and the others that may hold tasks. Both are relative to it."""
    suffixes = (*SUFFIXES, *UNREAD, ".xls", ".xlsm")
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if suffix_of(path) in suffixes)
    found = [
        path
        for path in paths
        if (folder / path).is_file()
        and not _ABOUT.match(path.name)
        and not any(part.startswith((".", "~$", "__")) for part in path.parts)
    ]
    files = [path for path in found if suffix_of(path) in SUFFIXES]
    files = [path for path in files if suffix_of(path) != ".txt"] or files
    if not files:
        raise BurnishError(f"The folder {folder} has no task files. Put one there: {', '.join(SUFFIXES)}.")
    return files, [path for path in found if path not in files]


def files_of_split(folder: Path, splits: Sequence[str], named: bool) -> list[Path]:
    """Where files are named for their splits, only one split is taken, so that a test set is not trained on.

    A file that would be passed over in silence is refused, unless the split was `named` after an @.
    """
    files, others = files_in(folder)
    by_split = _by_split(files, splits[0] if named else None)
    unnamed = by_split.pop("", [])
    if not named and not by_split:
        chosen = unnamed
    elif not named and len(by_split) == 1 and not unnamed:
        (chosen,) = by_split.values()
    else:
        chosen, others = (
            by_split[choose_split(str(folder), list(by_split) or ["unnamed files"], splits)],
            others + unnamed,
        )
    if others and not named:
        fix = (
            f"name the split, as in {folder}@{choose_split('', list(by_split), [*splits, *by_split])}"
            if by_split
            else ""
        )
        raise BurnishError(
            f"These files in {folder} would not be read as tasks: {', '.join(map(str, sorted(others))):.200}. "
            f"Move them, or {fix or f'name the files that you mean, as in {folder}/*{suffix_of(chosen[0])}'}."
        )
    return chosen


def _by_split(files: Sequence[Path], asked: str | None) -> dict[str, list[Path]]:
    """Return the files of each split, and under "" those of none. A path's outermost part that names one counts."""
    stems = {path: [*(_stem(part, False) for part in path.parent.parts), _stem(path.name, True)] for path in files}
    words = defaultdict(set)  # the splits that are named in each frame, such as train and test in gsm8k_*_main
    for stem, _ in (each for parts in stems.values() for each in parts):
        if match := _SPLIT.search(stem):
            words[stem[: match.start()], stem[match.end() :]].add(match[1])

    def split_of(stem: str, sharded: bool) -> str | None:
        if asked is not None and asked.lower() == stem:
            return asked
        if not (match := _SPLIT.search(stem)):
            return None
        before, after = stem[: match.start()], stem[match.end() :]
        if not after:
            return match[1]
        if not sharded and len(words[before, after]) < 2:  # It only has the word in it, as train_times.csv has.
            return None
        return match[1] if before else stem

    by_split = defaultdict(list)
    for path, parts in stems.items():
        by_split[next(filter(None, (split_of(*part) for part in parts)), "")].append(path)
    return dict(by_split)


def _stem(part: str, is_file: bool) -> tuple[str, bool]:
    """Return a name without its extension and its number, and whether that number is one of the hub's shards."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower()
    name = Path(name.removesuffix(".gz")).stem if is_file else name
    shard = _SHARD.search(name)
    return (name[: shard.start()], bool(shard["of"])) if shard else (name, False)
