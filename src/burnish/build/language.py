"""The wiring of a language model's run. Tasks and functions are checked before torch is imported."""

import logging
import math
from functools import cache, partial

from burnish.build.inputs import load_inputs
from burnish.build.kinds import Job
from burnish.config.schema import Config
from burnish.core.errors import BurnishError
from burnish.core.records import Metrics
from burnish.display.display import Display
from burnish.models.settings import LoraSettings

log = logging.getLogger("burnish")


def train(config: Config, job: Job) -> None:
    inputs = load_inputs(config, training=True, sees=cache(partial(_sees, config)))
    if config.epochs is not None:
        steps = math.ceil(round(config.epochs * sum(map(len, inputs.train)) / config.rollout.groups, 9))
        config = config.model_copy(update={"steps": steps, "epochs": None})

    from burnish.build.training import run_training

    run_training(config, inputs, job)


def evaluate(config: Config, display: Display) -> Metrics:
    if not (config.supervised or all(domain.scored for domain in config.whole_domains().values())):
        raise BurnishError('Nothing scores the replies. Set reward, such as math or "file.py:function", or set env.')
    config = config.model_copy(update={"lora": LoraSettings()})  # a run's model has its adapters merged
    inputs = load_inputs(config, training=False, sees=cache(partial(_sees, config)))

    from burnish.build.evaluating import run_evaluation

    return run_evaluation(config, inputs, display)


def _sees(config: Config) -> bool:
    """To a model that does not, a column called image is like any other."""
    from burnish.models.files import ModelFiles

    if not (sees := ModelFiles.open(config.model, config.vision).processor is not None):
        log.warning(
            "The tasks have a column of images, which is not shown to the model, since that reads only text. Choose "
            'a vision-language model (Qwen3.5 and Gemma 3 need vision.enabled), or set data.columns.images = "".'
        )
    return sees
