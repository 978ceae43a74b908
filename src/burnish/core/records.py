"""The record of what was sampled. Token ids are the truth; text is a view of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, TypedDict

from burnish.core.images import Placed, keyed

Message = dict[str, Any]
Schema = dict[str, Any]  # of a tool: {"type": "function", "function": {"name", "description", "parameters"}}
Task = dict[str, Any]
Metrics = dict[str, float]
Outcome = Literal["finished", "truncated", "failed"]
StopReason = Literal["token", "string", "length"]
_BLOCK = 256
LEFT_OUT = ("straggler", "unclaimed")
TEXT_TYPES, TEXT_KEYS = ("text", "input_text", "output_text"), ("text", "value", "content")  # of a part of a message


class ReadTask(dict[str, Any]):
    """A task that was read from a row. What burnish made of the row is kept beside the user's columns."""

    tools: Sequence[Schema] = ()  # the schemas that its prompt shows
    template_kwargs: Mapping[str, Any] = MappingProxyType({})
    notes: Mapping[str, Any] = MappingProxyType({})  # what the built-in rewards learnt from its source as a whole


@dataclass(frozen=True)
class Sampling:
    """The distribution that a reply is drawn from, and where the reply ends. Temperature 0 is greedy."""

    max_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    """What a sampler is asked for. The seed and a token's position fix that token's random number."""

    context_ids: list[int]
    sampling: Sampling
    seed: int
    group: int = 0  # requests with the same number share their beginnings, so they go to the same replica
    media: tuple[Placed, ...] = ()  # the pictures of the context, in order


class Learnt(TypedDict, total=False):
    """What training made of a call's sampled tokens. The numbers are rounded, and from each token's first update."""

    advantage: list[float]  # for each token, or one for all
    drift: list[float]  # the learner's log-probability less the sampler's; absent if the learner had no need to look
    logp: list[float]  # the learner's, of a reply that was given and not sampled
    masked: list[int]  # the positions that a trust region or correction removed, in any update
    clipped: list[int]  # those that the objective left no gradient


@dataclass
class Company:
    """How many replies the embedded sampler decoded together with one. It feeds the metrics, and is not stored."""

    passes: float = 0.0  # its share of the sampler's passes: one that n replies share counts 1 / n for each
    most: int = 0  # replies in one of those passes


@dataclass(eq=False)
class Call:
    """One request to the sampler, and its answer.

    The context is the first `shared` ids of the `parent` call (its context, then its reply) followed by `new_ids`,
    so a long conversation is stored once.
    """

    new_ids: list[int]
    sampling: Sampling
    sampled_ids: list[int] = field(default_factory=list)
    sampler_logp: list[float] = field(default_factory=list)  # under the distribution really sampled from
    versions: list[int] = field(default_factory=list)  # steps that the weights had taken, for each token
    kept_ids: list[list[int]] | None = None  # the ids that top-k and top-p left, for each token
    stop_reason: StopReason = "length"
    parent: Call | None = field(default=None, repr=False)
    shared: int = 0
    trained: bool = True
    reward: float | None = None  # from `Reply.score`
    state: str | None = None
    fork: str | None = None  # why the context does not extend an earlier call
    media: tuple[Placed, ...] = ()  # the pictures of the whole context, in order
    learnt: Learnt | None = None
    company: Company = field(default_factory=Company, repr=False)

    @property
    def context_ids(self) -> list[int]:
        """Exactly the ids that the sampler saw before the reply."""
        pieces, call, needed = [self.new_ids], self.parent, self.shared
        while call is not None and needed:
            if needed > call.shared:
                pieces.append((call.new_ids + call.sampled_ids)[: needed - call.shared])
            needed, call = min(needed, call.shared), call.parent
        ids: list[int] = []
        for piece in reversed(pieces):
            ids += piece
        return ids

    @property
    def context_length(self) -> int:
        return self.shared + len(self.new_ids)

    @property
    def context_keys(self) -> list[int]:
        """The context's ids, told apart by their pictures."""
        return keyed(self.context_ids, self.media) if self.media else self.context_ids

    def follow(self, parent: Call, shared: int | None = None) -> None:
        """Store this call's context as a continuation of an earlier call, of which it begins with `shared` ids."""
        if shared is None:
            shared = shared_length(self.context_keys, parent.context_keys + parent.sampled_ids)
        context = self.new_ids if self.parent is None else self.context_ids
        self.parent, self.shared, self.new_ids = parent, shared, context[shared:]


