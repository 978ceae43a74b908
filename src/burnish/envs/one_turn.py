"""The environment that `reward=` is shorthand for."""

from collections.abc import Awaitable, Callable
from typing import Any

from burnish.chat.chat import Chat
from burnish.core.records import Task
from burnish.runtime.threads import call_user


def one_turn(reward: Callable[..., Any] | None) -> Callable[[Chat, Task], Awaitable[Any]]:
    """Ask the task's prompt and score the reply. With no reward function, scoring is left to a group reward."""

    async def play(chat: Chat, task: Task) -> Any:
        reply = await chat.ask(task["prompt"], tools=getattr(task, "tools", None) or None)
        return {} if reward is None else await call_user(reward, reply, task)

    return play
