"""Wiring a language model's training."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

from burnish.build.actor import Site, load_actor, open_model
from burnish.build.clustering import has_ranks, machines
from burnish.build.engines import check_engines
from burnish.build.hardware import check_memory
from burnish.build.inputs import Inputs, build_source
from burnish.build.kinds import Job
from burnish.build.learning import load_learner, open_companions
from burnish.build.resuming import Identity, ModelMark
from burnish.build.running import Parts, restarting, run
from burnish.build.screening import screened, with_room_to_think
from burnish.build.supervised import assemble_supervised
from burnish.cluster.remote import Spawn
from burnish.config.schema import Config
from burnish.core.protocols import Role
from burnish.core.records import Group, Metrics
from burnish.credit.rewards import RewardCredit
from burnish.data.held_out import count_trained_on
from burnish.data.tasks import fingerprint
from burnish.models.files import ModelFiles
from burnish.rollout.evaluation import summarise_step
from burnish.runtime.threads import Compute, Stop
from burnish.samplers.pool import Checked, Pool
from burnish.store.episodes import write_vocabulary
from burnish.store.folder import mark_weights

Companions = Mapping[Role, ModelFiles]


def run_training(config: Config, inputs: Inputs, job: Job) -> None:
    files, renderer = open_model(config)
    tasks = {"tasks": fingerprint(inputs.train), "eval.tasks": fingerprint(inputs.held_out)}
    config, inputs = with_room_to_think(config, renderer), screened(config, inputs, files, renderer)
    if config.epochs is not None:
        steps = math.ceil(round(config.epochs * sum(map(len, inputs.train)) / config.rollout.groups, 9))
        config = config.model_copy(update={"steps": steps, "epochs": None})
    companions = open_companions(config, files)
    check = partial(check_memory, files=files, companions=companions)
    partly = config.lora.rank or (files.processor is not None and not config.vision.train_encoder)
    base, trained_on = config.model if partly else None, count_trained_on(inputs.train, inputs.held_out)
    models = _mark_models(config, files, companions)
    first = {str(role): each.first_weights_fingerprint for role, each in companions.items() if files.first_format}
    identity = Identity(tasks, files.fingerprint(), base, inputs.listed, trained_on, inputs.left_out, models, first)
    commits = {each.name: each.source.revision for each in (files, *companions.values()) if not each.source.is_folder}
    config = config.model_copy(update={"commits": commits, "began": config.began or date.today()})
    # The layout is stored as it was asked for, since what follows from it differs on other machines.
    asked = {"cluster": config.cluster}

    def train(chosen: Config, spawn: Spawn | None) -> None:
        def assemble(compute: Compute, stop: Stop, stack: ExitStack) -> Parts[list[Group], Any]:
            write_vocabulary(job.folder.path, files.tokenizer)
            site = Site(files, renderer, compute, job.display, stack, spawn, job.folder.handover)
            parts = (assemble_supervised if chosen.supervised else _assemble)(chosen, inputs, companions, site, stop)
            model_bytes = 4 * files.count_parameters()  # It is written in fp32.
            return replace(parts, config=parts.config.model_copy(update=asked), model_bytes=model_bytes)

        run(chosen.model_copy(update=asked), identity, job, assemble)

    restarting(
        config, config.cluster.restarts, partial(machines, display=job.display, check=check, training=True), train
    )


def _mark_models(config: Config, files: ModelFiles, companions: Companions) -> dict[str, ModelMark]:
    """Describe each model by the setting that names it. Weights that are all trained come from a checkpoint later."""
    adapted = config.lora.rank is not None
    named = {
        "model": (files, adapted or "reference" in companions or config.method == "dpo"),
        "teacher": (companions.get("teacher"), True),
        "critic.model": (companions.get("critic"), adapted),
    }
    return {
        setting: ModelMark(each.source.read_config(), each.source.revision or mark_weights(each.source.path), in_use)
        for setting, (each, in_use) in named.items()
        if each is not None
    }


def _assemble(
    config: Config, inputs: Inputs, companions: Companions, site: Site, stop: Stop
) -> Parts[list[Group], Any]:
    actor = load_actor(config, inputs, site, learns_here=not has_ranks(config))
    learning = load_learner(config, actor.policy, companions, site, stop)
    config, learner = actor.bound_cache(learning.config), learning.learner
    sampler = Checked(actor.sampler, partial(check_engines, config, site.files, actor.sampler, learner.score))
    site.compute.overlaps = config.rollout.max_lag > 0 and isinstance(actor.sampler, Pool) and not has_ranks(config)
    source = build_source(config, inputs, actor.runner, sampler)
    scored = any(domain.scored for domain in config.whole_domains().values())

    def summarise(groups: list[Group], version: int) -> Metrics:
        metrics = summarise_step(groups, version) | ({"in_flight": source.in_flight} if config.rollout.max_lag else {})
        return metrics if scored else {name: value for name, value in metrics.items() if "reward" not in name}

    hooks = learning.hooks(summarise, actor.evaluation)
    credit = RewardCredit(config.advantage, config.loss, checks_scores=config.tasks_format > 1)
    return Parts(config, source, credit, learner, hooks, learning.frozen)
