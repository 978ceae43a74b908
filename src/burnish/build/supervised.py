"""Wiring a run that learns from a data set."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from burnish.build.actor import Site, describe
from burnish.build.clustering import has_ranks
from burnish.build.inputs import Inputs, build_order
from burnish.build.learning import build_loss, build_models, load_learner, open_companions
from burnish.build.running import Parts
from burnish.build.sampling import load_policy
from burnish.build.screening import open_transcriber
from burnish.chat.messages import digest
from burnish.config.schema import Config
from burnish.config.stored import stored_layer
from burnish.core.errors import BurnishError
from burnish.core.protocols import Role, Score
from burnish.core.records import Group, Metrics
from burnish.core.targets import Array
from burnish.credit.imitation import ImitationCredit, PreferenceCredit
from burnish.data.tasks import Row, Tasks, fingerprint
from burnish.kernels.device import device_of
from burnish.learner.microbatch import Budget, MicrobatchRunner, Models
from burnish.losses.supervised import ImitationLoss, PreferenceLoss
from burnish.models.files import ModelFiles
from burnish.rollout.dataset import DataSource, Reader, Validation, batches, summarise_rows
from burnish.runtime.threads import Stop
from burnish.store.folder import RunFolder, mark_weights

PROGRESS_SECONDS = 60


def assemble_supervised(
    config: Config, inputs: Inputs, companions: Mapping[Role, ModelFiles], site: Site, stop: Stop
) -> Parts[list[Group], Any]:
    """The weights are still the first ones here, in a resumed run too, so they can stand for DPO's reference."""
    assert config.out is not None
    folder, rows = Path(config.out), config.rollout.groups
    read = open_reader(config, site)
    policy = None if has_ranks(config) else load_policy(site.files, config)
    site.display.say(describe(config, site.files, policy))
    learning = load_learner(config, policy, companions, site, stop)
    config, score = learning.config, learning.learner.score
    credit = held_credit = ImitationCredit()
    frozen = dict(learning.frozen)
    if config.method == "dpo":
        frozen["reference"] = mark_weights(config.model) or ""
        shapes = config.model_dump(include={"model", "chat", "vision", "precision"}), config.rollout.max_episode_tokens
        refer = partial(refer_to_policy, site, read, score, digest(shapes, config.began, site.files.fingerprint()))
        credit = refer("pairs", inputs.train, _first_draws(config, inputs), folder / "reference.jsonl")
        held_credit = refer(
            "held-out pairs", inputs.held_out, batches(inputs.held_out), folder / "eval-reference.jsonl"
        )
    size = sum(map(len, inputs.train))

    def summarise(groups: list[Group], taken: int) -> Metrics:
        return {"epoch": (taken + 1) * rows / size} | summarise_rows(groups)

    validate = build_validation(config, inputs, read, held_credit, score) if inputs.held_out else None
    source = DataSource(read, build_order(config, inputs), rows, config.steps)
    return Parts(config, source, credit, learning.learner, learning.hooks(summarise, validate), frozen)


def evaluate_supervised(config: Config, inputs: Inputs, site: Site, stop: Stop) -> Metrics:
    """In this process, with one model of DPO's two at a time."""
    read, credit = open_reader(config, site), ImitationCredit()
    if config.method == "dpo":
        name = _reference_of(config)
        site.display.say(f"The reference is {name}" + ", the model itself" * (name == config.model))
        reference = ModelFiles.open(name, config.vision, None, config.tasks_format == 1, config.commits.get(name))
        score = _scorer(config, Models(load_policy(reference, config)), site, stop)
        credit = refer_to_policy(site, read, score, "", "pairs", inputs.held_out, batches(inputs.held_out))
        del score
    policy, companions = load_policy(site.files, config), open_companions(config, site.files)
    site.display.say(describe(config, site.files, policy))
    models = build_models(config, site.files, policy, companions, lambda files, _: load_policy(files, config))
    validate = build_validation(config, inputs, read, credit, _scorer(config, models, site, stop))
    with stop.on_signals():
        return site.compute.run(stop.race(validate()))[0]


