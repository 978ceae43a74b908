"""The parts of a run, each built from a config as a Trainer builds it."""

from dataclasses import replace

import torch

from burnish.kernels.plan import choose_plan
from burnish.language import memory, plan, workers
from burnish.models import setup
from burnish.models.lora import Adapters


def plan_of(config):
    """Return a config's plan, with nothing compiled. Unless it is given, the precision is fp32 on any machine."""
    precision = "fp32" if config.precision == "auto" else config.precision
    chosen = choose_plan("cpu" if config.device == "cuda" else config.device, precision, config.threads, "torch")
    if config.device == "cuda":  # Its memory can be calculated on a machine that has none.
        chosen = replace(chosen, device=torch.device("cuda", 0))
    return replace(chosen, kernels="native" if config.kernels == "native" else "torch", cluster=config.cluster)


def load_policy(files, config, role="policy"):
    return setup.ModelLoader(plan_of(config), config.lora, config.seed).load(files, role)


def samplers_of(config, files):
    return workers.sampler_setup(config, plan_of(config), files)


def learner_setup(config):
    return workers.learner_setup(config, plan_of(config))


def build_loss(config):
    return workers.loss_maker(config)()


def memory_needs(config, *arguments):
    return memory.memory_needs(config, plan_of(config), *arguments).least


def check_memory(config, *arguments, **keywords):
    return plan.check_memory(config, plan_of(config), *arguments, **keywords)


def write_adapter(files, config, adapter, folder):
    Adapters(files, config.lora).export(adapter, folder)


def write_merged(files, config, adapter, folder):
    setup.write_merged(files, config.lora, adapter, folder)
