"""The parts of a run that learns from a data set: SFT, distillation, and the methods on preferences."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from burnish.chat.messages import digest
from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.protocols import Score, Weights
from burnish.core.records import Group, Metrics
from burnish.core.targets import Array, Scores
from burnish.credit.imitation import ImitationCredit, KTOCredit, MarginCredit, PreferenceCredit
from burnish.data.tasks import Row, Tasks, fingerprint
from burnish.language.config import LanguageConfig
from burnish.language.inputs import Inputs, build_order
from burnish.language.model import open_companions
from burnish.language.recording import parts_of
from burnish.language.screening import length_limit, open_transcriber
from burnish.language.trainer import Trainer
from burnish.language.workers import describe, learner_setup, loss_maker
from burnish.learner.microbatch import Budget, MicrobatchRunner, Models
from burnish.loop.recorder import Parts
from burnish.losses.preference import PreferenceLoss
from burnish.losses.supervised import ImitationLoss
from burnish.models.files import ModelFiles
from burnish.models.lora import merged_start
from burnish.models.yarn import with_yarn
from burnish.rollout.dataset import DataSource, Reader, Validation, batches, summarise_rows
from burnish.store.folder import RunFolder

PROGRESS_SECONDS = 60


def assemble(trainer: Trainer, inputs: Inputs, folder: RunFolder, stack: ExitStack) -> Parts[list[Group], Any]:
    """Load the learner, and return the parts that the loop runs.

    No checkpoint has been restored yet, even in a resumed run, so the policy can stand in for DPO's reference here.
    """
    trainer.load_models(folder, stack, samples=False)
    config, score, read = trainer.config, trainer.learner.score, _open_reader(trainer, stack)
    credit = held_credit = credit_of(config, trainer.model.files, score)
    if config.traits.reference == "scored_first":
        trainer.fingerprints["reference"] = _reference_fingerprint(trainer.model.files)
        shapes = config.model_dump(include={"model", "chat", "vision", "precision"}), config.rollout.max_episode_tokens
        stamp = digest(shapes, config.began, trainer.model.files.fingerprint())
        refer = partial(refer_to_policy, trainer, read, score, stamp)
        credit = refer("pairs", inputs.train, _first_draws(config, inputs), folder.path / "reference.jsonl")
        held_credit = refer(
            "held-out pairs", inputs.held_out, batches(inputs.held_out), folder.path / "eval-reference.jsonl"
        )
    rows, size = config.rollout.groups, sum(map(len, inputs.train))

    def summarise(groups: list[Group], taken: int) -> Metrics:
        return {"epoch": ((taken + 1) * rows + inputs.ahead) / size} | summarise_rows(groups)

    validate = _validation(config, inputs, read, held_credit, score) if inputs.held_out else None
    source = DataSource(read, build_order(config, inputs), rows, config.steps)
    return parts_of(trainer, folder, source, credit, summarise, validate)


def evaluate(trainer: Trainer, inputs: Inputs, adapter: Weights) -> tuple[Metrics, list[Group]]:
    """Return the loss on the held-out rows. No optimiser is made, and DPO's two models are loaded in turn."""
    config, files, credit = trainer.config, trainer.model.files, None
    setup, companions = learner_setup(config, trainer.plan), open_companions(config, files)
    with ExitStack() as stack:
        read = _open_reader(trainer, stack)
        if config.traits.reference:
            name = (reference := _reference_of(config)).name
            is_itself = name == config.model and not adapter
            trainer.display.say(f"The reference is {name}{', the model itself' if is_itself else ''}")
        if config.traits.reference == "loaded":
            companions["reference"] = reference
        elif config.traits.reference:
            score = _scorer(trainer, Models(setup.loader.load(reference)))
            credit = refer_to_policy(trainer, read, score, "", "pairs", inputs.held_out, batches(inputs.held_out))
            del score
        models = setup.load_models(files, companions)
        for name, weight in adapter.items():
            models.policy.network.get_parameter(name).data.copy_(weight)
        trainer.display.say(describe(config, trainer.plan, files, models.policy))
        score = _scorer(trainer, models)
        validate = _validation(config, inputs, read, credit or credit_of(config, files, score), score)
        with trainer.stop.on_signals():
            return trainer.compute.run(trainer.stop.race(validate()))


def credit_of(config: LanguageConfig, files: ModelFiles, score: Score) -> ImitationCredit:
    """Return the credit of a method that scores nothing before its first step."""
    if config.traits.rows == "labelled":
        return KTOCredit(score, length_limit(config, files))
    return MarginCredit() if config.traits.classifier else ImitationCredit()


def _open_reader(trainer: Trainer, stack: ExitStack) -> Reader:
    transcribe = open_transcriber(trainer.config, trainer.model.files, trainer.model.renderer)
    return Reader(replace(transcribe, today=trainer.config.began), stack.enter_context(ThreadPoolExecutor(1)))


