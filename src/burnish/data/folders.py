"""Which files of a folder hold the split that is wanted."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.core.references import SUFFIXES, suffix_of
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
    by_split, doubtful = _by_split(files, splits[0] if named else None)
    chosen = unnamed = by_split.pop("", [])
    fix = f"name the files that you mean, as in {folder}/*{suffix_of(files[0])}"
    if named or len(by_split) > 1 or (by_split and unnamed):
        split = choose_split(str(folder), list(by_split) or ["unnamed files"], splits)
        chosen, others, fix = by_split[split], others + unnamed, f"name the split, as in {folder}@{split}"
        others += [path for path in doubtful if path not in chosen]
    elif by_split:
        (chosen,) = by_split.values()
    if others and not named:
        raise BurnishError(
            f"These files in {folder} would not be read as tasks: {', '.join(map(str, sorted(others))):.200}. "
            f"Move them, or {fix}."
        )
    configs = sorted({path.parent for path in chosen if _stem(path.name, True)[1]})
    if configs[1:]:
        raise BurnishError(
            f"{folder} has a data set's shards in {', '.join(map(str, configs)):.200}, which may be several configs "
            f"and are never merged. Name the folders that you mean, as in {folder / configs[0]}."
        )
    return chosen


def _by_split(files: Sequence[Path], asked: str | None) -> tuple[dict[str, list[Path]], list[Path]]:
    """Return the files of each split, with those of none under "", and the files whose split is only likely.

    A path's outermost part that names a split counts. Where the word does not end a name, another name must have
    another split's word in its place: train_times.csv alone is no split.
    """
    stems = {path: [*(_stem(part, False) for part in path.parent.parts), _stem(path.name, True)] for path in files}
    found = [match for parts in stems.values() for stem, _ in parts if (match := _SPLIT.search(stem))]
    frames = {(match.string[: match.start()], match[1], match.string[match.end() :]) for match in found}

    def split_of(stem: str, sharded: bool) -> tuple[str, bool] | None:
        if asked is not None and asked.lower() == stem:
            return asked, True
        if not (match := _SPLIT.search(stem)):
            return None
        before, word, after = stem[: match.start()], match[1], stem[match.end() :]
        alike = [(first == before) + (last == after) for first, other, last in frames if other != word]
        if after and not sharded and not any(alike):
            return None
        return word if before or not after else stem, not after or sharded or 2 in alike

    by_split, doubtful = defaultdict(list), []
    for path, parts in stems.items():
        split, sure = next(filter(None, (split_of(*part) for part in parts)), ("", True))
        by_split[split].append(path)
        doubtful += [path] * (not sure)
    return dict(by_split), doubtful


def _stem(part: str, is_file: bool) -> tuple[str, bool]:
    """Return a name without its extension and its number, and whether that number is one of the hub's shards."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower()
    name = Path(name.removesuffix(".gz")).stem if is_file else name
    shard = _SHARD.search(name)
    return (name[: shard.start()], bool(shard["of"])) if shard else (name, False)
