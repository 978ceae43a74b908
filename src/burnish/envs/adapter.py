"""The `stepped` environment adapts other people's environments: a user's class, GEM, Gymnasium and reasoning-gym."""

import contextlib
import copy
import inspect
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, ClassVar

from burnish.chat.special_tokens import any_of
from burnish.core.errors import BurnishError, first_line, need, suggestion
from burnish.core.records import Task
from burnish.core.references import resolve
from burnish.envs.game import Game, last_match
from burnish.envs.hosting import GlobalRandomState

FUNCTIONS = set("sin cos tan cot sec csc asin acos atan exp log ln sqrt pi Abs Integral".split())  # noqa: SIM905
LONGEST = 1000  # This bounds the characters in an answer that is evaluated, and the product of its exponents.
_data_sets: dict[str, Any] = {}  # Each of reasoning-gym's is made only once, because some load word lists.
SOURCES = ("make", "gem", "gymnasium", "reasoning_gym")


class Question:
    """A Question presents one entry of a reasoning-gym data set as an environment with a single step."""

    def __init__(self, questions: Any) -> None:
        self._questions = questions

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._entry = self._questions[seed % len(self._questions)]
        return self._entry["question"], {"success": False}

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, Any]]:
        answer = last_match("<answer>(.*?)</answer>", reply) or reply.strip()
        refused = any(map(_evaluates, _graders(self._questions))) and _could_run(answer)
        try:
            score = 0.0 if refused else self._questions.score_answer(answer, self._entry)
        except Exception:  # An unreadable answer is wrong, unless the grader cannot read the right answer either.
            self._questions.score_answer(self._entry["answer"], self._entry)
            score = 0.0
        return "", score, True, {"success": score >= 1}


def _graders(questions: Any) -> list[str]:
    """Return the names of the modules that may see an answer. A composite data set passes it on to its parts."""
    inner = getattr(questions, "datasets", None)
    parts = inner.values() if isinstance(inner, dict) else ()
    return [*(kind.__module__ for kind in type(questions).__mro__), *(name for x in parts for name in _graders(x))]


@cache
def _evaluates(module: str) -> bool:
    """Return whether a module of reasoning-gym hands the answer to Python's eval, directly or through SymPy."""
    source = inspect.getsource(sys.modules[module]) if module.startswith("reasoning_gym.") else ""
    return re.search(r"\beval\(answer|parse_expr\(|sympify\(", source) is not None


def _could_run(answer: str) -> bool:
    """Return whether evaluating an answer could call anything but a maths function, or make a value too large."""
    names = {name for name in re.findall(r"[^\W\d]\w*", answer) if len(name) > 1}
    if "(" in answer and (not names <= FUNCTIONS or re.search("['\"]", answer)):
        return True
    compact = re.sub(r"\s|\\", "", answer).replace("^", "**")
    repeats = "*" in compact and re.search(r"""[\[\]{},'"]""", compact)
    if repeats or len(answer) > LONGEST or re.search(r"!|<<|[\d.]e[+-]?\d{3}|\bfor\b", f"{compact} {answer}", re.I):
        return True
    # An exponent must be a short number or one letter. Brackets may be nested, so their exponents are multiplied.
    exponent = r"-?\d{1,2}(?![\d.e_])|\(-?\d{1,2}(?:/\d{1,2})?\)|[a-z](?![\w(])"
    powers = re.findall(rf"(\)?)\*\*(?:({exponent})(?!\*\*))?", compact)
    nested = (int(digits[0]) for bracket, power in powers if bracket and (digits := re.findall(r"\d+", power)))
    return not all(power for _, power in powers) or math.prod(max(power, 1) for power in nested) > LONGEST


