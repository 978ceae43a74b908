"""A plain typed function as a tool: a schema from its signature and docstring, and checked arguments."""

import functools
import inspect
import operator
import re
import typing
from collections.abc import Callable
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, NamedTuple, NotRequired

import docstring_parser
import typing_extensions
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo

from burnish.chat.tools import Tool, ToolError
from burnish.core.errors import BurnishError, first_line, suggestion
from burnish.core.records import Schema
from burnish.runtime.threads import Threads, call_user

EMPTY = inspect.Parameter.empty
_PLAIN = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}
_JSON = {str: "string", int: "integer", float: "number", bool: "boolean"}
_NOISE = ("title", "$defs", "definitions", "$schema", "$ref", "discriminator")
_CHECKS = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Argument(NamedTuple):
    """It is a key of the cache, so it holds nothing that may belong to one episode."""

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
    """In the form that stock chat templates index: no references, and a type and description for every property."""
    plain = _compact({"type": "object", "properties": {}} | parameters, parameters, ())
    kept = {"type": "object", "properties": plain["properties"], "required": plain.get("required", [])}
    return {"type": "function", "function": {"name": name, "description": description.strip(), "parameters": kept}}


def _inspected(function: Callable[..., Any]) -> tuple[str, str, list[inspect.Parameter]]:
    inner: Any = function
    name, doc, first, bound = None, None, tuple[Any, ...](), set[str]()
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
        hints = typing.get_type_hints(
            SimpleNamespace(__annotations__=written), getattr(body, "__globals__", {}), include_extras=True
        )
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


def _typed_dict(name: str, fields: dict[str, Any], total: bool = True) -> Any:
    return typing_extensions.TypedDict(name, fields, total=total)  # type: ignore[operator]


def _portable(kind: Any) -> Any:
    """Before Python 3.12, pydantic refuses the TypedDict of `typing`."""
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
    """For a schema that names none. As in transformers, a union's is a list."""
    values = [value for value in (*node.get("enum", ()), node.get("default")) if type(value) is not NoneType]
    kinds = [each["type"] for each in options] or [_JSON.get(type(value), "string") for value in values]
    names = list(dict.fromkeys(name for kind in kinds for name in ([kind] if isinstance(kind, str) else kind)))
    return names if names[1:] else names[0] if names else "object" if "properties" in node else "string"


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
