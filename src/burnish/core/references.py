"""This module handles settings that hold a Python object, or a reference to one such as "file.py:function"."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, ClassVar, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, JsonValue, ValidationError

from burnish.core.errors import BurnishError, first_line, suggestion
from burnish.core.plain import as_list
from burnish.core.records import Task
from burnish.core.settings import Settings

FORMS = '"file.py:function" or "package.module:function"'
_REFERENCE = re.compile(r"(?P<where>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_][\w.]*)")
_PLACEHOLDER = "<python "
PASSED_ON = ("args", "request", "command")  # A built-in hands these to someone else's code, so they may hold anything.
TASKS_FORMAT = 2  # This versions how rows become prompts and splits. A run keeps the version that it began with.
SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx", ".txt")


def _function(value: Any) -> Any:
    if not (value is None or callable(value) or isinstance(value, str)):
        raise ValueError(f"should be a function, or its name as {FORMS}")
    return value


def _part(value: Any) -> Any:
    if isinstance(value, dict) and not (callable(value.get("name")) or isinstance(value.get("name"), str)):
        raise ValueError("it has arguments, but no name. Say which function they are for")
    return value if isinstance(value, dict) else _function(value)


def _parts(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return _part(value)
    if not value or None in value:
        raise ValueError("should be a function, or a list of some")
    return list(map(_part, value))


def _storable(arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
    try:
        tomli_w.dumps(arguments)
    except TypeError:
        raise ValueError("a null cannot be stored with the run. Leave that variable out") from None
    return arguments


def name_or_function(names: Sequence[str], shorthands: Sequence[str]) -> BeforeValidator:
    """Return the validator of a setting that holds a built-in's name or a user's own function."""

    def check(value: Any) -> Any:
        is_name = isinstance(value, str) and (value in names or is_reference(value))
        if is_name or callable(value) or is_placeholder(value):
            return value
        offered = [*names, *shorthands]
        raise ValueError(
            f"there is none called {value!r:.60}.{suggestion(str(value), offered)} "
            f"Choose from {', '.join(offered)}, or name your own as {FORMS}"
        )

    return BeforeValidator(check)


Arguments = Annotated[dict[str, JsonValue], AfterValidator(_storable)]
Function = Annotated[Callable[..., Any] | str | None, BeforeValidator(_function)]
Part = Annotated[Any | None, BeforeValidator(_part)]  # a function, its name, or a table of its name and arguments
Parts = Annotated[Any | None, BeforeValidator(_parts)]


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def placeholder(value: Any) -> str:
    """Return the text that a stored config holds in place of a Python object."""
    return f"{_PLACEHOLDER}{getattr(value, '__name__', type(value).__name__)}>"


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_PLACEHOLDER)


def resolve(setting: str, value: Callable[..., Any] | str) -> Callable[..., Any]:
    """Return the function that a setting holds, importing it if the setting is a reference."""
    if not isinstance(value, str):
        return value
    match = _REFERENCE.fullmatch(value)
    if match is None:
        raise BurnishError(f'{setting}: there is no function called "{value}". Name one as {FORMS}.')
    found: Any = _import(setting, match["where"])
    for name in match["name"].split("."):
        if not hasattr(found, name):
            offered = [key for key in dir(found) if not key.startswith("_") and callable(getattr(found, key))]
            hint = suggestion(name, offered) or f" It has: {', '.join(offered[:8]) or 'no functions'}."
            raise BurnishError(f"{setting}: {match['where']} has no function {name}.{hint}")
        found = getattr(found, name)
    if not callable(found):
        raise BurnishError(f"{setting}: {value} is not a function. Name one as {FORMS}.")
    return found


def _import(setting: str, where: str) -> ModuleType:
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise BurnishError(f"{setting}: the file {where} does not exist. Check the path.")
    # As `python file.py` and `python -m` do, so that the user's module finds its neighbours.
    folder = str(Path(where).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(Path(where).resolve()) if is_file else importlib.import_module(where)
    except BurnishError:  # This is a missing extra, and its message already names the fix.
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        raise BurnishError(
            f"{setting}: {where} cannot be imported{f' (line {lines[0]})' if lines else ''}: "
            f"{type(error).__name__}: {first_line(error)}. Check the name, and that Python can run it."
        ) from error


def _import_file(path: Path) -> ModuleType:
    """Import a file once for each version of its text, so that two settings that name it share its state."""
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class BuiltIn(Settings):
    """A BuiltIn is a ready-made reward, tool or environment. A run stores its name, and its fields as its arguments."""

    kind: ClassVar[str]
    name: ClassVar[str]

    def given(self, arguments: dict[str, Any]) -> Self:
        """Return a copy with these arguments validated and set."""
        fields = type(self).model_fields
        for name in arguments.keys() - fields.keys():
            hint = suggestion(name, fields) or f" It has: {', '.join(fields) or 'none'}."
            raise BurnishError(f"The {self.kind} {self.name} has no argument {name}.{hint}")
        try:
            return type(self)(**self.arguments() | arguments) if arguments else self
        except ValidationError as error:  # Pydantic's own message could show an API key.
            mistake = error.errors()[0]
            reason = mistake["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise BurnishError(f"{'.'.join(map(str, [self.name, *mistake['loc'][:1]]))}: {reason}.") from None

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}

    def prepare(self) -> None:
        """Raise an error before the run starts if this built-in could never work."""

    def survey(self, tasks: Iterable[Task]) -> Mapping[str, Any]:
        """Return what only a whole source of tasks shows, such as how a column writes its numbers.

        This is called before the run starts. Each task of the source has the result in its `notes`, from `check` on.
        """
        return {}

    def check(self, task: Task) -> None:
        """Raise BadTask before the run starts if this built-in cannot use the task."""


def is_built_in(part: Any) -> bool:
    """Return whether a setting holds a BuiltIn, or a plain name that can only refer to a BuiltIn."""
    target = part["name"] if isinstance(part, dict) else part
    is_name = isinstance(target, str) and not (is_reference(target) or is_placeholder(target))
    return is_name or isinstance(target, BuiltIn)


def suffix_of(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def may_be_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and suffix_of(value) in SUFFIXES)


def names_file(value: Any) -> bool:
    """Return whether a value names a data file and is not a prompt. Both are strings in a list of tasks."""
    is_text = isinstance(value, str) and len(value.split()) > 1
    return may_be_file(value) and (not is_text or os.path.exists(value))  # noqa: PTH110 (a Path may be too long)


def is_data_set(value: Any) -> bool:
    """Return whether a value is a `datasets` data set or a dict of its splits, without importing that package."""
    splits = list(value.values()) if isinstance(value, Mapping) else [value]
    return bool(splits) and all(hasattr(split, "features") and hasattr(split, "iter") for split in splits)


def _tasks(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str) or callable(value) or is_data_set(value):
        return value
    if (rows := as_list(value)) is None:
        raise ValueError("should be a file, a folder, a hub data set or a list of tasks")
    return tuple(map(os.fspath, rows)) if rows and all(map(names_file, rows)) else rows


TaskSource = Annotated[Any | None, BeforeValidator(_tasks)]


def bind(setting: str, part: Any, parameters: str) -> Callable[..., Any]:
    """Return a user's function with the arguments that its table gives it, once its signature has been checked."""
    target, arguments = target_and_arguments(part)
    function = resolve(setting, target)
    check_signature(setting, function, parameters, arguments)
    return partial(function, **arguments) if arguments else function


def check_signature(
    setting: str, function: Callable[..., Any], parameters: str, keywords: Collection[str] = (), optional: str = ""
) -> None:
    """Refuse a function that cannot be called with these `parameters`, such as "reply, task", and `keywords`."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # some built-ins have none
        return
    try:
        signature.bind(*parameters.split(", "), **dict.fromkeys({*keywords, *signature.parameters.keys() & {optional}}))
    except TypeError:
        name = getattr(function, "__name__", "the function")
        wanted, section = ", ".join([parameters, *keywords]), setting.partition(".")[0]
        more = f" Its own arguments come from {section}.args." if section in ("loss", "advantage") else ""
        shown = ", ".join(signature.parameters)  # without their defaults, one of which may be a key
        raise BurnishError(f"{setting}: {name} takes ({shown}). Make it take ({wanted}).{more}") from None


def target_and_arguments(part: Any) -> tuple[Any, dict[str, Any]]:
    """Split a setting, which may be a table, into what it names and the arguments that it gives."""
    if not isinstance(part, dict):
        return part, {}
    return part["name"], {key: value for key, value in part.items() if key not in ("name", "label")}
