"""This module feeds a data set to the loop. A row becomes an episode, as if its replies had been sampled."""

import asyncio
import itertools
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np

from burnish.chat.labelling import Labeller, only_answer, with_prompts, within, written_call
from burnish.chat.messages import Refused
from burnish.chat.renderer import Frame
from burnish.core.errors import BurnishError
from burnish.core.messages import pictures_in
from burnish.core.protocols import Learner, State
from burnish.core.records import (
    Call,
    Episode,
    Group,
    Message,
    Metrics,
    RowKind,
    Task,
    as_conversation,
    is_begun,
    shared_length,
    text_of,
)
from burnish.core.targets import Array
from burnish.data.dialogue import is_taught
from burnish.data.examples import reply_fields
from burnish.data.tasks import Order, Row, Tasks
from burnish.rollout.evaluation import by_domain, half_width, interval

log = logging.getLogger("burnish")
MOST_WARNINGS = 10
ROWS_AT_ONCE = 64
_WITH_INTERVAL = {"loss": "", "accuracy": "accuracy_", "margin": "margin_"}  # each metric's prefix for low and high
Measure = Callable[[Sequence[Group]], Awaitable[dict[str, Array]]]  # returns a value for each episode that has calls


@dataclass(frozen=True)
class Transcriber:
    """A Transcriber tokenises a row into an episode.

    The calls of a chosen or desirable reply get a reward of 1, and those of a rejected or undesirable one -1.
    """

    labeller: Labeller
    rows: RowKind
    limit: float = math.inf  # the most tokens in a context and its reply together
    on_prompt: bool = False  # whether the prompt's tokens are trained too
    today: date | None = None

    def __call__(self, row: Row, draw: int = 0) -> Episode:
        """Return the row's episode, which is marked as failed if the chat template refuses the row."""
        task, prompt = row.task, as_conversation(row.task["prompt"])
        sides, is_pair = [task[name] for name in reply_fields(self.rows)], self.rows == "pair"
        episode = Episode(task, row.id, draw, _conversation(prompt, sides[0]), domain=row.domain)
        episode.branches = [_conversation(prompt, side) for side in sides[1:]]
        try:
            whole = [self._calls(task, prompt, side) for side in sides]
            if is_pair and _tokens(whole[0]) == _tokens(whole[1]):
                raise Refused("its chosen and rejected replies are equal as the template writes them. Remove the row.")
        except BurnishError as error:
            episode.fail("refused", f"{row.place}: {error}")
            return episode
        kept = [list(filter(None, (within(call, self.limit) for call in calls))) for calls in whole]
        if not all(kept) or (is_pair and _tokens(kept[0]) == _tokens(kept[1])):
            episode.dropped = "truncated"
        else:
            episode.calls = self._trained(task, kept)
        if lost := _length(whole) - (0 if episode.dropped else _length(kept)):
            episode.outcome, episode.counts = "truncated", {"truncated_tokens": lost}
        for earlier, call in zip(episode.calls, episode.calls[1:], strict=False):
            call.follow(earlier)
        return episode

    def _trained(self, task: Task, sides: list[list[Call]]) -> list[Call]:
        """Return an episode's calls, given what the limit has left of each side."""
        if self.rows == "demonstration":
            return list(with_prompts(sides[0])) if self.on_prompt else sides[0]
        signs = (1.0, -1.0) if self.rows == "pair" else (1.0 if task["label"] else -1.0,)
        return [replace(call, reward=sign) for sign, calls in zip(signs, sides, strict=True) for call in calls]

    def _frame(self, task: Task) -> Frame:
        return Frame(task.get("tools") or (), task.get("template_kwargs") or {}, self.today)

    def _calls(self, task: Task, prompt: list[Message], side: list[Message]) -> list[Call]:
        """Return one call for each message of a completion that is to be trained."""
        if not prompt:
            return [self.labeller.plain_text(text_of(side[0]))]
        if task.get("transcript") is True:
            return [self.labeller.continuation(task["prompt"], text_of(side[0]))]
        if len(side) > 1 or not (isinstance(task["prompt"], str) or pictures_in(prompt)):
            self.labeller.renderer.require_template()
        frame, prefix = self._frame(task), text_of(prompt[-1]) if is_begun(prompt[-1]) else ""
        taught = (at for at, message in enumerate(side) if is_taught(message))
        return [self.labeller.call(_conversation(prompt, side[: at + 1]), frame, "" if at else prefix) for at in taught]