def _validation(
    config: LanguageConfig, inputs: Inputs, read: Reader, credit: ImitationCredit, score: Score
) -> Validation:
    loss = loss_maker(config)()
    assert isinstance(loss, ImitationLoss | PreferenceLoss)

    async def measure(groups: Sequence[Group]) -> dict[str, Array]:
        targets = await credit(groups)
        scores = await score("student" if config.method == "distill" else "policy", targets)
        if isinstance(loss, PreferenceLoss):
            tensors, value = targets.map(torch.tensor), None if scores.value is None else torch.tensor(scores.value)
            outputs = Scores(torch.tensor(scores.logp), value=value)
            figures = loss.by_episode(outputs, tensors, loss.divisors(tensors, None))
            return {name: values.numpy() for name, values in figures.items()}
        columns, episodes = loss.by_token(scores), targets.episode_rows()
        means = {name: np.array([values[rows].mean() for rows in episodes]) for name, values in columns.items()}
        return means | {"tokens": np.array(list(map(len, episodes)))}

    return Validation(inputs.held_out, read, measure)


def refer_to_policy(
    trainer: Trainer,
    read: Reader,
    score: Score,
    stamp: str,
    what: str,
    sets: Sequence[Tasks],
    draws: Iterable[list[Row]],
    file: Path | None = None,
) -> PreferenceCredit:
    """Score the rows in `draws` with the policy as DPO's reference, and return a credit that holds those scores.

    The rows of one draw are always computed together, so a resumed run gets the same bits.
    """
    ids = max((tasks.next_id for tasks in sets), default=0)
    credit = PreferenceCredit(ids, file, digest(stamp, fingerprint(sets))[:12])

    async def work() -> None:
        done, said = 0, -math.inf
        for rows in filter(None, ([row for row in drawn if not credit.knows(row.id)] for drawn in draws)):
            if time.monotonic() - said > PROGRESS_SECONDS:
                so_far, said = f": {done:,} so far" if done else "", time.monotonic()
                trainer.display.say(f"Scoring the {what} with the reference{so_far}")
            await credit.score_reference(await asyncio.wrap_future(read(rows)), score)
            done += len(rows)

    trainer.compute.run(work())
    return credit


def _scorer(trainer: Trainer, models: Models) -> Score:
    """Return what a learner's `score` method would be, without the memory of an optimiser."""
    saturating = trainer.plan.traits.saturating_tokens
    microbatches = MicrobatchRunner(
        models, Budget(trainer.config.learner.token_budget or 2 * saturating, saturating=saturating), trainer.stop.check
    )
    return lambda role, targets: trainer.compute(microbatches.within_memory, partial(microbatches.score, role, targets))


def _reference_of(config: LanguageConfig) -> ModelFiles:
    """Open the model that a run began with. The run is the one that made this model, or else these settings."""

    def opened(name: str, commits: dict[str, str], kept: dict[str, str], yarn: float | None) -> ModelFiles:
        files = ModelFiles.open(name, config.vision, None, config.tasks_format == 1, commits, kept.get(name))
        return with_yarn(files, yarn)

    own = [Path(config.model).parent] if Path(config.model).name in ("model", "adapter") else []
    if config.out and (run := RunFolder(Path(config.out))).holds_run and stored_layer(run).get("model") == config.model:
        own = []  # This is the run's step 0, so an earlier run that made the model has no bearing.
    for folder in (RunFolder(Path(path)) for path in filter(None, [*own, config.out])):
        if folder.holds_run and (stored := stored_layer(folder)).get("method") == config.method:
            reference = opened(stored["model"], stored["commits"], stored.get("kept", {}), stored.get("yarn_factor"))
            reference = merged_start(reference, validate(LanguageConfig, stored).lora)
            if _has_changed(reference, folder, config):
                raise BurnishError(
                    f"The weights of the reference, {stored['model']}, have changed since the run in {folder.path} "
                    "began, so its loss cannot be compared. Put back the same model."
                )
            return reference
    return opened(config.model, config.commits, config.kept, config.yarn_factor)


def _reference_fingerprint(files: ModelFiles) -> str:
    return (files.weights_fingerprint() or "").removeprefix(files.source.revision or "")  # A commit is pinned anyway.


def _has_changed(reference: ModelFiles, folder: RunFolder, config: LanguageConfig) -> bool:
    """Return whether a reference has other weights than when the run in a folder began."""
    about = folder.about()
    if config.traits.reference == "scored_first":
        return about.get("frozen", {}).get("reference") not in (None, _reference_fingerprint(reference))
    return about["models"]["model"]["weights"] != reference.weights_fingerprint()


def _first_draws(config: LanguageConfig, inputs: Inputs) -> Iterator[list[Row]]:
    """Yield, for each step of the run, the rows that no earlier step has drawn."""
    order, size = build_order(config, inputs), sum(map(len, inputs.train))
    seen: set[int] = set()
    for _ in range(config.steps + math.ceil(inputs.ahead / config.rollout.groups)):
        if len(seen) == size:
            return
        drawn = (order.next() for _ in range(config.rollout.groups))
        rows = {row.id: row for row in drawn if row.id not in seen}
        seen |= rows.keys()
        yield list(rows.values())