def open_reader(config: Config, site: Site) -> Reader:
    transcribe = replace(open_transcriber(config, site.files, site.renderer), today=config.began)
    return Reader(transcribe, site.stack.enter_context(ThreadPoolExecutor(1)))


def build_validation(config: Config, inputs: Inputs, read: Reader, credit: ImitationCredit, score: Score) -> Validation:
    loss = build_loss(config)
    assert isinstance(loss, ImitationLoss)

    async def measure(groups: Sequence[Group]) -> dict[str, Array]:
        targets = await credit(groups, score)
        scores = await score("student" if config.method == "distill" else "policy", targets)
        if isinstance(loss, PreferenceLoss):
            figures = loss.by_pair(torch.tensor(scores.logp), targets.map(torch.tensor))
            return {name: values.numpy() for name, values in figures.items()}
        columns, episodes = loss.by_token(scores), targets.episode_rows()
        means = {name: np.array([values[rows].mean() for rows in episodes]) for name, values in columns.items()}
        return means | {"tokens": np.array(list(map(len, episodes)))}

    return Validation(inputs.held_out, read, measure)


def refer_to_policy(
    site: Site,
    read: Reader,
    score: Score,
    stamp: str,
    what: str,
    sets: Sequence[Tasks],
    draws: Iterable[list[Row]],
    file: Path | None = None,
) -> PreferenceCredit:
    """With the scores of all the rows in `draws`. Those of one draw are computed together, whenever that is."""
    ids = max((tasks.next_id for tasks in sets), default=0)
    credit = PreferenceCredit(ids, file, digest(stamp, fingerprint(sets))[:12])

    async def work() -> None:
        done, said = 0, -math.inf
        for rows in filter(None, ([row for row in drawn if not credit.knows(row.id)] for drawn in draws)):
            if time.monotonic() - said > PROGRESS_SECONDS:
                so_far, said = f": {done:,} so far" if done else "", time.monotonic()
                site.display.say(f"Scoring the {what} with the reference{so_far}")
            await credit.refer(await asyncio.wrap_future(read(rows)), score)
            done += len(rows)

    site.compute.run(work())
    return credit


def _scorer(config: Config, models: Models, site: Site, stop: Stop) -> Score:
    """A learner's `score`, without its optimiser's memory."""
    saturating = device_of(models.policy.device).saturating_tokens
    microbatches = MicrobatchRunner(
        models, Budget(config.learner.token_budget or 2 * saturating, saturating=saturating), stop.check
    )
    return lambda role, targets: site.compute(microbatches.within_memory, partial(microbatches.score, role, targets))


def _reference_of(config: Config) -> str:
    """The model that a DPO run began with: the run whose model this is, or else the one whose settings these are."""
    own = [Path(config.model).parent] if Path(config.model).name == "model" else []
    for folder in (RunFolder(Path(path)) for path in filter(None, [*own, config.out])):
        if folder.holds_run and (stored := stored_layer(folder)).get("method") == "dpo":
            if folder.about().get("frozen", {}).get("reference") not in (None, mark_weights(stored["model"]) or ""):
                raise BurnishError(
                    f"The weights of the reference, {stored['model']}, have changed since the run in {folder.path} "
                    "began, so its loss cannot be compared. Put back the same model."
                )
            return stored["model"]
    return config.model


def _first_draws(config: Config, inputs: Inputs) -> Iterator[list[Row]]:
    """For each step of the run, the rows that no earlier one has."""
    order, size = build_order(config, inputs), sum(map(len, inputs.train))
    seen: set[int] = set()
    for _ in range(config.steps):
        if len(seen) == size:
            return
        drawn = (order.next() for _ in range(config.rollout.groups))
        rows = {row.id: row for row in drawn if row.id not in seen}
        seen |= rows.keys()
        yield list(rows.values())
