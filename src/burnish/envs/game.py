"""Game plays an environment that has `reset` and `step`: it shows observations, reads actions and records rewards."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from numbers import Real
from statistics import fmean
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from burnish.chat.chat import Chat, context_of
from burnish.core.errors import BadTask, BurnishError
from burnish.core.images import Picture, as_picture, is_frame, is_image
from burnish.core.messages import Content, joined, parts_of
from burnish.core.records import Message, Task
from burnish.envs.base import Environment
from burnish.envs.hosting import CallLimits, Host

Mode = Literal["mean", "sum", "min", "max", "first", "last"]
MODES: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "sum": sum, "min": min, "max": max}
MODES |= {"first": lambda values: values[0], "last": lambda values: values[-1]}
GEM_TERMINAL = "<\uff5cTERMINAL_STATE\uff5c>"
UNREADABLE = "That reply holds no valid action."


class Game(Environment):
    """A Game is an environment with `reset` and `step`. An episode's reward is the sum of its steps' rewards."""

    count: int = Field(default=1000, ge=1)
    """The most tasks that the environment makes, when the run names none."""
    instruction: str | None = None
    """The instructions that the model is shown, in place of the environment's own."""
    examples: tuple[tuple[str, str], ...] = ()
    """Pairs of an observation and a reply, shown as turns before the episode's own. They are not trained on."""
    window: int | None = Field(default=None, ge=0)
    """Show only this many earlier steps. If it is unset, the model sees the whole episode."""
    max_turns: int = Field(default=100, ge=1)
    """The most replies in an episode."""
    action_pattern: str | None = None
    """A regular expression. The action is the last group of its last match, anywhere in the reply."""
    format_penalty: float = Field(default=0.0, ge=0)
    """The penalty for a reply with no action. Such a reply also uses a turn."""
    aggregate: dict[str, Mode] = {}  # noqa: RUF012 (pydantic copies it)
    """How a number in the steps' info becomes the episode's: mean, sum, min, max, first, or last (the default)."""
    concurrency: int | None = Field(default=None, ge=1)
    """The most constructions, resets and steps at once."""
    max_call_seconds: float | None = Field(default=600.0, gt=0)
    """The time limit of each construction, reset and step."""

    @field_validator("action_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        return pattern

    def maker(self, task: Task) -> Callable[[], Any]:
        """Return a function, sync or async, that builds the environment for a task."""
        raise NotImplementedError

    def action(self, reply: str, env: Any) -> Any:
        """Return the action that `step` is given for a reply, or None if the reply holds no action."""
        return reply if self.action_pattern is None else last_match(self.action_pattern, reply)

    def check(self, task: Task) -> None:
        seed_of(task, 0)

    async def play(self, chat: Chat, task: Task) -> float:
        seed = seed_of(task, chat.seed)
        settings = tuple((name, value if isinstance(value, Hashable) else repr(value)) for name, value in self)
        global_random = getattr(self, "global_random", False)
        limits = _limits((self.name, settings), self.concurrency, self.max_call_seconds, global_random)
        context = context_of(chat)
        host = Host(limits, seed, context.limits.queueing, spares=context.rollout_context.rollout.spares > 0)
        try:
            async with host.starting():
                await host.build(self.maker(task))
                first = await host.call("reset", _reset(host.env, seed))
            return await self._take_turns(chat, host, first)
        finally:
            await host.close()

    async def _take_turns(self, chat: Chat, host: Host, first: Any) -> float:
        paired = isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping)
        observation, info = first if paired else (first, dict[str, Any]())
        observe = partial(_observe, host, context_of(chat).rollout_context.renderer.processor is not None)
        view, rules = await observe(observation, info), info.get("env_instruction", "")
        if not rules and any(kind.__module__ == "gem.core" for kind in type(host.env).__mro__):
            view, rules = replace(view, observation=""), view.observation  # GEM's rules are its first observation.
        rules = str(rules) if self.instruction is None else self.instruction
        transcript = Transcript(chat, rules, self.examples, self.window)
        metrics, total, done = InfoMetrics(self.aggregate, info), 0.0, False
        last, reward, state = None, 0.0, ""
        try:
            while not done and len(transcript.turns) < self.max_turns:
                reply = await transcript.ask(view)
                if reply.truncated and not reply.tokens:  # The episode has reached a limit.
                    # Its remaining turns count as wasted, or long replies would be a way round each step's cost.
                    lost = self.format_penalty * (self.max_turns - len(transcript.turns) + 1)
                    total -= lost
                    if last is not None:
                        last.score(reward - lost, state)
                    break
                action, state = self.action(reply.text, host.env), view.state
                if action is None:
                    reward, info = -self.format_penalty, {}
                    view = replace(view, notice="" if self.window == 0 else UNREADABLE)
                else:
                    seen, reward, done, info = _unpack_step(await host.call("step", partial(host.env.step, action)))
                    view = await observe(seen, info)
                reply.score(reward, state)
                total, last = total + reward, reply
                metrics.add(info, action is not None)
        finally:
            transcript.end(joined(view.pictures, view.observation) if done else "")
        chat.log(**metrics.aggregate() | {"ended": done})
        return total


