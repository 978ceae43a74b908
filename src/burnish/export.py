"""This module copies a model out of a run of any kind, and uploads it if asked."""

import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from burnish.config.stored import stored_layer
from burnish.core.errors import BurnishError
from burnish.kinds import commands_of, validate
from burnish.language.card import run_card
from burnish.language.shipping import exporting_with_card, form_of, require_base_on_hub
from burnish.report.findings import merit
from burnish.store import durable
from burnish.store.checkpoints import Checkpoints
from burnish.store.folder import RunFolder
from burnish.store.kept import point_at_base
from burnish.store.model_folder import exporting_to, names_gguf


def export(
    folder: RunFolder, destination: Path, step: int | None, best: bool, dtype: str, adapter: bool, afresh: bool = False
) -> int:
    """Write the newest weights, or a chosen checkpoint's, as a Hugging Face folder or a GGUF file. Return their step.

    With `afresh` the run's own folder of that step is not copied, so no file that a user put there comes along.
    """
    config = validate(stored_layer(folder))
    if config.kind != "language" and dtype != "fp32":
        raise BurnishError(f"--dtype is for language models, and this is a {config.kind} run. Drop it.")
    if adapter and not (hasattr(config, "lora") and config.lora.rank):
        raise BurnishError(f"The run in {folder.path} trained the whole model, so it has no adapter. Drop --adapter.")
    step = _choose_step(folder, step, best)
    written = folder.path / "adapter" if adapter else folder.model
    # In a run of format 1 that did not end, the adapter may be of a later step than the model.
    current = step == folder.model_step() and (not adapter or folder.status() in ("finished", "stopped"))
    with _exporting(config, folder, step, destination, dtype, adapter) as partial:
        if current and not afresh and dtype == "fp32" and written.is_dir() and (adapter or not folder.unmerged):
            shutil.copytree(written, partial, ignore=shutil.ignore_patterns(f"*{durable.PARTIAL}"))
            point_at_base(partial, folder)
        else:
            commands_of(config).write_checkpoint(config, folder, step, partial, adapter, dtype)
    return step


def push(
    folder: RunFolder,
    destination: Path | None,
    step: int | None,
    best: bool,
    dtype: str,
    adapter: bool,
    name: str,
    public: bool,
) -> tuple[int, str]:
    """Export a language model, and upload it to the hub. Return its step and its address."""
    from burnish.store.hub import Repository

    config = validate(stored_layer(folder))
    if config.kind != "language":
        raise BurnishError(f"--push is for language models, and this is a {config.kind} run. Drop it.")
    repository = Repository(name, public)
    if adapter and config.lora.rank:
        require_base_on_hub(config)
    with tempfile.TemporaryDirectory() as scratch:
        written = destination or Path(scratch, "export")
        step = export(folder, written, step, best, dtype, adapter, afresh=True)
        card = run_card(config, folder, step, form_of(written, adapter))
        try:
            return step, repository.push(written, card, f"Upload step {step} from burnish")
        except BurnishError as error:
            if destination is None:
                raise
            again = "delete it first" if names_gguf(destination) else "leave out DEST"
            raise BurnishError(f"{error} The export is in {destination}. To push again, {again}.") from error


def _exporting(
    config: Any, folder: RunFolder, step: int, destination: Path, dtype: str, adapter: bool
) -> AbstractContextManager[Path]:
    if config.kind == "language":
        form = form_of(destination, adapter)
        return exporting_with_card(config, destination, dtype, run_card(config, folder, step, form), form)
    if names_gguf(destination):
        raise BurnishError(f"GGUF is for language models, and this is a {config.kind} run. Name a folder as DEST.")
    return exporting_to(destination)


def _choose_step(folder: RunFolder, step: int | None, best: bool) -> int:
    """Return the step to export, which is that of an undamaged checkpoint or of the run's model."""
    model_step = folder.model_step()
    checkpoints = Checkpoints(folder.checkpoints)
    steps = sorted({*checkpoints.steps(), *filter(None, [model_step])})
    if not steps:
        raise BurnishError(f"{folder.path} has no checkpoint yet. Go on with it by `burnish resume {folder.path}`.")
    if best:
        step = _best_step(folder, steps)
    if step is None and model_step and folder.status() == "finished":  # An extension that failed may have saved more.
        step = model_step
    elif step is None:
        step = checkpoints.newest_whole(or_else=model_step or 0)
    elif step not in steps:
        raise BurnishError(f"{folder.path} has no checkpoint for step {step}. Choose from {steps}.")
    elif step != model_step and (damage := checkpoints.damage(step)):
        raise BurnishError(f"The checkpoint of step {step} is damaged ({damage}). Choose another from {steps}.")
    return step


def _best_step(folder: RunFolder, kept: list[int]) -> int:
    """Return the trained step with the best evaluation by the last reward. A lesser one is never given in its place."""
    first = max(folder.scored_alike_since(), 1)
    evals = [row for row in folder.logged(folder.evals_file) if first <= row["step"] <= kept[-1]]
    if not evals:
        raise BurnishError(f"No checkpoint in {folder.path} was evaluated. Choose one of {kept} with --step.")
    best = max(evals, key=lambda row: (merit(row), row["step"] in kept))["step"]
    if best not in kept:
        left = [row for row in evals if row["step"] in kept]
        other = max(left, key=merit)["step"] if left else kept[-1]
        raise BurnishError(
            f"Step {best} has the best evaluation, but {folder.path} does not have its checkpoint, as happens with "
            f"checkpoint.best = false. Use --step {other} for the best of those that are kept, {kept}."
        )
    return best