@dataclass(frozen=True)
class ScoringTranscriber(Transcriber):
    """A ScoringTranscriber tokenises a pair for a reward model. Each side is one call, with one target.

    The call's context is the whole conversation. Its one token is never read: it stands where the score is taken.
    """

    pad_id: int | None = None  # transformers takes the score at the last token that is not this one

    def _calls(self, task: Task, prompt: list[Message], side: list[Message]) -> list[Call]:
        """Return a side as a call whose reply is all that follows the prompt, so that the limit can cut it."""
        if task.get("transcript") is True:
            return super()._calls(task, prompt, side)
        renderer, frame = self.labeller.renderer, self._frame(task)
        if side[1:] or not isinstance(task["prompt"], str):
            renderer.require_template()
        *before, last = _conversation(prompt, side)
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise Refused("a reward model scores the text of a last reply. End each side with one that calls no tool.")
        ids = self.labeller.scored_ids([*before, only_answer(last)], frame)
        asked = renderer.encode(renderer.render(prompt[:-1] if is_begun(prompt[-1]) else prompt, frame))
        start = max(min(shared_length(asked, ids), len(ids) - 1), 1)
        return [written_call(ids[:start], ids[start:])]

    def _trained(self, task: Task, sides: list[list[Call]]) -> list[Call]:
        scored = []
        for (call,) in sides:
            ids = call.context_ids + call.sampled_ids
            while ids[1:] and ids[-1] == self.pad_id:
                ids.pop()
            scored.append([written_call(ids, [min(self.labeller.renderer.stop_ids)])])
        return super()._trained(task, scored)


def _conversation(prompt: list[Message], side: list[Message]) -> list[Message]:
    """Return a prompt and what follows it as one conversation. A reply that the prompt begins is one message."""
    if not (prompt and is_begun(prompt[-1])) or side[0]["role"] != "assistant":
        return prompt + side
    return [*prompt[:-1], side[0] | {"content": text_of(prompt[-1]) + text_of(side[0])}, *side[1:]]


class Reader:
    """A Reader turns rows into groups of one episode. It works on one thread, the only one that uses the tokenizer."""

    def __init__(self, transcribe: Transcriber, thread: Executor) -> None:
        self._transcribe, self._thread = transcribe, thread
        self._warned: set[str] = set()

    def __call__(self, rows: Sequence[Row], first_draw: int = 0) -> Future[list[Group]]:
        return self._thread.submit(self._groups, rows, first_draw)

    def _groups(self, rows: Sequence[Row], first_draw: int) -> list[Group]:
        episodes = [self._transcribe(row, draw) for draw, row in enumerate(rows, first_draw)]
        for error in (episode.error for episode in episodes if episode.error):
            if error not in self._warned and len(self._warned) < MOST_WARNINGS:
                self._warned.add(error)
                log.warning("%s This row is left out, and counted in `failed`.", error)
        return [Group(episode.task_id, [episode]) for episode in episodes]


