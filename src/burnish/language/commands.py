"""Training and evaluating a language model. Tasks and functions are checked before torch is imported."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from burnish.config.stored import stored_layer, task_sources
from burnish.config.validate import validate
from burnish.core.errors import BurnishError, LearnerDied
from burnish.core.records import Metrics
from burnish.core.references import is_reference
from burnish.core.targets import Array
from burnish.data.tasks import fingerprint
from burnish.language.config import LanguageConfig
from burnish.language.inputs import Inputs, count_steps, load_inputs, read_inputs
from burnish.language.rows import write_rows
from burnish.language.seen import Seen, count_seen, digests, run_that_made
from burnish.language.trainer import Trainer
from burnish.loop.job import Job, RunStep
from burnish.models.settings import LoraSettings
from burnish.report.display import Display, describe_scores, shown
from burnish.report.findings import TRAINED_ON
from burnish.store.folder import RunFolder

log = logging.getLogger("burnish")


def train(config: LanguageConfig, job: Job) -> None:
    """Open the model as a Trainer, and take it through the loop. If a learner's process dies, start again."""
    sees = cache(partial(_sees, config))
    inputs = load_inputs(config, training=True, sees=sees)

    from burnish.language import rl, supervised
    from burnish.language.model import fitted_to_model, open_model
    from burnish.language.recording import identity_of
    from burnish.language.screening import screened
    from burnish.language.start import (
        bytes_to_keep,
        check_same_loaded,
        check_same_stops,
        keep_start,
        taking_over_adapter,
    )
    from burnish.loop.recorder import Parts
    from burnish.loop.run import restarted, run, tasks_ahead

    if config.resume and job.folder.resumable:
        config = config.with_settled_moments()
    model = open_model(config)
    if job.with_lora is None:
        check_same_loaded(model.files, job.folder)
        check_same_stops(config, model.files, job.folder)
    elif model.files.adapter is not None:
        model = open_model(config := taking_over_adapter(config, model.files, job.with_lora))
    tasks = {"tasks": fingerprint(inputs.train), "eval.tasks": fingerprint(inputs.held_out)}
    config = fitted_to_model(config, model)
    inputs = screened(config, inputs, model.files, model.renderer)
    inputs = replace(inputs, ahead=tasks_ahead(config, config.rollout.groups, job.folder))
    identity = identity_of(config, model, inputs, tasks)
    kept = Seen.read(job.folder) if job.with_lora is None else None
    seen = kept or Seen(np.unique(digests(config, inputs, inputs.train)), _seen_by(config.model, config, sees).both)
    if len(seen.earlier):
        identity = replace(identity, trained_on=count_seen(seen.both, config, inputs))
    config = config.model_copy(update={"steps": count_steps(config, inputs), "epochs": None})
    assemble = supervised.assemble if config.supervised else rl.assemble

    def load(trainer: Trainer, stack: ExitStack) -> Parts[Any, Any]:
        nonlocal config, model
        if job.dry:
            base_bytes = bytes_to_keep(config, model.files, job.out)
            return replace(assemble(trainer, inputs, job.folder, stack), base_bytes=base_bytes)
        if kept is None:
            seen.write(job.folder)
        keep_start(trainer, job.folder, is_new=job.with_lora is not None)
        config, model = trainer.config, trainer.model  # A restart reads the kept model too.
        return assemble(trainer, inputs, job.folder, stack)

    for restarts_left in range(config.cluster.restarts, -1, -1):
        try:
            with Trainer.from_config(config, model, job.display) as trainer:
                config = trainer.config
                return run(config, identity, job, partial(load, trainer))
        except LearnerDied as error:
            config = restarted(config.with_settled_moments(), error, restarts_left)


