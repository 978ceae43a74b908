"""This module makes tools from plain typed functions, and runs the tool calls in a reply."""

import asyncio
import functools
import inspect
import json
import logging
import math
import operator
import re
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, ClassVar, NamedTuple, NotRequired, Self

import docstring_parser
import typing_extensions
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from burnish.chat.context import EpisodeContext
from burnish.chat.settings import ChatSettings
from burnish.core.errors import BurnishError, first_line, first_of, suggestion
from burnish.core.images import BadPicture, as_picture, is_image, source_of
from burnish.core.messages import IMAGE_TYPES, Content, is_image_part, joined, parts_of
from burnish.core.plain import as_json
from burnish.core.records import Message, Schema
from burnish.core.references import BuiltIn
from burnish.runtime.jobs import time_limit
from burnish.runtime.main_thread import ENDS_THE_RUN
from burnish.runtime.threads import Threads, call_user

EMPTY = inspect.Parameter.empty
_PLAIN = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}
_JSON = {str: "string", int: "integer", float: "number", bool: "boolean"}
_NOISE = ("title", "$defs", "definitions", "$schema", "$ref", "discriminator")
_CHECKS = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
log = logging.getLogger("burnish")
NO_CALLS_LEFT = "No tool calls are left. Answer now."


class ToolError(Exception):
    """A ToolError reports a failed tool call. Its message goes back to the model unchanged."""


@dataclass(frozen=True)
class Tool:
    """A Tool is a schema that the model sees, and a function `run` that takes the model's arguments unchecked.

    Whatever `run` raises goes back to the model, except a BurnishError: that is a fault outside the policy.
    """

    schema: Schema
    run: Callable[[dict[str, Any]], Awaitable[Any]]
    timed: bool = False  # it limits its own time, so that waiting for its turn is not held against the policy

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


class Toolbox(BuiltIn):
    """A Toolbox is a built-in source of tools. Call it with keywords to give it arguments."""

    kind: ClassVar[str] = "tool"

    def __call__(self, **arguments: Any) -> Self:
        return self.given(arguments)

    async def tools(self) -> Sequence[Tool]:
        """Return the tools. This runs on the event loop at each `ask`, so it must be quick after the first time."""
        raise NotImplementedError


class _Argument(NamedTuple):
    """An _Argument describes a tool's parameter. It is a cache key, so it holds nothing that belongs to one episode."""

    name: str
    annotation: Any
    default: Any  # EMPTY if there is none; None if it cannot be shown
    text: str  # Literal["a", "b"] equals Literal["b", "a"], and 1 equals True, but the prompt differs


