"""This module copies a model out of a run of any kind."""

import shutil
from pathlib import Path

from burnish.config.stored import stored_layer
from burnish.core.errors import BurnishError
from burnish.kinds import commands_of, validate
from burnish.report.findings import merit
from burnish.store import durable
from burnish.store.checkpoints import Checkpoints
from burnish.store.folder import RunFolder
from burnish.store.kept import point_at_base
from burnish.store.model_folder import exporting_to


def export(folder: RunFolder, destination: Path, step: int | None, best: bool, dtype: str, adapter: bool) -> int:
    """Write the newest weights, or those of a chosen checkpoint, as a Hugging Face folder. Return their step."""
    config = validate(stored_layer(folder))
    if config.kind != "language" and dtype != "fp32":
        raise BurnishError(f"--dtype is for language models, and this is a {config.kind} run. Drop it.")
    if adapter and not (hasattr(config, "lora") and config.lora.rank):
        raise BurnishError(f"The run in {folder.path} trained the whole model, so it has no adapter. Drop --adapter.")
    step = _choose_step(folder, step, best)
    written = folder.path / "adapter" if adapter else folder.model
    # In a run of format 1 that did not end, the adapter may be of a later step than the model.
    current = step == folder.model_step() and (not adapter or folder.status() in ("finished", "stopped"))
    with exporting_to(destination) as partial:
        if current and dtype == "fp32" and written.is_dir() and (adapter or not folder.unmerged):
            shutil.copytree(written, partial, ignore=shutil.ignore_patterns(f"*{durable.PARTIAL}"))
            point_at_base(partial, folder)
        else:
            commands_of(config).write_checkpoint(config, folder, step, partial, adapter, dtype)
    return step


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