@lru_cache(maxsize=256)
def _limits(_environment: Hashable, concurrency: int | None, seconds: float | None, random: bool | None) -> CallLimits:
    """Return an environment's shared limits. They are cached by value, as a user may remake it in each episode."""
    return CallLimits(concurrency, seconds, random)


def seed_of(task: Task, default: int) -> int:
    if (seed := task.get("seed")) is None or seed == "":
        return default
    if not re.fullmatch(r"[0-9]+(\.0*)?", text := str(seed).strip()) or (seed := int(text.partition(".")[0])) >= 2**32:
        raise BadTask(f"its seed is {task['seed']!r:.40}. Make it a whole number from 0 to 2**32 - 1, or leave it out.")
    return seed


def last_match(pattern: str, reply: str) -> str | None:
    if not (matches := list(re.finditer(pattern, reply, re.IGNORECASE | re.DOTALL))):
        return None
    return next((group for group in reversed(matches[-1].groups()) if group is not None), matches[-1][0]).strip()


@dataclass(frozen=True)
class View:
    """A View is what the environment shows in one turn. Its prefix and suffix apply only to that turn."""

    observation: str
    prefix: str = ""
    suffix: str = ""
    notice: str = ""
    pictures: tuple[Picture, ...] = ()  # These are the observation's images, which come before its text.

    @property
    def state(self) -> str:
        return _joined(self.prefix, *(picture.digest for picture in self.pictures), self.observation, self.suffix)

    def content(self, rules: str) -> Content:
        before, after = _joined(rules, self.notice, self.prefix), _joined(self.observation, self.suffix)
        if self.pictures:
            return joined(before, joined(self.pictures, after), between="\n\n")
        return _joined(rules, _joined(self.notice, self.prefix, self.observation, self.suffix))


async def _observe(host: Host, has_vision: bool, observation: Any, info: Mapping[str, Any]) -> View:
    images, text = _images_and_text(observation, has_vision)
    if has_vision and getattr(host.env, "render_mode", None) == "rgb_array":
        text = text if images or isinstance(observation, str) else ""  # Numbers would give the picture away.
        images = [await host.call("render", host.env.render)]
    prefix, suffix = str(info.get("prefix") or ""), str(info.get("suffix") or "")
    return View(text, prefix, suffix, pictures=tuple(map(as_picture, images)))


def _images_and_text(observation: Any, has_vision: bool) -> tuple[list[Any], str]:
    """Split an observation into images and text. Without vision, an array among other items is shown as numbers."""
    if isinstance(observation, np.ndarray) and observation.ndim > 2:
        return list(observation) if observation.ndim > 3 else [observation], ""
    named = isinstance(observation, Mapping)
    images, lines = [], []
    for name, item in observation.items() if named else enumerate(parts_of(observation)):
        if is_image(item) or (has_vision and is_frame(item)):
            images.append(item)
        else:
            lines.append(f"{name}: {item}" if named else str(item))
    return images, "\n".join(lines) if images or observation is None else str(observation).removesuffix(GEM_TERMINAL)


