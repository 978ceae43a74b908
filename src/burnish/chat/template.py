"""A model's chat template, and what it takes to make it write a conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from burnish.chat.reply import END_THINK, THINK, read_reply
from burnish.chat.turn import Refused
from burnish.core.errors import first_line
from burnish.core.records import Message, Schema, text_of


@dataclass(frozen=True)
class Said:
    """A reply, taken apart."""

    text: str  # without reasoning and well-formed calls. A malformed call stays in it
    reasoning: str = ""
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # names, known or not, and arguments
    malformed: list[str] = field(default_factory=list)  # for each call that does not parse, what to tell the model
    unclosed: bool = False  # it ends inside its reasoning


class Template:
    """Messages come in one form, whatever the template wants.

    `content` is text. An assistant's message may have `reasoning_content`, and `tool_calls` with an `id` and with
    `arguments` as a dict. A tool's has `tool_call_id` and `name`.
    """

    native: bool = True
    """Whether tools are written the template's own way, and not by the plain-text protocol."""
    markup: str = THINK + END_THINK
    """Holds each marker that the model writes within a reply, around reasoning and calls."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], plain_tools: bool = False) -> None:
        self._tokenizer, self._options = tokenizer, options

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        *,
        header: bool = True,
        options: Mapping[str, Any] | None = None,
        today: date | None = None,
    ) -> str:
        """With `header`, the prompt for the next reply. With no template, the model continues the messages' text."""
        if not self._tokenizer.chat_template:
            return "".join(map(text_of, messages))
        variables = {"strftime_now": (today or date.today()).strftime, **self._options, **(options or {})}
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tools=list(tools) or None, add_generation_prompt=header, tokenize=False, **variables
            )
        except Exception as error:
            raise Refused(
                f"The model's chat template refuses these messages: {first_line(error)}. "
                "Give it the roles and the content that it expects."
            ) from error

    def read(self, whole: str, prompt: str, tools: Sequence[Schema] = ()) -> Said:
        """`whole` is what followed `prompt`, less its stop token. With no tools, nothing is read as a call."""
        reply = read_reply(whole, thinking=prompt.rstrip().endswith(THINK))
        return Said(reply.text, reply.reasoning)

    def opening(self, prompt: str, tools: Sequence[Schema], name: str | None = None) -> str:
        """What must follow `prompt` for the reply to be a call: of this tool, or of whichever the model goes on to."""
        raise NotImplementedError