@dataclass(eq=False)
class Episode:
    """One attempt at a task. A failed one has a `failure` that names the cause, and no `reward`."""

    task: Task
    task_id: int
    draw: int = 0  # which draw of a task this was; the members of a group share it
    messages: list[Message] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    rewards: dict[str, float] = field(default_factory=dict)
    reward: float | None = None
    outcome: Outcome = "finished"
    failure: str | None = None
    error: str | None = None  # that failure, in words
    dropped: str | None = None  # why it is not trained on, although it was scored
    logs: dict[str, float] = field(default_factory=dict)
    domain: str = ""
    counts: dict[str, int] = field(default_factory=dict)  # of tool calls, their errors, and the like
    branches: list[list[Message]] = field(default_factory=list)  # the conversations that `messages` does not hold
    tools: list[Schema] = field(default_factory=list)  # those that its last reply was offered

    @property
    def reply(self) -> str:
        """The text of the last reply."""
        return next((str(m.get("content") or "") for m in reversed(self.messages) if m.get("role") == "assistant"), "")

    @property
    def sampled_tokens(self) -> int:
        return sum(len(call.sampled_ids) for call in self.calls)

    def fail(self, cause: str, error: str | None = None) -> None:
        self.outcome, self.failure, self.error, self.reward = "failed", cause, error, None


@dataclass(eq=False)
class Group:
    """One task, and the episodes that are compared with each other."""

    task_id: int
    episodes: list[Episode]
    discarded: bool = False
    left_out: list[Episode] = field(default_factory=list)  # sampled, but no members: each is `dropped` as in LEFT_OUT

    def discard(self, cause: str) -> None:
        """Keep the group in the record, and out of training."""
        self.discarded = True
        for episode in self.scored:
            episode.dropped = cause

    @property
    def domain(self) -> str:
        return self.episodes[0].domain

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.reward is not None]

    @property
    def constant(self) -> bool:
        """Whether the rewards give no reason to prefer one episode to another."""
        steps = (tuple(call.reward for call in episode.calls if call.reward) for episode in self.scored)
        return len({episode.reward for episode in self.scored}) <= 1 and len(set(steps)) <= 1


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    start, length = 0, min(len(first), len(second))
    # Equal blocks are passed over whole, which is many times as fast as an item at a time.
    while start < length and first[start : (end := min(start + _BLOCK, length))] == second[start:end]:
        start = end
    return next((index for index in range(start, length) if first[index] != second[index]), length)


def as_conversation(prompt: Any) -> list[Message]:
    """A prompt is text, which is the user's, or else messages."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def is_message(message: Any) -> bool:
    """A template writes a missing content as nothing, or as "None", with no complaint."""
    if not isinstance(message, dict | Mapping) or "role" not in message:
        return False
    return message.get("content") is not None or bool(message.get("tool_calls"))


def is_text_part(part: Any) -> bool:
    return not isinstance(part, Mapping) or (part.get("type") or "text") in TEXT_TYPES


def text_of(message: Mapping[str, Any]) -> str:
    """Its content may be text, or a list of parts."""
    content = message.get("content")
    if isinstance(content, list):
        return "".join(map(_text_in, content))
    return "" if content is None else str(content)


def _text_in(part: Any) -> str:
    if not isinstance(part, Mapping):
        return str(part)
    return str(next(filter(None, map(part.get, TEXT_KEYS if is_text_part(part) else ["text"])), ""))


def is_begun(message: Mapping[str, Any]) -> bool:
    """Return whether a message is only the beginning of a reply, which the model is to go on with."""
    return message.get("role") == "assistant" and message.get("prefix") is True
