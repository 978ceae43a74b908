"""What the policy may call: plain typed functions, and ready-made sets of tools."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from burnish.core.records import Schema
from burnish.core.references import BuiltIn


class ToolError(Exception):
    """A call that failed. The message goes back to the model as it is."""


@dataclass(frozen=True)
class Tool:
    """`run` takes the model's arguments, unchecked.

    Whatever it raises goes back to the model, except a BurnishError: that is a fault outside the policy.
    """

    schema: Schema
    run: Callable[[dict[str, Any]], Awaitable[Any]]
    timed: bool = False  # it limits its own time, so that waiting for its turn is not held against the policy

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


class Toolbox(BuiltIn):
    """A ready-made source of tools. Call it with keywords to give it arguments."""

    kind: ClassVar[str] = "tool"

    def __call__(self, **arguments: Any) -> Self:
        return self.given(arguments)

    async def tools(self) -> Sequence[Tool]:
        """Awaited on the run's event loop at each `ask`, so it must be quick after the first time."""
        raise NotImplementedError
