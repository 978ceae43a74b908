"""Trying rows on the model's template and context, so that those which cannot work are refused before weights load."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from burnish.chat.labelling import Labeller
from burnish.chat.messages import END_THINK, THINK
from burnish.chat.renderer import Frame, Renderer
from burnish.core.errors import BadTask, BurnishError
from burnish.core.messages import pictures_in
from burnish.core.records import Message, as_conversation, is_begun, text_of
from burnish.data.columns import SWITCHES
from burnish.data.examples import reply_fields
from burnish.data.names import to_ignore
from burnish.data.tasks import BadRows, Row, Tasks
from burnish.language.config import LanguageConfig
from burnish.language.inputs import Inputs
from burnish.models.files import ModelFiles
from burnish.models.reward_model import RewardModelFiles
from burnish.rollout.dataset import ScoringTranscriber, Transcriber

TRIED_TOKENS = 2**21  # After this much work, which takes some seconds, no more rows are tried.
PICTURE_TOKENS = 2**16  # These take as long to encode as a picture takes to prepare.
REASONING_TOKENS = 4096
OWN_FIELDS = ("functions", "function_calls", "documents")  # of a message, which only some templates write
LONGER = "Shorten it, or choose a model with a longer context."


class _CutAway(BadTask):
    """This is raised for a row of which the length limit leaves nothing. It stops a run only if all rows are so."""


def screened(config: LanguageConfig, inputs: Inputs, files: ModelFiles, renderer: Renderer) -> Inputs:
    """Refuse the rows that the model cannot be given, or with data.skip_bad_rows return the inputs without them.

    Only the likeliest rows are tried, unless one of those is to be left out. Then all are.
    """
    trial, domains = _Trial(config, files, renderer), config.whole_domains()
    left_out = inputs.left_out.copy()

    def screen(tasks: Tasks) -> Tasks:
        if config.tasks_format == 1 or not (config.supervised or inputs.scoring[tasks.domain].asks_prompt):
            return tasks
        attempt, skip = trial.example if config.supervised else trial.prompt, domains[tasks.domain].data.skip_bad_rows
        refused, tried = _refused(attempt, tasks.rows_to_screen(), TRIED_TOKENS)
        if refused and skip and tried < len(tasks):
            refused, tried = _refused(attempt, tasks, math.inf)
        bad = BadRows("those that were tried on the model", skip)
        for _, (place, error) in sorted(refused.items()):
            bad.add(place, error, usable=tried - len(refused))
        bad.settle(usable=tried - len(refused))
        left_out.update(bad.causes)
        return tasks.without(refused) if refused else tasks

    train, held_out = (list(map(screen, sets)) for sets in (inputs.train, inputs.held_out))
    return replace(inputs, train=train, held_out=held_out, left_out=left_out)


def with_room_to_think(config: LanguageConfig, renderer: Renderer) -> LanguageConfig:
    """Raise the default rollout.max_tokens for a model that reasons first, which would otherwise never answer."""
    if config.supervised or "max_tokens" in config.rollout.model_fields_set or not renderer.has_template:
        return config
    prompt = renderer.render([{"role": "user", "content": "?"}])
    can_reason = renderer.template.layout.markers or THINK in renderer.special_tokens.texts
    if not can_reason or prompt.rstrip().endswith(END_THINK):
        return config
    return config.model_copy(update={"rollout": config.rollout.model_copy(update={"max_tokens": REASONING_TOKENS})})


def length_limit(config: LanguageConfig, files: ModelFiles) -> float:
    """Return the most tokens that a row's context and reply may have together."""
    return min(files.context_length or math.inf, config.rollout.max_episode_tokens or math.inf)


def open_transcriber(config: LanguageConfig, files: ModelFiles, renderer: Renderer) -> Transcriber:
    labeller, limit = Labeller(renderer, files.tokenizer.eos_token_id), length_limit(config, files)
    if isinstance(files, RewardModelFiles):
        return ScoringTranscriber(labeller, config.traits.rows, limit, pad_id=files.pad_id)
    return Transcriber(labeller, config.traits.rows, limit, on_prompt=config.distill.on_prompt)


def _refused(
    attempt: Callable[[Row], int], rows: Iterable[Row], most_work: float
) -> tuple[dict[int, tuple[str, BurnishError]], int]:
    """Return the place and the error of each row that is refused, by its id, and how many rows were tried."""
    refused, tried, work = {}, 0, 0
    for row in rows:
        if work > most_work:
            break
        try:
            work += attempt(row)
        except BurnishError as error:
            refused[row.id], work = (row.place, error), work + PICTURE_TOKENS // 64
        tried += 1
    if len(refused) < tried:
        refused = {id_: each for id_, each in refused.items() if not isinstance(each[1], _CutAway)}
    return refused, tried