def as_tool(function: Callable[..., Any], threads: Threads | None = None) -> Tool:
    """Make a tool of a function, a method, a partial or a callable object.

    What a partial has bound is hidden from the model. A plain function runs in `threads`, or on the calling thread.
    """
    name, doc, parameters = _inspected(function)
    arguments = tuple(map(_argument, parameters))
    try:
        hash(arguments)
        describe: Callable[..., tuple[Schema, TypeAdapter[Any]]] = _described
    except TypeError:
        describe = _described.__wrapped__
    schema, adapter = describe(name, doc, arguments)

    async def run(given: dict[str, Any]) -> Any:
        try:
            values = adapter.validate_python(given)
        except ValidationError as error:
            raise ToolError(_complaint(name, [each.name for each in parameters], error)) from None
        first = [values.pop(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_ONLY]
        return await call_user(functools.partial(function, *first, **values), threads=threads)

    return Tool(schema, run)


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> Schema:
    """Return a schema as stock chat templates expect it: no references, and each property typed and described."""
    plain = _compact({"type": "object", "properties": {}} | parameters, parameters, ())
    kept = {"type": "object", "properties": plain["properties"], "required": plain.get("required", [])}
    return {"type": "function", "function": {"name": name, "description": description.strip(), "parameters": kept}}


def _inspected(function: Callable[..., Any]) -> tuple[str, str, list[inspect.Parameter]]:
    inner: Any = function
    name = doc = None
    first, bound = tuple[Any, ...](), set[str]()  # the positional arguments and the keywords that partials have bound
    while isinstance(inner, functools.partial):
        name, doc = name or vars(inner).get("__name__"), doc or vars(inner).get("__doc__")
        inner, first, bound = inner.func, inner.args + first, bound | set(inner.keywords)
    name = name or getattr(inner, "__name__", type(inner).__name__)
    if not callable(inner):
        raise BurnishError(f"A tool should be a function, not {inner!r:.60}.")
    if not re.fullmatch(r"[\w.-]+", name):
        raise BurnishError(f"The model calls a tool by its name, and {name} is not one. Define the tool with def.")
    body = inspect.unwrap(inner if hasattr(inner, "__name__") else type(inner).__call__)
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise BurnishError(f"The tool {name} is a generator. Make it return its whole result.")
    try:
        signature = inspect.signature(functools.partial(inner, *first) if first else inner)
        parameters = [each for each in signature.parameters.values() if each.name not in bound]
        written = {each.name: each.annotation for each in parameters if each.annotation is not EMPTY}
        namespace = getattr(body, "__globals__", {})
        hints = typing.get_type_hints(SimpleNamespace(__annotations__=written), namespace, include_extras=True)
    except (NameError, SyntaxError, TypeError, ValueError) as error:
        raise BurnishError(
            f"The signature of the tool {name} cannot be read: {first_line(error)}. "
            "Define it with def, and its types at the top level of its module."
        ) from error
    for each in parameters:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise BurnishError(f"The tool {name} takes {each}, which no schema can show. Name each of its arguments.")
    own = getattr(body, "__doc__", None) if not hasattr(inner, "__name__") else None
    parameters = [each.replace(annotation=hints.get(each.name, EMPTY)) for each in parameters]
    return name, doc or own or inspect.getdoc(inner) or "", parameters


def _argument(parameter: inspect.Parameter) -> _Argument:
    default = parameter.default
    if not (default is EMPTY or type(default) in _JSON or isinstance(default, FieldInfo)):
        default = None
    return _Argument(parameter.name, parameter.annotation, default, repr((parameter.annotation, default)))


@functools.lru_cache(maxsize=256)
def _described(name: str, doc: str, arguments: tuple[_Argument, ...]) -> tuple[Schema, TypeAdapter[Any]]:
    parsed = docstring_parser.parse(doc)
    notes = {note.arg_name: note for note in parsed.params}
    try:
        fields = {each.name: _field(each, notes.get(each.name)) for each in arguments}
        adapter: TypeAdapter[Any] = TypeAdapter(with_config(_CHECKS)(_typed_dict(name, fields)))
        parameters = adapter.json_schema()
    except (PydanticUserError, NameError, RecursionError) as error:
        raise BurnishError(
            f"The tool {name} has an argument that a model cannot write as JSON ({first_line(error).split('. ')[0]}). "
            "Give it a plain type, or bind it with functools.partial."
        ) from error
    return tool_schema(name, parsed.description or "", parameters), adapter


def _field(argument: _Argument, note: docstring_parser.DocstringParam | None) -> Any:
    kind, default = argument.annotation, argument.default
    if kind is EMPTY:
        kind = _PLAIN.get(note.type_name or "", Any) if note else Any
    kind = _portable(kind)
    if note and note.description:
        kind = Annotated[kind, Field(description=" ".join(note.description.split()))]
    if isinstance(default, FieldInfo):
        return Annotated[kind, default]
    if default is None:
        return NotRequired[kind]
    return kind if default is EMPTY else Annotated[kind, Field(default=default)]


def _typed_dict(name: str, fields: dict[str, Any]) -> Any:
    return typing_extensions.TypedDict(name, fields)  # type: ignore[operator]


def _portable(kind: Any) -> Any:
    """Replace each `typing.TypedDict` in a type, since pydantic refuses that class before Python 3.12."""
    if typing.is_typeddict(kind):
        hints = typing.get_type_hints(kind, include_extras=True)
        fields = {name: _portable(hint) for name, hint in hints.items()}
        optional = {name: NotRequired[fields[name]] for name in kind.__optional_keys__}
        return _typed_dict(kind.__name__, fields | optional)
    inner = tuple(map(_portable, typing.get_args(kind)))
    if inner == typing.get_args(kind):
        return kind
    origin = typing.get_origin(kind)
    return functools.reduce(operator.or_, inner) if origin is UnionType else origin[inner if inner[1:] else inner[0]]


def _compact(node: Any, root: dict[str, Any], within: tuple[str, ...]) -> dict[str, Any]:
    node = dict(node) if isinstance(node, dict) else {}
    if isinstance(reference := node.pop("$ref", None), str):
        target: Any = {"type": "object"}
        if reference not in within:
            target = functools.reduce(lambda at, key: at.get(key, {}), reference.split("/")[1:], root)
        return _compact(target | node, root, (*within, reference))
    options = [each for key in ("anyOf", "oneOf") for each in node.pop(key, ()) if each != {"type": "null"}]
    options = [_compact(each, root, within) for each in options]
    if "const" in node:
        node["enum"] = [node.pop("const")]
    plain = {key: value for key, value in node.items() if key not in _NOISE and value is not None}
    if isinstance(node.get("properties"), dict):
        plain["properties"] = {name: _compact(each, root, within) for name, each in node["properties"].items()}
        for each in plain["properties"].values():
            each.setdefault("description", "")
    if node.get("type") == "array":
        plain["items"] = _compact(node.get("items") or {"anyOf": plain.pop("prefixItems", [])}, root, within)
    if isinstance(extra := plain.pop("additionalProperties", None), dict):
        plain["additionalProperties"] = _compact(extra, root, within)
    if options and all(each == options[0] for each in options):
        return options[0] | plain
    if any(each.keys() != {"type"} for each in options):
        plain["anyOf"] = options
    return {"type": _type(plain, options)} | plain


def _type(node: dict[str, Any], options: list[dict[str, Any]]) -> str | list[str]:
    """Infer the type of a schema that names none. As in transformers, the type of a union is a list."""
    values = [value for value in (*node.get("enum", ()), node.get("default")) if type(value) is not NoneType]
    kinds = [each["type"] for each in options] or [_JSON.get(type(value), "string") for value in values]
    names = list(dict.fromkeys(name for kind in kinds for name in ([kind] if isinstance(kind, str) else kind)))
    if not names:
        return "object" if "properties" in node else "string"
    return names if len(names) > 1 else names[0]


def _complaint(name: str, names: list[str], error: ValidationError) -> str:
    mistakes = []
    for mistake in error.errors()[:5]:
        where = ".".join(map(str, mistake["loc"]))[:60] or "the arguments"
        if mistake["type"] == "missing":
            mistakes.append(f"{where} is missing.")
        elif mistake["type"] == "extra_forbidden":
            mistakes.append(f"There is no argument {where}.{suggestion(where, names)}")
        else:
            mistakes.append(f"{where}: {mistake['msg']}; got {mistake['input']!r:.60}.")
    return f"Bad arguments for {name}({', '.join(names)}). {' '.join(mistakes)}"


async def gather_tools(given: Sequence[Any]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for each in given:
        if not (isinstance(each, Tool) or callable(each)):
            raise BurnishError(f"A tool is {each!r:.60}. Give functions, or only schemas to run the calls yourself.")
        if callable(each) and not isinstance(each, Toolbox):
            each = as_tool(each)
        for tool in await each.tools() if isinstance(each, Toolbox) else [each]:
            if tools.setdefault(tool.name, tool) is not tool:
                raise BurnishError(f"Two tools are called {tool.name}. Rename one.")
    return tools


async def run_calls(
    context: EpisodeContext, tools: Mapping[str, Tool], calls: Sequence[dict[str, Any]], malformed: Sequence[str]
) -> list[Message]:
    """Run a reply's tool calls concurrently, and return the messages that answer them."""
    left = context.tool_uses_left
    context.tool_uses += len(calls) + len(malformed)
    context.count(tool_errors=0, tool_successes=0)
    try:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(_result(context, tools, call["function"])) for call in calls[:left]]
    except BaseExceptionGroup as errors:
        raise first_of(errors) from None
    results = [task.result() for task in running] + ["Error: this call was not run."] * len(calls[left:])
    messages = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
        for call, result in zip(calls, results, strict=True)
    ]
    if malformed:  # there is no call for a tool's message to answer
        messages.append({"role": "user", "content": "\n".join(f"Error: {text}" for text in dict.fromkeys(malformed))})
    if not context.tool_uses_left:
        messages[-1]["content"] = joined(messages[-1]["content"], f"\n{NO_CALLS_LEFT}")
    return messages