def evaluate(config: LanguageConfig, display: Display, at: RunStep | None, rows: Path | None) -> Metrics:
    """Score a model with no training, print the scores, and return them."""
    if not (config.supervised or all(domain.scored for domain in config.whole_domains().values())):
        raise BurnishError('Nothing scores the replies. Set reward, such as math or "file.py:function", or set env.')
    if at is None or not at.unmerged:
        config = config.model_copy(update={"lora": LoraSettings()})  # Those of the model's own adapter come below.
    sees = cache(partial(_sees, config))
    inputs = load_inputs(config, training=False, sees=sees)
    if run := at.run if at else run_that_made(config.model):
        _check_same_split(config, run, sees)
    if at is None:
        seen = _seen_by(config.model, config, sees)
    else:
        seen = Seen.read(at.run) or Seen(_read_again(config, at.run, sees), _seen_by_start(config, at.run, sees))
    trained_on = count_seen(seen.earlier if at and not at.step else seen.both, config, inputs)

    from burnish.language import rl, supervised
    from burnish.language.screening import screened, with_room_to_think
    from burnish.language.steps import open_to_evaluate

    if at is not None:
        display.say(f"Step {at.step} of {shown(at.run.path)}")
    config, model, adapter = open_to_evaluate(config, at)
    config = with_room_to_think(config, model.renderer)
    inputs = screened(config, inputs, model.files, model.renderer)
    with Trainer.from_config(config, model, display) as trainer:
        scores, groups = (supervised if config.supervised else rl).evaluate(trainer, inputs, adapter)
    if trained_on:
        scores[TRAINED_ON] = trained_on
    display.say(("reward " if "reward" in scores else "") + describe_scores(scores))
    display.by_domain(scores)
    for name, value in scores.items():
        if value and (name in ("margin", "truncated", "failed") or "/" in name) and not name.startswith("domain/"):
            display.say(f"{name} {value:.3g}")
    if rows is not None:
        display.say(f"Wrote {write_rows(rows, groups, inputs, config.supervised):,} rows to {shown(rows)}")
    return scores


def write_checkpoint(config: LanguageConfig, folder: RunFolder, step: int, to: Path, adapter: bool, dtype: str) -> None:
    from burnish.language.export import export_checkpoint

    export_checkpoint(config, folder, step, to, adapter, dtype)


def _seen_by(model: str, config: LanguageConfig, sees: Callable[[], bool]) -> Seen:
    """Return what a model was trained on, as far as that is known. It is known only if a run made the model."""
    if (run := run_that_made(model)) is None:
        return Seen()
    if seen := Seen.read(run):
        return seen
    stored = validate(LanguageConfig, stored_layer(run))
    has_other_domains = stored.domains and list(stored.domains) != list(config.domains)  # Each has its own functions.
    if has_other_domains or any(isinstance(x, str) and is_reference(x) for x in task_sources(stored).values()):
        return Seen()  # To name a run as a model is not to ask for its code to be run.
    return Seen(_read_again(config, run, sees), _seen_by_start(config, run, sees))


def _seen_by_start(config: LanguageConfig, run: RunFolder, sees: Callable[[], bool]) -> Array:
    model = stored_layer(run)["model"]
    return Seen().both if Path(model).parent == run.path else _seen_by(model, config, sees).both


def _read_again(config: LanguageConfig, run: RunFolder, sees: Callable[[], bool]) -> Array:
    """Return the digests of the training tasks of a run that has kept none, if those tasks can still be read."""
    if (found := _trained_tasks(config, run, sees)) is None:
        return Seen().own
    as_read, inputs = found
    return np.unique(digests(as_read, inputs, inputs.train))


def _check_same_split(config: LanguageConfig, run: RunFolder, sees: Callable[[], bool]) -> None:
    """Refuse to hold out some of a run's tasks for an evaluation, if those have changed since the run split them."""
    stored = validate(LanguageConfig, stored_layer(run))
    splits_its_tasks = config.eval.hold_out is not None and config.tasks == stored.tasks
    read_alike = (config.method, config.env is None) == (stored.method, stored.env is None)
    found = _trained_tasks(config, run, sees) if splits_its_tasks and read_alike else None
    if found and fingerprint(found[1].train) != run.about()["fingerprints"]["tasks"]:
        raise BurnishError(
            f"The tasks have changed since the run in {run.path} began, so eval.hold_out would take others than it "
            "held out. Put back the same tasks, or name some in eval.tasks."
        )


def _trained_tasks(
    config: LanguageConfig, run: RunFolder, sees: Callable[[], bool]
) -> tuple[LanguageConfig, Inputs] | None:
    """Read a run's tasks as `config` would. Return them after the config that read them, or None if they are gone."""
    stored = validate(LanguageConfig, stored_layer(run))
    own = {"tasks": stored.tasks, "eval": stored.eval, "data": stored.data, "tasks_format": stored.tasks_format}
    own |= {} if list(config.domains) == list(stored.domains) else {"domains": stored.domains}
    config = config.model_copy(update=own)
    log.addFilter(hush := lambda _: False)  # What was left out has been said once.
    try:
        return config, read_inputs(config, True, sees)
    except BurnishError:  # They have moved, or were a Python object.
        return None
    finally:
        log.removeFilter(hush)


def _sees(config: LanguageConfig) -> bool:
    from burnish.language.model import open_files

    return open_files(config, learns=False).processor is not None
