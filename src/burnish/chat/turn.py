"""One request for a reply, in neutral terms, and its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from burnish.chat.reply import Reply
from burnish.core.errors import BurnishError
from burnish.core.records import Call, Message, Schema


class Refused(BurnishError):
    """These messages cannot be put to this model."""


class PromptTooLong(BurnishError):
    """There is no room for the first reply, which is not the policy's doing."""


@dataclass(frozen=True)
class Turn:
    """A message has a `role` (system, user, assistant or tool) and `content`, which is text or a list of parts.

    An image's part holds a `Picture` already, so nothing that a turn says is ever taken for a path.

    An assistant's may have `reasoning_content`, `tool_calls` as in `Reply.tool_calls` (with the arguments as a dict or
    as JSON text), and `generation_token_ids`, which tells replies with equal texts apart. A tool's has `tool_call_id`.
    """

    messages: Sequence[Message]
    tools: Sequence[Schema] = ()
    max_tokens: int | None = None  # in place of the run's
    stop: tuple[str, ...] = ()  # besides the run's
    prefill: str = ""  # how the reply begins. It is context, and not trained
    may_call: bool = True  # False shows the tools, but reads no call in the reply
    must_call: bool | str = False  # True, or a tool's name, begins the reply with the opening of a call
    options: Mapping[str, Any] = field(default_factory=dict)  # variables of the template, over the run's


@dataclass(frozen=True)
class Answer:
    reply: Reply  # with the prefill
    message: Message  # the reply as a message, which a later turn should hold unchanged
    call: Call | None  # None past the episode's limits, where the reply is empty and truncated
    prompt_tokens: int
    stop_string: str | None = None  # the one that ended it


class Speaker(Protocol):
    """What answers the requests that come under one key. Await it on the event loop that it was made on."""

    @property
    def max_tokens(self) -> int:
        """The run's limit on a reply."""

    async def answer(self, turn: Turn) -> Answer:
        """The call is in the record before this returns. A BurnishError is the request's fault."""


@dataclass(frozen=True)
class Access:
    base_url: str
    api_key: str
    model: str


class Door(Protocol):
    """The way in for outside agents."""

    @property
    def shared(self) -> bool:
        """Whether there is one key for the whole run, besides those of episodes."""

    def admit(self, speaker: Speaker, loop: Any, *, shared: bool = False) -> Access:
        """A new key for this speaker, or the shared one. It may be called from any thread, and starts the server."""

    def dismiss(self, access: Access) -> None:
        """Refuse that key from now on, and cancel its requests in flight."""
