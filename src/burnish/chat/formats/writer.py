"""Gives a template its messages in the form that it wants, which is learnt by rendering markers."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from burnish.chat.reply import END_THINK, THINK
from burnish.chat.turn import Refused
from burnish.core.errors import first_line
from burnish.core.records import Message, Schema, text_of

MARK = "zq7Mark"
ASKED: Message = {"role": "user", "content": "zq7Asked"}
SYSTEM: Message = {"role": "system", "content": MARK}
TODAY = "strftime_now"  # among a template's variables, the date that it is to take for today
MAX_SHAPES = 4096

_NOW = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


@dataclass(frozen=True)
class CallStyle:
    arguments: str = "dict"  # or "json", or "escaped" for a template that puts quotes round text as it is
    empty: str | None = ""  # the content of a message that has only calls
    mixed: bool = True  # whether calls may have both text and reasoning beside them


class Writer:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self.source = str(options.get("chat_template") or tokenizer.chat_template or "")
        self._whole: set[str] = set()  # the shapes of conversation of which the template is known to leave nothing out

    def write(
        self, messages: Sequence[Message], tools: Sequence[Schema], style: CallStyle, variables: Mapping[str, Any]
    ) -> str:
        try:
            return self._checked(messages, tools, style, variables)
        except Refused:
            eased = _eased(messages), [_filled(tool) for tool in tools]
            if eased == (list(messages), list(tools)):
                raise
        return self._checked(*eased, style, variables)

    def probe(
        self, messages: Sequence[Message], tools: Sequence[Schema] = (), style: CallStyle | None = None, **more: Any
    ) -> str:
        """Empty if the template refuses."""
        return self._tried([self._adapted(message, style or CallStyle()) for message in messages], tools, more)

    def default_system(self, variables: Mapping[str, Any]) -> str | None:
        """What the template says when there is no system message. None if it has no place for one."""
        given, bare = self.probe([SYSTEM, ASKED], **variables), self.probe([ASKED], **variables)
        before, found, after = given.partition(MARK)
        if not found:
            return None
        fits = bare.startswith(before) and bare[len(before) :].endswith(after)
        return bare.removeprefix(before).removesuffix(after) if fits else ""

    @cached_property
    def alternates(self) -> bool:
        return not self.probe([ASKED, ASKED])

    @cached_property
    def _in_parts(self) -> bool:
        shown = (MARK in self._tried([ASKED | {"content": content}]) for content in (MARK, [_part(MARK)]))
        return not next(shown) and next(shown)

    @cached_property
    def _knows_developer(self) -> bool:
        message = {"role": "developer", "content": [_part(MARK)] if self._in_parts else MARK}
        return "developer" in self.source and MARK in self._tried([message, self._adapted(ASKED, CallStyle())])

    @cached_property
    def _reasoning_place(self) -> str:
        places = ["reasoning_content", "thinking", "reasoning", "part", *["inline"] * (END_THINK in self.source)]
        asked = self._adapted(ASKED, CallStyle())
        for place in places:
            said = self._shaped(_with_reasoning({"role": "assistant", "content": "a"}, MARK, place))
            text = self._tried([asked, said], (), {"add_generation_prompt": False})
            if MARK in text and not re.search(f"['\"]{MARK}", text):  # a template that knows no parts prints the list
                return place
        return places[0]

    def _checked(
        self, messages: Sequence[Message], tools: Sequence[Schema], style: CallStyle, variables: Mapping[str, Any]
    ) -> str:
        try:
            text = self._apply([self._adapted(message, style) for message in messages], tools, variables)
        except Exception as error:
            raise Refused(
                f"The model's chat template refuses these messages: {first_line(error)}. {self._fix(messages)}"
            ) from error
        roles = [(message.get("role"), len(message.get("tool_calls") or ())) for message in messages]
        shape = repr((roles, bool(tools), variables))
        if (tools or set(roles) - {("user", 0), ("assistant", 0)}) and shape not in self._whole:
            self._require_whole(messages, tools, style, variables)
            if len(self._whole) < MAX_SHAPES:
                self._whole.add(shape)
        return text

    def _require_whole(
        self, messages: Sequence[Message], tools: Sequence[Schema], style: CallStyle, variables: Mapping[str, Any]
    ) -> None:
        """Templates trim and escape text, so it is markers that are looked for."""
        wanted: dict[str, str] = {}

        def mark(what: str) -> str:
            wanted[marker := f"{MARK}{len(wanted)}x"] = what
            return marker

        def marked(message: Message, where: str) -> Message:
            if calls := message.get("tool_calls"):
                calls = [_changed(call, arguments={"a": mark(f"a tool call of {where}")}) for call in calls]
                return message | {"tool_calls": calls}
            ordinary = message.get("role") in ("user", "assistant")
            return message if ordinary else message | {"content": mark(f"{where}, whose role is {message.get('role')}")}

        shown = [marked(message, f"message {number}") for number, message in enumerate(messages, 1)]
        text = self.probe(shown, [_changed(tool, description=mark("the tools")) for tool in tools], style, **variables)
        for marker, what in wanted.items():
            if text and marker not in text:
                raise Refused(f"The model's chat template would leave out {what}. {self._fix(messages)}")

    def _fix(self, messages: Sequence[Message]) -> str:
        systems = [message.get("role") in ("system", "developer") for message in messages]
        if any(systems) and MARK not in self.probe([SYSTEM, ASKED]):
            return "It has no system role: put that text at the start of the first user message."
        if any(systems[1:]):
            return "Give it one system message, at the start."
        return "Give it the roles and the content that it expects."

    def _apply(self, messages: list[Message], tools: Sequence[Schema], variables: Mapping[str, Any]) -> str:
        given = {"add_generation_prompt": True, "tools": list(tools) or None, **self._options, **variables}
        if (today := given.pop(TODAY, None)) and TODAY in self.source:
            # A template can be given only data, not a function, so the date goes into its text.
            source = self._tokenizer.get_chat_template(given.get("chat_template"), given["tools"])
            given["chat_template"] = _NOW.sub(lambda now: repr(today.strftime(now[2])), source)
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **given)

    def _tried(
        self, messages: list[Message], tools: Sequence[Schema] = (), variables: Mapping[str, Any] | None = None
    ) -> str:
        try:
            return self._apply(messages, tools, variables or {})
        except Exception:
            return ""

    def _adapted(self, message: Message, style: CallStyle) -> Message:
        message = dict(message)
        calls, reasoning = message.pop("tool_calls", None), message.pop("reasoning_content", None)
        if message.get("content") is None:
            message["content"] = ""
        if message.get("role") == "developer" and not self._knows_developer:
            message["role"] = "system"
        if calls:
            message["tool_calls"] = [_with_arguments(call, style.arguments) for call in calls]
            if reasoning and message["content"] and not style.mixed:
                reasoning, message["content"] = f"{reasoning}\n{text_of(message)}", ""
            message["content"] = message["content"] or style.empty
        return self._shaped(_with_reasoning(message, reasoning, self._reasoning_place) if reasoning else message)

    def _shaped(self, message: Message) -> Message:
        content = message["content"]
        return message | {"content": [_part(content)]} if isinstance(content, str) and self._in_parts else message


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _changed(holder: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """A call or a tool, with these changes to its function."""
    return holder | {"function": holder["function"] | changes} if "function" in holder else holder | changes


def _with_reasoning(message: Message, reasoning: str, place: str) -> Message:
    if place == "part":
        return message | {"content": [{"type": "thinking", "thinking": reasoning}, _part(text_of(message))]}
    if place == "inline":
        return message | {"content": f"{THINK}{reasoning}{END_THINK}{text_of(message)}"}
    return message | {place: reasoning}


def _with_arguments(call: dict[str, Any], form: str) -> dict[str, Any]:
    arguments = call.get("function", call).get("arguments", {})
    if form == "json" and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif form == "escaped":
        escapes = str.maketrans({"\\": r"\\", "'": r"\'", '"': r"\"", "\n": r"\n"})
        arguments = {key: v.translate(escapes) if isinstance(v, str) else v for key, v in arguments.items()}
    return _changed(call, arguments=arguments)


def _filled(tool: Schema) -> Schema:
    """With the fields that the API lets a tool omit, and some templates do not."""
    function = tool.get("function", tool)
    parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    return _changed(tool, description=function.get("description") or "", parameters=parameters)


def _eased(messages: Sequence[Message]) -> list[Message]:
    """For the strictest templates: one system message at the start, and ids of nine letters and digits."""
    systems = list(takewhile(lambda message: message.get("role") in ("system", "developer"), messages))
    if len(systems) > 1:
        messages = [SYSTEM | {"content": "\n\n".join(map(text_of, systems))}, *messages[len(systems) :]]
    eased = [dict(message) for message in messages]
    for message in eased:
        if "tool_call_id" in message:
            message["tool_call_id"] = _short(message["tool_call_id"])
        if message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": _short(call.get("id"))} for call in message["tool_calls"]]
    return eased


def _short(id_: object) -> str:
    return str(id_) if re.fullmatch("[A-Za-z0-9]{9}", str(id_)) else hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]
