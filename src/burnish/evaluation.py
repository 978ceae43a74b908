"""This module provides the model of one step of a run, for as long as that model is being evaluated."""

import contextlib
import numbers
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.config.base import Layer
from burnish.config.stored import stored_layer
from burnish.core.errors import BurnishError
from burnish.kinds import validate
from burnish.loop.job import RunStep
from burnish.store import durable
from burnish.store.folder import RunFolder, check_base


def check_step(step: object, run: RunFolder | None, names_model: bool) -> None:
    """Refuse a `step` that cannot choose a checkpoint. `names_model` says whether `model` was given too."""
    if isinstance(step, bool) or not isinstance(step, numbers.Integral) or int(step) < 0:
        raise BurnishError(f"step is {step!r:.60}. Give the number of a kept checkpoint, or 0 for the starting model.")
    if run is None:
        raise BurnishError(f"step chooses a run's checkpoint. Name the run first, as in burnish eval RUN --step {step}")
    if names_model:
        raise BurnishError("step and model both say which weights to evaluate. Give only one.")


@contextlib.contextmanager
def at_step(config: Any, run: RunFolder, step: int | None, given: Layer) -> Iterator[tuple[Any, RunStep]]:
    """Yield the config that evaluates a run after a step, or with None its trained model, and that step.

    A LoRA adapter is kept apart from its base, as it was in training. Merged in bf16, part of it would be rounded away.
    """
    own = validate(stored_layer(run))
    has_lora = own.kind == "language" and own.lora.rank is not None
    at = RunStep(run, run.about().get("model_step") or own.steps if step is None else int(step))
    if step == 0:
        _check_start(own, run)
    if own.kind == "language" and own.traits.classifier != config.traits.classifier:
        from burnish.language.steps import of_another_kind

        if at.step:
            raise of_another_kind(str(run.path), own.traits.classifier)
        has_lora = False  # The starting model may be of the kind that is wanted, but the run's adapter is not.
    if has_lora and _can_stay_unmerged(config, at):
        yield config.model_copy(update={"model": own.model, "lora": own.lora}), replace(at, unmerged=True)
        return
    if has_lora and at.step and "precision" not in given:
        config = config.model_copy(update={"precision": "fp32"})
    with contextlib.nullcontext(config.model) if not step else _model_of(at) as model:
        yield config.model_copy(update={"model": model}), at


@contextlib.contextmanager
def _model_of(at: RunStep) -> Iterator[str]:
    """Yield the folder of a trained step's model. A checkpoint is exported to one that is deleted afterwards."""
    if at.step == at.run.model_step() and (at.run.model / "config.json").is_file():
        yield str(at.run.model)
        return

    from burnish.export import export

    # The run's own disk has room for a model and is seen by a cluster, whereas /tmp may be memory.
    place = at.run.path if os.access(at.run.path, os.W_OK) else Path(tempfile.gettempdir())
    with durable.writing(place):
        scratch = tempfile.TemporaryDirectory(durable.PARTIAL, "eval-", place)
    with _unwinding_on_sigterm(), scratch as path:
        export(at.run, model := Path(path, f"step-{at.step}"), at.step, best=False, dtype="fp32", adapter=False)
        yield str(model)


def _check_start(own: Any, run: RunFolder) -> None:
    """Refuse a run whose starting model can no longer be had. `own` is the run's config."""
    if own.model is None:
        raise BurnishError(
            f"The run in {run.path} began with random weights, which were not kept. Their score is the first line of "
            f"{run.evals_file}."
        )
    if own.kind == "language":
        from burnish.language.steps import check_start

        check_start(run)
    else:
        check_base(run, own.model)


def _can_stay_unmerged(config: Any, at: RunStep) -> bool:
    """Return whether a LoRA run still has both the adapter of a step and the base that it was trained on."""
    if not at.step:  # No file has this adapter, so it cannot be sent to a sampler that must be given its weights.
        return config.sampler.uses_weights_as_loaded

    from burnish.language.steps import check_start
    from burnish.store.checkpoints import Checkpoints

    checkpoints = Checkpoints(at.run.checkpoints)
    try:
        check_start(at.run)
    except BurnishError:  # A merged model may be left. If none is, exporting one says what is wrong.
        return False
    if at.step == at.run.model_step() and at.run.holds_adapter:
        return True
    return at.step in checkpoints.steps() and not checkpoints.damage(at.step)


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Have SIGTERM raise SystemExit. By default it ends the process at once, and no temporary folder is deleted."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