async def _result(context: EpisodeContext, tools: Mapping[str, Tool], function: Mapping[str, Any]) -> Content:
    settings, name = context.rollout_context.chat, function["name"]
    tool = tools.get(name)
    seconds = min(math.inf if tool is None or tool.timed else settings.tool_seconds, context.limits.seconds_left)
    try:
        async with time_limit(None if seconds == math.inf else seconds) as timer:
            if tool is None:
                raise ToolError(f"there is no tool {name}.{suggestion(name, tools)} The tools are: {', '.join(tools)}.")
            result = await tool.run(function["arguments"])
            parts = _as_parts(result, sees=context.rollout_context.renderer.processor is not None)
        context.count(tool_successes=1)
    except ENDS_THE_RUN as error:
        context.fatal = error  # The run ends even if the environment catches the error.
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, BurnishError) and not isinstance(error, BadPicture):  # The model may cause a BadPicture.
            raise
        cause = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        parts = [f"Error: {f'{name} ran out of time.' if timer.expired() else cause}"]
        if not (isinstance(error, ToolError) or timer.expired() or name in context.rollout_context.failed_tools):
            context.rollout_context.failed_tools.add(name)
            warning = "The tool %s failed, and the model is told so. Later failures are only counted:"
            log.warning(warning, name, exc_info=True)
        context.count(tool_errors=1)
    most = max(settings.max_result_chars // max(sum(isinstance(part, str) for part in parts), 1), 2)
    return joined([_shortened(part, most) if isinstance(part, str) else part for part in parts])


def _as_parts(result: Any, sees: bool) -> list[Any]:
    """Split a tool's result into texts and pictures. Bytes, paths and arrays are pictures only inside an image part."""

    def shows(part: Any) -> bool:
        return is_image(source_of(part) if is_image_part(part) else None) or (sees and _kind(part) in IMAGE_TYPES)

    def text(part: Any) -> str:
        return part["text"] if _kind(part) == "text" else _as_text(part)

    if not any(map(shows, parts := parts_of(result))):
        return [_as_text(result)]
    if not sees:
        return ["".join("[image]" if shows(part) else text(part) for part in parts)]
    return [as_picture(part) if shows(part) else text(part) for part in parts]


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _shortened(text: str, most: int) -> str:
    half, over = most // 2, len(text) - most
    return text if over <= 0 else f"{text[:half]}\n[{over} characters left out]\n{text[half + over :]}"


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return str(result)
    plain = to_jsonable_python(result, fallback=as_json, bytes_mode="base64")
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def tool_reward(counts: Mapping[str, int], settings: ChatSettings) -> float:
    """Return an episode's reward for tool use. If an agent runs its own calls, only their number is known."""
    successes, errors = counts.get("tool_successes", 0), counts.get("tool_errors", 0)
    made = successes + errors if "tool_errors" in counts else min(counts.get("tool_calls", 0), settings.max_tool_calls)
    uses = {"call": made, "success": successes, "error": errors + counts.get("malformed_calls", 0)}
    return sum(rate * uses[name] for name, rate in settings.tool_rewards.items())
