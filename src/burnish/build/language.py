"""The wiring of a language model's run. Tasks and functions are checked before torch is imported."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from burnish.build.inputs import load_inputs, read_inputs
from burnish.build.kinds import Job
from burnish.config.schema import Config
from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.records import Metrics
from burnish.data.held_out import count_trained_on
from burnish.data.tasks import Tasks, fingerprint
from burnish.models.settings import LoraSettings
from burnish.report.display import Display
from burnish.store.folder import RunFolder

log = logging.getLogger("burnish")


def train(config: Config, job: Job) -> None:
    inputs = load_inputs(config, training=True, sees=cache(partial(_sees, config)))

    from burnish.build.training import run_training

    run_training(config, inputs, job)


def evaluate(config: Config, display: Display) -> Metrics:
    if not (config.supervised or all(domain.scored for domain in config.whole_domains().values())):
        raise BurnishError('Nothing scores the replies. Set reward, such as math or "file.py:function", or set env.')
    config = config.model_copy(update={"lora": LoraSettings()})  # a run's model has its adapters merged
    inputs = load_inputs(config, training=False, sees=(sees := cache(partial(_sees, config))))
    run = RunFolder(Path(config.model).parent)
    trained = _trained_tasks(config, run, sees) if run.model == Path(config.model) and run.holds_run else None

    from burnish.build.evaluating import run_evaluation

    return run_evaluation(config, inputs, display, count_trained_on(trained or (), inputs.held_out))


def _trained_tasks(config: Config, run: RunFolder, sees: Callable[[], bool]) -> list[Tasks] | None:
    """Return the tasks that a run trained on, read as they are for this evaluation. None if they cannot be had."""
    stored = validate(stored_layer(run))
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


def _sees(config: Config) -> bool:
    from burnish.build.sampling import open_files

    return open_files(config, learns=False).processor is not None