class Transcript:
    """A Transcript holds an episode's turns. The model may see only a window of them, but all are recorded."""

    def __init__(self, chat: Chat, rules: str, examples: Sequence[tuple[str, str]], window: int | None) -> None:
        self._chat, self._rules, self._window, self._before = chat, rules, window, list(chat.messages)
        self.turns: list[tuple[View, list[Message]]] = []
        if examples:
            shown = [(View(seen), [{"role": "assistant", "content": said}]) for seen, said in examples]
            self._before, self._rules = self._messages(shown), ""
            chat.messages = list(self._before)

    async def ask(self, view: View) -> Any:
        chat, rules = self._chat, "" if self.turns else self._rules
        if self._window is not None:
            recent = self.turns[max(len(self.turns) - self._window, 0) :]
            chat.messages = self._messages([(replace(seen, prefix="", suffix=""), said) for seen, said in recent])
            rules = "" if recent else self._rules
        asked = len(chat.messages) + 1
        reply = await chat.ask(view.content(rules))
        self.turns.append((view, chat.messages[asked:]))
        return reply

    def end(self, last_observation: Content) -> None:
        self._chat.messages = self._messages(self.turns)
        if last_observation:
            self._chat.messages.append({"role": "user", "content": last_observation})

    def _messages(self, turns: list[tuple[View, list[Message]]]) -> list[Message]:
        messages = list(self._before)
        for number, (view, said) in enumerate(turns):
            messages += [{"role": "user", "content": view.content("" if number else self._rules)}, *said]
        return messages


class InfoMetrics:
    """InfoMetrics aggregates the numbers in the steps' info. A number from `reset` stands if no step reports it."""

    def __init__(self, modes: Mapping[str, str], first: Mapping[str, Any]) -> None:
        self._chosen, self._offered, self._defaults = modes, dict[str, str](), _numbers(first)
        self._numbers: dict[str, list[float]] = defaultdict(list)
        self._parsed: list[bool] = []

    def add(self, info: Mapping[str, Any], parsed: bool) -> None:
        self._parsed.append(parsed)
        self._offered |= info.get("metrics_agg_mode") or {}
        for name, value in _numbers(info).items():
            self._numbers[name].append(value)

    def aggregate(self) -> dict[str, float]:
        metrics = {"parsed": fmean(self._parsed or [0])} | self._defaults
        for name, values in self._numbers.items():
            if (mode := self._chosen.get(name) or self._offered.get(name, "last")) not in MODES:
                raise BurnishError(f"metrics_agg_mode gives {name} the mode {mode!r}. Choose from {', '.join(MODES)}.")
            metrics[name] = MODES[mode](values)
        return metrics


def _numbers(info: Mapping[str, Any]) -> dict[str, float]:
    values = {**info, **(info["metrics"] if isinstance(info.get("metrics"), Mapping) else {})}
    return {str(name): float(value) for name, value in values.items() if isinstance(value, Real | np.bool_)}


def _reset(env: Any, seed: int) -> Callable[[], Any]:
    if missing := [name for name in ("reset", "step") if not callable(getattr(env, name, None))]:
        raise BurnishError(f"env.make gave a {type(env).__name__}, which has no {missing[0]} method. Give it one.")
    parameters = inspect.signature(env.reset).parameters
    seeded = "seed" in parameters or any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return partial(env.reset, seed=seed) if seeded else env.reset


def _unpack_step(returned: Any) -> tuple[Any, float, bool, Mapping[str, Any]]:
    reward: Any
    match returned:
        case (observation, reward, done, Mapping() as info):
            pass
        case (observation, reward, terminated, truncated, Mapping() as info):
            done = terminated or truncated
        case (observation, reward, done):
            info = {}
        case _:
            reward = None
    if not hasattr(reward, "__float__"):
        raise BurnishError(
            f"The environment's step returned {returned!r:.80}. "
            "Return (observation, reward, terminated, truncated, info), with a number and a dict."
        )
    return observation, float(reward), bool(done), info


def _joined(*parts: str) -> str:
    return "\n\n".join(part.strip("\n") for part in parts if part)
