"""What the ready-made rewards, tools and environments share."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from burnish.core.errors import BurnishError, suggestion
from burnish.core.records import Task
from burnish.core.references import is_placeholder, is_reference
from burnish.core.settings import Settings

PASSED_ON = ("args", "request", "command")  # A built-in hands these to someone else's code, so they may hold anything.


class BuiltIn(Settings):
    """Its fields are its arguments, so a run can store it as a name and a table."""

    kind: ClassVar[str]
    name: ClassVar[str]

    def given(self, arguments: dict[str, Any]) -> Self:
        fields = type(self).model_fields
        for name in arguments.keys() - fields.keys():
            hint = suggestion(name, fields) or f" It has: {', '.join(fields) or 'none'}."
            raise BurnishError(f"The {self.kind} {self.name} has no argument {name}.{hint}")
        try:
            return type(self)(**self.arguments() | arguments) if arguments else self
        except ValidationError as error:  # whose own message would show a key
            mistake = error.errors()[0]
            reason = mistake["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise BurnishError(f"{'.'.join(map(str, [self.name, *mistake['loc'][:1]]))}: {reason}.") from None

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}

    def prepare(self) -> None:
        """Before a run: fail now if it could never work."""

    def survey(self, tasks: Iterable[Task]) -> Mapping[str, Any]:
        """Before a run: return what only a whole source of tasks shows, such as how a column writes its numbers.

        Each task of that source then has the result in its `notes`, from `check` on.
        """
        return {}

    def check(self, task: Task) -> None:
        """Before a run: raise BadTask if it could do nothing with this task."""


def is_built_in(part: Any) -> bool:
    """Whether a setting holds one, or a name that can only be meant as one's."""
    target = part["name"] if isinstance(part, dict) else part
    is_name = isinstance(target, str) and not (is_reference(target) or is_placeholder(target))
    return is_name or isinstance(target, BuiltIn)