class _Trial:
    """A _Trial tries rows on the model. It raises if a row is refused, or else returns the work done, in tokens."""

    def __init__(self, config: LanguageConfig, files: ModelFiles, renderer: Renderer) -> None:
        self._renderer, self._context = renderer, files.context_length or 2**62
        self._transcribe = open_transcriber(config, files, renderer) if config.supervised else None
        self._may_cut = config.rollout.max_episode_tokens is not None
        self._variables = set(re.findall(r"\w+", str(files.tokenizer.chat_template or "")))
        self._around: int | None = None  # the bytes that the template writes around a plain prompt

    def prompt(self, row: Row) -> int:
        """Try a task's prompt. A token holds at least a byte, so a short prompt need not be tokenised."""
        renderer, prompt = self._renderer, row.task["prompt"]
        frame = Frame(getattr(row.task, "tools", ()), getattr(row.task, "template_kwargs", {}))
        is_plain = isinstance(prompt, str) and frame == Frame()
        if is_plain and self._around is not None and 2 * len(prompt.encode()) + self._around < self._context:
            return 0
        if not isinstance(prompt, str):
            renderer.require_template()
        *before, last = messages = as_conversation(prompt)
        self._check_used(messages, frame.options)
        text = renderer.render(before, frame) + text_of(last) if is_begun(last) else renderer.render(messages, frame)
        self._around = len(text.encode()) if is_plain and self._around is None else self._around
        self._check_not_vast(text, "the prompt")
        pictures = pictures_in(messages)
        length = len(renderer.encode(text, pictures)) if pictures or len(text.encode()) + 2 >= self._context else 0
        if length >= self._context:
            raise BadTask(
                f"the prompt is {length} tokens long, which leaves no room for a reply in the model's context of "
                f"{self._context}. {LONGER}"
            )
        return length + PICTURE_TOKENS * len(pictures)

    def example(self, row: Row) -> int:
        assert self._transcribe is not None
        task, limit = row.task, self._transcribe.limit
        names = ("prompt", *reply_fields(self._transcribe.rows))
        messages = [message for name in names for message in as_conversation(task[name])]
        if not self._may_cut:
            self._check_not_vast(max(map(text_of, messages), key=len), "a message")
        episode = self._transcribe(row)
        if episode.error:
            raise BadTask(episode.error.removeprefix(f"{row.place}: "))
        self._check_used(messages, task.get("template_kwargs") or {})
        if episode.outcome == "truncated" and not self._may_cut:
            raise BadTask(
                f"the {'conversation' if task['prompt'] else 'text'} is longer than the model's context of {limit} "
                f"tokens. To cut it there, set rollout.max_episode_tokens = {limit}."
            )
        if episode.dropped:
            raise _CutAway(
                f"nothing to learn is left within {limit} tokens. Raise rollout.max_episode_tokens, or choose a model "
                "with a longer context."
            )
        tokens = sum(len(call.context_ids) for call in episode.calls) if task["prompt"] else episode.sampled_tokens
        return tokens + PICTURE_TOKENS * len(pictures_in(messages))

    def _check_used(self, messages: list[Message], variables: Mapping[str, Any]) -> None:
        """Refuse a field or a variable that the template does not know, since it would be left out in silence."""
        for name in (name for name in OWN_FIELDS if name not in self._variables):
            if any(message.get(name) for message in messages):
                raise BadTask(
                    f"a message has {name}, which the model's chat template never writes. Put schemas in a column "
                    "called tools, calls in tool_calls, and other text in the content."
                )
        for name, value in variables.items():
            if value and not isinstance(value, bool) and name not in {*self._variables, *SWITCHES}:
                raise BadTask(
                    f"the model's chat template never uses its variable {name}. {to_ignore('template_kwargs')}"
                )

    def _check_not_vast(self, text: str, what: str) -> None:
        """Refuse a text whose beginning alone is too long. Tokenising all of it could take gigabytes."""
        size = 8 * self._context
        while size < len(text):
            if len(self._renderer.special_tokens.encode(text[:size])) > 1.1 * self._context:
                raise BadTask(
                    f"{what} is {len(text):,} characters long, which leaves no room for a reply in the model's context "
                    f"of {self._context} tokens. {LONGER}"
                )
            size *= 2
