"""The wiring of a language model's run. Tasks and functions are checked before torch is imported."""

import math

from burnish.build.inputs import load_inputs
from burnish.build.kinds import Job
from burnish.config.schema import Config
from burnish.core.errors import BurnishError
from burnish.core.records import Metrics
from burnish.display.display import Display
from burnish.models.settings import LoraSettings


def train(config: Config, job: Job) -> None:
    inputs = load_inputs(config, training=True)
    if config.epochs is not None:
        steps = math.ceil(round(config.epochs * sum(map(len, inputs.train)) / config.rollout.groups, 9))
        config = config.model_copy(update={"steps": steps, "epochs": None})

    from burnish.build.training import run_training

    run_training(config, inputs, job)


def evaluate(config: Config, display: Display) -> Metrics:
    if not (config.supervised or all(domain.scored for domain in config.whole_domains().values())):
        raise BurnishError('Nothing scores the replies. Set reward, such as math or "file.py:function", or set env.')
    config = config.model_copy(update={"lora": LoraSettings()})  # a run's model has its adapters merged
    inputs = load_inputs(config, training=False)

    from burnish.build.evaluating import run_evaluation

    return run_evaluation(config, inputs, display)
