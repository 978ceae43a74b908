"""This module makes the folder of a branch: a copy of a run as it stood at a checkpoint, which is then resumed.

The folder appears whole or not at all. Until the resume has stored the branch's own settings, its run.json has their
names under `awaits`, so that a kill in between cannot lead to a run that silently has the parent's.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from burnish.config.base import Layer, RunConfig, is_under
from burnish.config.layers import canonical, with_paths
from burnish.config.stored import layer_after, named_in, to_toml
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.report.findings import merit
from burnish.store import durable
from burnish.store.checkpoints import MANIFEST, Checkpoints
from burnish.store.episodes import VOCABULARY, forget_shared
from burnish.store.folder import FORMAT, RunFolder, changes_scores, read_lines
from burnish.store.model_folder import MOVES, exporting_to
from burnish.store.writer import RunWriter

_OF_A_STEP = re.compile(r"(?:episodes|clips)/(?:step|eval)-(\d{6,})(?:\.jsonl|\.npz|/task-\d+\.mp4)")
_LINKED = ("base", "start", "images")  # Their files never change, so two runs can share them.
_COPIED = ("tasks", "episodes/tasks.jsonl", "reference.jsonl", "eval-reference.jsonl", "began.txt", VOCABULARY)
_WRITTEN_ANEW = ("model", "adapter", "checkpoints", "episodes")


@contextlib.contextmanager
def branched(
    kind: type[RunConfig], parent: RunFolder, folder: RunFolder, step: int | None, given: Layer
) -> Iterator[None]:
    """Make a branch's folder, for the block to resume with the `given` settings. If they are refused, it is removed."""
    step, is_new = _choose_step(parent, step), not folder.path.exists()
    named = named_in(canonical(given, kind.ALIASES))
    awaits = [name for name in named if not is_under(name, "quiet", "profile", "kept.")]
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise BurnishError(f"{folder.path} is inside the run {parent.path}. Name a folder outside it.")
    if _is_waiting(folder) and _manifest(folder, step) == _manifest(parent, step):  # It was cut off, and is repeated.
        with RunWriter(folder):
            if _is_waiting(folder):
                durable.replace_file(folder.about_file, json.dumps(folder.about() | {"awaits": awaits}, indent=2))
    else:
        _require_unused(folder)
        with exporting_to(folder.path) as partial:
            notes = {"parent": {"run": parent.path.name, "step": step}, "awaits": awaits}
            _copy_run(kind, parent, RunFolder(partial), folder, step, layer_after(kind, parent, step, given), notes)
    try:
        yield
    except Exception:
        if is_new and _is_waiting(folder):
            with contextlib.suppress(OSError):
                durable.remove(folder.path)
        raise


def _is_waiting(folder: RunFolder) -> bool:
    return folder.holds_run and "awaits" in folder.about()


def _manifest(folder: RunFolder, step: int) -> list[bytes]:
    return [file.read_bytes() for file in Checkpoints(folder.checkpoints).files(step) if file.name == MANIFEST]


def _require_unused(folder: RunFolder) -> None:
    entries = [entry.name for entry in folder.path.glob("*")]
    if folder.path.is_file() or (MOVES not in entries and not all(name.endswith(durable.PARTIAL) for name in entries)):
        going_on = f", or go on with the run there by `burnish resume {folder.path}`" if folder.holds_run else ""
        raise BurnishError(f"{folder.path} is already in use. Name a new or empty folder for the branch{going_on}.")


def _choose_step(parent: RunFolder, step: int | None) -> int:
    last = parent.finished_step()  # A failed extension may have saved later steps.
    kept = [each for each in Checkpoints(parent.checkpoints).steps() if last is None or each <= last]
    if not kept:
        raise BurnishError(f"{parent.path} has no checkpoint to branch from. Start a new run with `burnish train`.")
    if step is not None and (type(step) is not int or step not in kept):
        raise BurnishError(f"{parent.path} has no checkpoint for step {step!r}. Choose from {kept}.")
    return kept[-1] if step is None else step


def _copy_run(
    kind: type[RunConfig],
    parent: RunFolder,
    copy: RunFolder,
    final: RunFolder,
    step: int,
    layer: Layer,
    notes: Layer,
) -> None:
    """Fill `copy`, which is to become the folder `final`, with the parent as it stood after a step.

    `layer` has the branch's settings, and `notes` are added to its run.json.
    """
    checkpoints, changes = Checkpoints(parent.checkpoints), parent.changes()
    evals, metrics = (
        [row for row in read_lines(path) if row["step"] <= step] for path in (parent.evals_file, parent.metrics_file)
    )
    rescored = [x["step"] for x in changes if x["step"] <= step and changes_scores(x["setting"], x.get("now"))]
    scored = [row for row in evals if row["step"] >= max(rescored, default=0) and row["step"] in checkpoints.steps()]
    for kept in {step, max(scored, key=merit)["step"] if scored else step}:  # The best so far is the branch's too.
        _carry(checkpoints.files(kept), parent, copy, link=True)
    if damage := Checkpoints(copy.checkpoints).damage(step):  # The copy is checked, since the parent may be running.
        raise BurnishError(f"The checkpoint of step {step} is damaged ({damage}). Choose another with --step.")
    for file in _files(parent, ("episodes", "clips")):
        if (match := _OF_A_STEP.fullmatch(file.relative_to(parent.path).as_posix())) and int(match[1]) <= step:
            _carry([file], parent, copy, link=True)
    _carry(_files(parent, _LINKED), parent, copy, link=True)
    _carry(_files(parent, (*_COPIED, parent.seen_file.name)), parent, copy, link=False)
    forget_shared(copy.shared_file, step)
    durable.replace_file(copy.metrics_file, durable.json_lines(metrics))
    durable.replace_file(copy.evals_file, durable.json_lines(evals))

    def moved(text: str) -> str:
        """Bring along an input that lies in the parent's folder, and return its new path."""
        inside = text.removeprefix(f"{parent.path}/")
        if inside == text or inside.partition("/")[0] in _WRITTEN_ANEW:
            return text
        names = [each.name for each in parent.path.iterdir() if re.match(rf"{re.escape(each.name)}($|[/:@])", inside)]
        _carry(_files(parent, names), parent, copy, link=False)
        return f"{final.path}/{inside}" if names else text

    config = validate(kind, with_paths(layer, moved) | {"out": str(final.path)})
    durable.replace_file(copy.config_file, to_toml(config, final))
    about = parent.about() | {"format": FORMAT, "tasks_format": config.tasks_format, "status": "interrupted"}
    unread = config.unread()
    changes = [change for change in changes if change["step"] <= step + 1 or change["setting"] not in unread]
    about |= {"model_step": None, "changes": changes, "undone": []}
    durable.replace_file(copy.about_file, json.dumps(about | notes, indent=2) + "\n")


def _files(folder: RunFolder, names: Iterable[str]) -> Iterator[Path]:
    """Yield the files of a run that have these names, or lie in folders that have."""
    for path in (folder.path / name for name in names):
        found = (path / name for name in durable.files_in(path)) if path.is_dir() else [path]
        yield from (
            file for file in found if file.is_file() and durable.PARTIAL not in str(file.relative_to(folder.path))
        )


def _carry(files: Iterable[Path], parent: RunFolder, copy: RunFolder, link: bool) -> None:
    """Put files of the parent in the same places of the copy. With `link`, they are hard links where those work."""
    for file in files:
        target = copy.path / file.relative_to(parent.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if link:
            durable.try_link(file.resolve(), target)
        if not target.exists():
            shutil.copyfile(file, target)
