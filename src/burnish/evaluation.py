"""This module provides the model of one step of a run, for as long as that model is being evaluated."""

import contextlib
import numbers
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from burnish.config.stored import stored_layer
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.store import durable
from burnish.store.folder import RunFolder, check_base, fingerprint_weights


def check_step(step: object, run: RunFolder | None, names_model: bool) -> None:
    """Refuse a `step` that cannot choose a checkpoint. `names_model` says whether `model` was given too."""
    if isinstance(step, bool) or not isinstance(step, numbers.Integral) or int(step) < 0:
        raise BurnishError(f"step is {step!r:.60}. Give the number of a kept checkpoint, or 0 for the starting model.")
    if run is None:
        raise BurnishError(f"step chooses a run's checkpoint. Name the run first, as in burnish eval RUN --step {step}")
    if names_model:
        raise BurnishError("step and model both say which weights to evaluate. Give only one.")


@contextlib.contextmanager
def model_at(run: RunFolder, step: int) -> Iterator[str]:
    """Yield the name of a run's model after a step. A checkpoint is exported to a folder that is deleted afterwards."""
    if step == 0:
        yield _starting_model(run)
    elif step == run.model_step() and run.model.is_dir():
        yield str(run.model)
    else:
        from burnish.export import export

        # The run's own disk has room for a model and is seen by a cluster, whereas /tmp may be memory.
        place = run.path if os.access(run.path, os.W_OK) else Path(tempfile.gettempdir())
        with durable.writing(place):
            scratch = tempfile.TemporaryDirectory(durable.PARTIAL, "eval-", place)
        with _unwinding_on_sigterm(), scratch as path:
            export(run, model := Path(path, f"step-{step}"), step, best=False, dtype="fp32", adapter=False)
            yield str(model)


def _starting_model(run: RunFolder) -> str:
    """Return the model that a run began with, unless its weights have changed since."""
    if (model := stored_layer(run).get("model")) is None:
        raise BurnishError(
            f"The run in {run.path} began with random weights, which were not kept. Their score is the first line of "
            f"{run.evals_file}."
        )
    was, now = lookup(run.about(), "models.model.weights"), fingerprint_weights(model)
    if was and now and was != now:
        raise BurnishError(
            f"The weights in {model} have changed since the run in {run.path} began, so they are not its step 0. Put "
            "back the same model."
        )
    check_base(run, model)  # A run of format 1 has only this fingerprint.
    return model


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
