"""What the ready-made environments share."""

from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from burnish.chat.chat import Chat
from burnish.core.errors import BurnishError
from burnish.core.records import Task
from burnish.core.references import BuiltIn
from burnish.runtime.threads import call_user


class Environment(BuiltIn):
    kind: ClassVar[str] = "environment"

    def __call__(self, chat: Chat | None = None, task: Task | None = None, **arguments: Any) -> Any:
        """With a chat and a task, an awaitable reward. With only keywords, the environment with those arguments."""
        environment = self.given(arguments)
        if chat is None and task is None:
            return environment
        if chat is None or task is None:
            raise BurnishError(f"{self.name} takes (chat, task), or only keywords for its arguments.")
        return environment.play(chat, task)

    def tasks(self) -> list[Task] | None:
        """What to train on when the run names no tasks, if it can make its own."""
        return None

    async def play(self, chat: Chat, task: Task) -> Any:
        raise NotImplementedError


def one_turn(reward: Callable[..., Any] | None) -> Callable[[Chat, Task], Awaitable[Any]]:
    """Ask the task's prompt and score the reply. With no reward function, scoring is left to a group reward."""

    async def play(chat: Chat, task: Task) -> Any:
        reply = await chat.ask(task["prompt"], tools=getattr(task, "tools", None) or None)
        return {} if reward is None else await call_user(reward, reply, task)

    return play
