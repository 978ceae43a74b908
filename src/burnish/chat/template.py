"""A model's chat template, and what it takes to make it write a conversation."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import jinja2

from burnish.chat.controls import any_of
from burnish.chat.formats import plain
from burnish.chat.formats.calls import HERMES, NAME, parameters_of, scan
from burnish.chat.formats.layouts import Channels, layout_of
from burnish.chat.formats.native import Native, candidates, find_native
from burnish.chat.formats.values import sound
from burnish.chat.formats.writer import ASKED, MARK, TODAY, CallStyle, Writer
from burnish.chat.reply import END_THINK, THINK
from burnish.chat.turn import Refused
from burnish.core.errors import suggestion
from burnish.core.messages import joined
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

    markup: str
    """Holds each marker that the model writes within a reply, around reasoning and calls."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], plain_tools: bool = False) -> None:
        self._writer, self._plain_tools = Writer(tokenizer, options), plain_tools
        self.layout = layout_of(self._writer.source)
        # From the template's source and not from a probe, which a run with no tools should not pay for.
        markers = [marker for form in [HERMES, *candidates(self._writer.source)] for marker in form.markers]
        self.markup = " ".join(dict.fromkeys([THINK, END_THINK, *self.layout.markers, *markers]))
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._hidden = {token for token in special if token in self.markup} - {THINK, END_THINK}
        self._hidden.update(self.layout.markers)

    @property
    def native(self) -> bool:
        """Whether tools are written the template's own way, and not by the plain-text protocol."""
        return self._native is not None

    @cached_property
    def _native(self) -> Native | None:
        return find_native(self._writer, self.layout) if self._writer.source and not self._plain_tools else None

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
        variables = {**(options or {}), "add_generation_prompt": header, TODAY: today}
        calls = [call for message in messages for call in message.get("tool_calls") or ()]
        if any("function" not in call for call in calls):  # they are in a form of the template's own
            null = any(message.get("content") is None for message in messages)
            return self._writer.write(messages, tools, CallStyle(empty=None if null else ""), variables)
        if not (tools or calls or any(message.get("role") == "tool" for message in messages)):
            if not self._writer.source:
                return "".join(map(text_of, messages))
            return self._writer.write(messages, (), CallStyle(), variables)
        if self._native is None:
            return self._render_plain(messages, tools, variables)
        if not self._native.parallel and any(len(message.get("tool_calls") or ()) > 1 for message in messages):
            raise Refused(
                "The model's chat template takes one tool call at a time, but a message has several. "
                "Give each call a message of its own, followed by its result."
            )
        return self._writer.write(messages, tools, self._native.style, variables)

    def read(self, whole: str, prompt: str, tools: Sequence[Schema] = ()) -> Said:
        """`whole` is what followed `prompt`, less its stop token. With no tools, nothing is read as a call."""
        reasoning, answer, unclosed = self.layout.split(sound(whole), prompt)
        if not tools:  # markers that are ordinary text stay, for an agent that reads calls for itself
            return Said(_without(self._hidden, answer), _without(self._hidden, reasoning), unclosed=unclosed)
        known, native = parameters_of(tools), self._native
        formats = [native.format] if native else plain.formats(known)
        clean = partial(_without, self._hidden.union(*(form.markers for form in formats)))
        text, calls, malformed = scan(answer, formats, known, clean, 1 if native and not native.parallel else None)
        return Said(text.strip() if calls else text, clean(reasoning), calls, malformed, unclosed)

    def opening(self, prompt: str, tools: Sequence[Schema], name: str | None = None) -> str:
        """What must follow `prompt` for the reply to be a call: of this tool, or of whichever the model goes on to."""
        names = list(parameters_of(tools))
        if not names:
            raise Refused("A tool call is required, but there are no tools. Give some, or leave out tool_choice.")
        if name is not None and name not in names:
            raise Refused(f"tool_choice names {name!r}, which is not among the tools.{suggestion(name, names)}")
        name = names[0] if len(names) == 1 else name
        if self._native is None:
            return self._lead(prompt) + plain.opening(name)
        opening = self._native.format.opening
        if name is None and opening.count(NAME) > 1:
            raise Refused("This model names a tool before it begins a call, so tool_choice must name one too.")
        lead = "" if isinstance(self.layout, Channels) else self._lead(prompt)
        return lead + (opening.partition(NAME)[0] if name is None else opening.replace(NAME, name))

    def _lead(self, prompt: str) -> str:
        """What takes a reply from the end of its prompt to the start of its answer."""
        if isinstance(self.layout, Channels):
            return self.layout.answer
        if not self.layout.thinking(prompt):
            return ""
        said = {"role": "assistant", "content": "zq7Said", "reasoning_content": MARK}
        written = self._writer.probe([ASKED, said], add_generation_prompt=False)
        gap = written.partition(MARK)[2].partition("zq7Said")[0]
        return gap if gap.strip() == self.layout.end else self.layout.end

    def _render_plain(self, messages: Sequence[Message], tools: Sequence[Schema], variables: dict[str, Any]) -> str:
        instruction = plain.instruction(tools) if tools else ""
        if not self._writer.source:
            lines = "\n".join(map(text_of, plain.rewritten(messages, tools, alternate=False)))
            return _paragraphs(instruction, lines) + "\n" * variables["add_generation_prompt"]
        written = plain.rewritten(messages, tools, self._writer.alternates)
        first = written[0] if written else {}
        if not tools:
            pass
        elif first.get("role") in ("system", "developer"):
            written[0] = first | {"content": joined(first["content"], instruction, between="\n\n")}
        elif (default := self._writer.default_system(variables)) is not None:
            written.insert(0, {"role": "system", "content": _paragraphs(default, instruction)})
        elif first.get("role") == "user":
            written[0] = first | {"content": joined(instruction, first["content"], between="\n\n")}
        else:
            written.insert(0, {"role": "user", "content": instruction})
        return self._writer.write(written, (), CallStyle(), variables)


def variables_of(template: str | Mapping[str, str]) -> set[str]:
    """Return the names in the code of a template, or of several. Its text, its comments and attributes do not count."""
    sources = [template] if isinstance(template, str) else template.values()
    # Parsing would need the extensions that transformers gives Jinja.
    tokens = [(kind, text) for each in sources for _, kind, text in jinja2.Environment().lex(each)]
    return {text for before, (kind, text) in pairwise(tokens) if kind == "name" and before != ("operator", ".")}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without(markers: Iterable[str], text: str) -> str:
    present = [marker for marker in markers if marker in text]
    return re.sub(any_of(present), "", text) if present else text