class Stepped(Game):
    """Play any environment that has `reset` and `step`. Give one of make, gem, gymnasium and reasoning_gym."""

    name: ClassVar[str] = "stepped"

    make: Any = None
    """A class or factory, also as "file.py:Class"; or an environment to copy; or a reasoning-gym data set."""
    gem: str | None = None
    """The id of a GEM environment."""
    gymnasium: str | None = None
    """The id of a Gymnasium environment."""
    reasoning_gym: str | None = None
    """The name of a reasoning-gym data set."""
    args: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for make, gem, gymnasium or reasoning_gym."""
    actions: tuple[str, ...] = ()
    """Names for discrete actions, in order. `step` is given the number of the last one that the reply names."""
    global_random: bool | None = None
    """Whether it uses the global generators of random or NumPy. By default, the first episode's start tells."""

    def prepare(self) -> None:
        self.maker({})
        if self.gem is not None or self.gymnasium is not None:
            with GlobalRandomState(0).swapped_in(), self._explaining_errors():
                env = self.maker({})()
                self.action("", env)
                getattr(env, "close", lambda: None)()

    def tasks(self) -> list[Task]:
        if (questions := self._data_set()) is None:
            return [{"seed": seed} for seed in range(self.count)]
        with GlobalRandomState(0).swapped_in():
            seeds = {questions[seed]["question"]: seed for seed in range(min(self.count, len(questions)))}
        return [{"seed": seed, "question": question} for question, seed in seeds.items()]

    def maker(self, task: Task) -> Callable[[], Any]:
        if len(given := [name for name in SOURCES if getattr(self, name) is not None]) != 1:
            raise BurnishError(f"stepped has {' and '.join(given) or 'nothing to play'}. Give one of {SOURCES}.")
        if (questions := self._data_set()) is not None:
            return partial(Question, questions)
        arguments = _copied(self.args)
        if self.gem is not None:
            return partial(_load_gem().make, self.gem, **arguments)
        if self.gymnasium is not None:
            name = self.gymnasium
            return lambda: _observed_as_text(need("gymnasium", "games", "env.gymnasium").make(name, **arguments))
        if hasattr(self.make, "step") and not inspect.isclass(self.make):
            return lambda: _observed_as_text(copy.deepcopy(self.make))
        make = _bind_arguments(resolve("env.make", self.make), arguments, task)
        return make if inspect.iscoroutinefunction(make) else lambda: _observed_as_text(make())

    def action(self, reply: str, env: Any) -> Any:
        space = getattr(env, "action_space", None)
        kind = type(space).__name__ if type(space).__module__.startswith("gymnasium.") else None
        if kind not in (None, "Text", "Discrete"):
            raise BurnishError(f"The environment's actions are a {kind}. Wrap it so that they are Text or Discrete.")
        start, count = (int(space.start), int(space.n)) if space and kind == "Discrete" else (0, len(self.actions))
        if self.actions and len(self.actions) != count:
            raise BurnishError(f"env.actions has {len(self.actions)} names for {count} actions. Give one each.")
        if not count:
            return super().action(reply, env)
        names = [name.lower() for name in self.actions] or [str(start + number) for number in range(count)]
        chosen = (last_match(self.action_pattern or rf"(?<![\w-])({any_of(names)})(?!\w)", reply) or "").lower()
        return start + names.index(chosen) if chosen in names else None

    def _data_set(self) -> Any:
        if self.reasoning_gym is None:
            return self.make if hasattr(self.make, "score_answer") and not inspect.isclass(self.make) else None
        name, arguments = self.reasoning_gym, {"seed": 0, "size": self.count} | self.args
        with self._explaining_errors():
            key = json.dumps([name, arguments], default=repr)
            if key not in _data_sets:
                _data_sets[key] = need("reasoning_gym", "games", "env.reasoning_gym").create_dataset(name, **arguments)
        return _data_sets[key]

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except BurnishError:
            raise
        except Exception as error:
            hint = suggestion(self.gem, _load_gem().envs.registration.ENV_REGISTRY) if self.gem else ""
            raise BurnishError(
                f"{self.gem or self.gymnasium or self.reasoning_gym} cannot be made: {first_line(error)}. "
                f"Check its name and env.args.{'' if f' {self.gem}?' in hint else hint}"
            ) from error


def _copied(value: Any) -> Any:
    """Copy plain containers, so that each episode has its own. Any other object, such as a client, is shared."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, set) else value


def _bind_arguments(make: Callable[..., Any], arguments: dict[str, Any], task: Task) -> Callable[[], Any]:
    """Bind `make` to its arguments. The task goes to an unfilled first parameter, or else to one named `task`."""
    signature = inspect.signature(make)
    first = next(iter(signature.parameters.values()), None)
    unfilled = first and first.default is first.empty and first.kind <= first.POSITIONAL_OR_KEYWORD
    if first and unfilled and first.name not in arguments:
        bound = partial(make, task, **arguments)
    else:
        bound = partial(make, **arguments, **({"task": task} if "task" in signature.parameters else {}))
    try:
        signature.bind(*bound.args, **bound.keywords)
    except TypeError as error:
        raise BurnishError(f"env.make takes ({', '.join(signature.parameters)}): {error}. Check env.args.") from None
    return bound


def _load_gem() -> Any:
    """Import GEM without letting it set up the root logger, which would then print every library's messages."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        return need("gem", "games", "env.gem")
    finally:
        root.removeHandler(handler)


def _observed_as_text(env: Any) -> Any:
    """Wrap a Gymnasium environment that renders as text, to observe that text. Brackets mark a highlighted cell."""
    if getattr(env, "render_mode", None) != "ansi" or not hasattr(env, "observation_space"):
        return env

    def shown(observation: Any) -> str:
        text = observation if isinstance(observation, str) else env.render()
        return re.sub(r"\x1b\[[\d;]*m", "", re.sub(r"\x1b\[4\dm(.*?)\x1b\[0m", r"[\1]", text))

    return need("gymnasium", "games", "A rendered environment").wrappers.TransformObservation(env, shown, None)
