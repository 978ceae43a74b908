"""Training and evaluating a language model. Tasks and functions are checked before torch is imported."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError, LearnerDied
from burnish.core.records import Metrics
from burnish.data.held_out import count_trained_on
from burnish.data.tasks import Tasks, fingerprint
from burnish.language.config import LanguageConfig
from burnish.language.inputs import count_steps, load_inputs, read_inputs
from burnish.language.screening import screened, with_room_to_think
from burnish.language.trainer import Trainer
from burnish.loop.job import Job
from burnish.loop.run import run
from burnish.models.settings import LoraSettings
from burnish.report.display import Display, describe_scores
from burnish.report.findings import TRAINED_ON
from burnish.store.folder import RunFolder

log = logging.getLogger("burnish")


def train(config: LanguageConfig, job: Job) -> None:
    """Open the model as a Trainer, and take it through the loop. If a learner's process dies, start again."""
    inputs = load_inputs(config, training=True, sees=cache(partial(_sees, config)))

    from burnish.language import rl, supervised
    from burnish.language.model import fitted_to_model, open_model
    from burnish.language.recording import identity_of
    from burnish.language.start import bytes_to_keep, check_same_loaded, keep_start, taking_over_adapter
    from burnish.loop.recorder import Parts
    from burnish.loop.run import restarted

    model = open_model(config)
    if job.with_lora is None:
        check_same_loaded(model.files, job.folder)
    elif model.files.adapter is not None:
        model = open_model(config := taking_over_adapter(config, model.files, job.with_lora))
    tasks = {"tasks": fingerprint(inputs.train), "eval.tasks": fingerprint(inputs.held_out)}
    config = fitted_to_model(config, model)
    inputs = screened(config, inputs, model.files, model.renderer)
    config = config.model_copy(update={"steps": count_steps(config, inputs), "epochs": None})
    identity = identity_of(config, model, inputs, tasks)
    assemble = supervised.assemble if config.supervised else rl.assemble

    def load(trainer: Trainer, stack: ExitStack) -> Parts[Any, Any]:
        nonlocal config, model
        if job.dry:
            base_bytes = bytes_to_keep(config, model.files, job.out)
            return replace(assemble(trainer, inputs, job.folder, stack), base_bytes=base_bytes)
        keep_start(trainer, job.folder, is_new=job.with_lora is not None)
        config, model = trainer.config, trainer.model  # A restart reads the kept model too.
        return assemble(trainer, inputs, job.folder, stack)

    for restarts_left in range(config.cluster.restarts, -1, -1):
        try:
            with Trainer.from_config(config, model, job.display) as trainer:
                config = trainer.config
                return run(config, identity, job, partial(load, trainer))
        except LearnerDied as error:
            config = restarted(config, error, restarts_left)


def evaluate(config: LanguageConfig, display: Display) -> Metrics:
    """Score a model with no training, print the scores, and return them."""
    if not (config.supervised or all(domain.scored for domain in config.whole_domains().values())):
        raise BurnishError('Nothing scores the replies. Set reward, such as math or "file.py:function", or set env.')
    config = config.model_copy(update={"lora": LoraSettings()})  # An adapter is merged as the model loads.
    sees = cache(partial(_sees, config))
    inputs = load_inputs(config, training=False, sees=sees)
    run = RunFolder(Path(config.model).parent)
    is_of_a_run = Path(config.model) in (run.model, run.adapter) and run.holds_run
    trained = _trained_tasks(config, run, sees) if is_of_a_run else None
    trained_on = count_trained_on(trained or (), inputs.held_out)

    from burnish.language import rl, supervised
    from burnish.language.model import open_model

    model = open_model(config, learns=False)
    config = with_room_to_think(config, model.renderer)
    inputs = screened(config, inputs, model.files, model.renderer)
    with Trainer.from_config(config, model, display) as trainer:
        scores = (supervised if config.supervised else rl).evaluate(trainer, inputs)
    if trained_on:
        scores[TRAINED_ON] = trained_on
    display.say(("reward " if "reward" in scores else "") + describe_scores(scores))
    display.by_domain(scores)
    for name, value in scores.items():
        if value and (name in ("margin", "truncated", "failed") or "/" in name) and not name.startswith("domain/"):
            display.say(f"{name} {value:.3g}")
    return scores


def write_checkpoint(config: LanguageConfig, folder: RunFolder, step: int, to: Path, adapter: bool, dtype: str) -> None:
    from burnish.language.export import export_checkpoint

    export_checkpoint(config, folder, step, to, adapter, dtype)


def _trained_tasks(config: LanguageConfig, run: RunFolder, sees: Callable[[], bool]) -> list[Tasks] | None:
    """Return the tasks that a run trained on, read as they are for this evaluation, or None if they are gone."""
    stored = validate(LanguageConfig, stored_layer(run))
    splits_its_tasks = config.eval.hold_out is not None and config.tasks == stored.tasks
    own = {"tasks": stored.tasks, "eval": stored.eval, "data": stored.data, "tasks_format": stored.tasks_format}
    own |= {} if list(config.domains) == list(stored.domains) else {"domains": stored.domains}
    log.addFilter(hush := lambda _: False)  # What was left out has been said once.
    try:
        inputs = read_inputs(config.model_copy(update=own), True, sees)
    except BurnishError:  # They have moved, or were a Python object.
        return None
    finally:
        log.removeFilter(hush)
    read_alike = (config.method, config.env is None) == (stored.method, stored.env is None)
    if splits_its_tasks and read_alike and fingerprint(inputs.train) != run.about()["fingerprints"]["tasks"]:
        raise BurnishError(
            f"The tasks have changed since the run in {run.path} began, so eval.hold_out would take others than it "
            "held out. Put back the same tasks, or name some in eval.tasks."
        )
    return inputs.train


def _sees(config: LanguageConfig) -> bool:
    from burnish.language.model import open_files

    return open_files(config, learns=False).processor is not None