class DataSource:
    """A DataSource gives each step its rows, and tokenises the next step's rows while the learner works."""

    def __init__(self, read: Reader, order: Order, rows: int, steps: int) -> None:
        self._read, self._order, self._rows, self._steps = read, order, rows, steps
        self._position = order.state_dict()
        self._prefetched: Future[list[Group]] | None = None

    async def take(self, step: int) -> list[Group]:
        groups = self._prefetched or self._draw()
        self._position = self._order.state_dict()
        self._prefetched = self._draw() if step + 1 < self._steps else None
        return await asyncio.wrap_future(groups)

    async def publish(self, learner: Learner[Any], version: int) -> None:
        """Do nothing, because there is no sampler to send the weights to."""

    def state_dict(self) -> State:
        return self._position

    def load_state_dict(self, state: State) -> None:
        self._order.load_state_dict(state)
        self._position = state

    def _draw(self) -> Future[list[Group]]:
        first = self._order.drawn
        return self._read([self._order.next() for _ in range(self._rows)], first)


def summarise_rows(groups: Sequence[Group]) -> Metrics:
    return _row_counts(groups) | by_domain(groups, _row_counts)


def _row_counts(groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    outcomes = Counter(episode.outcome for episode in episodes)
    return {
        "episodes": len(episodes),
        "truncated": outcomes["truncated"] / len(episodes),
        "truncated_tokens": sum(episode.counts.get("truncated_tokens", 0) for episode in episodes),
        "truncated_away": sum(bool(episode.dropped) for episode in episodes),
        "failed": outcomes["failed"],
    }


def _tokens(calls: Sequence[Call]) -> list[tuple[Any, ...]]:
    return [(call.context_ids, call.media, call.sampled_ids) for call in calls]


def _length(sides: Sequence[Sequence[Call]]) -> int:
    return sum(len(call.sampled_ids) for calls in sides for call in calls)


class Validation:
    """A Validation measures held-out rows. As in training, means are over tokens if those are counted, or else rows."""

    def __init__(self, sets: Sequence[Tasks], read: Reader, measure: Measure) -> None:
        self._sets, self._read, self._measure = sets, read, measure

    async def __call__(self) -> tuple[Metrics, list[Group]]:
        began, groups = time.perf_counter(), list[Group]()
        for rows in batches(self._sets):
            batch = await asyncio.wrap_future(self._read(rows, len(groups)))
            groups += batch
            if measured := [episode for group in batch for episode in group.episodes if episode.calls]:
                measures = await self._measure(batch)
                for number, episode in enumerate(measured):
                    episode.logs = {name: values[number].item() for name, values in measures.items()}
        if "loss" not in (scores := _means(groups)):
            raise BurnishError(
                "No evaluation row has a reply within the limit on tokens. Raise rollout.max_episode_tokens, or "
                "evaluate on other rows."
            )
        seconds = {"seconds": time.perf_counter() - began}
        return summarise_rows(groups) | scores | by_domain(groups, _means) | seconds, groups


def batches(sets: Sequence[Tasks]) -> Iterator[list[Row]]:
    rows = itertools.chain(*sets)
    return iter(lambda: list(itertools.islice(rows, ROWS_AT_ONCE)), [])


def _means(groups: Sequence[Group]) -> Metrics:
    """Return the weighted mean of each value in the episodes' logs, with 95% intervals for the main ones."""
    columns = defaultdict(list)
    for episode in (episode for group in groups for episode in group.episodes):
        for name, value in episode.logs.items():
            columns[name].append(value)
    weights = np.array(columns.pop("tokens", np.ones(len(columns.get("loss", ())))))
    scores: Metrics = {"tasks": len(weights)}
    for name, values in columns.items():
        scores[name] = mean = np.average(values, weights=weights).item()
        if name in _WITH_INTERVAL:
            # Rows are independent and tokens are not. To first order, `spread` has the weighted mean's variance.
            spread = (np.array(values) - mean) * (weights / weights.mean() - 1) + values
            half, least = half_width(spread.tolist()), 0.0 if name == "loss" else -np.inf
            low, high = interval(values) if name == "accuracy" else (max(mean - half, least), mean + half)
            scores |= {f"{_WITH_INTERVAL[name]}low": low, f"{_WITH_INTERVAL[name]}high": high}
    return scores
