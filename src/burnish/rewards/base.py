"""This module has the base class of the built-in rewards, and the functions with which they read a task."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from burnish.chat.messages import Reply, as_reply
from burnish.core.errors import BadTask, BurnishError
from burnish.core.records import Episode, Task, text_of
from burnish.core.references import BuiltIn
from burnish.data.names import ANSWERS, PROMPTS, column


class Reward(BuiltIn):
    """A Reward scores a reply, or compares a group's episodes. It raises only for a fault that is not the policy's."""

    kind: ClassVar[str] = "reward"

    def __call__(self, reply: Any = None, task: Task | None = None, **arguments: Any) -> Any:
        """Return an awaitable score for a reply and a task. Given only keywords, return a reward with those set."""
        reward = self.given(arguments)
        if reply is None and task is None:
            return reward
        if task is None:
            raise BurnishError(f"{self.name} takes (reply, task), or only keywords for its arguments.")
        return reward.compare(reply, task) if isinstance(reply, list) else reward.score(as_reply(reply), task)

    async def score(self, reply: Reply, task: Task) -> float | None:
        raise NotImplementedError

    async def compare(self, episodes: Sequence[Episode], task: Task) -> Sequence[float | None]:
        raise BurnishError(f"{self.name} scores one reply at a time. Set it as reward, and not as group_reward.")


def answer_of(task: Task, reward: str) -> Any:
    """Return the task's answer. If it has none, raise BadTask with the name of the `reward` that needs it."""
    if (answer := column(task, *ANSWERS)) is None:
        raise BadTask(
            f"this row has no answer, which the {reward} reward needs (its fields: {', '.join(map(str, task)):.150}). "
            'Give it an "answer", or name the column in data.columns.answer.'
        )
    return answer


def notes_of(task: Task) -> Mapping[str, Any]:
    """Return what `survey` found in the task's source. A task that is passed straight to a reward has no notes."""
    return getattr(task, "notes", {})


def messages_of(task: Task) -> list[dict[str, Any]]:
    prompt = column(task, *PROMPTS) or ""
    return list(prompt) if isinstance(prompt, list | tuple) else [{"role": "user", "content": str(prompt)}]


def question_of(task: Task) -> str:
    """Return the text of the last user message in the task's prompt."""
    return next((text_of(message) for message in reversed(messages_of(task)) if message.get("role") == "user"), "")
