"""This module has what the grid games share: maps as text, the four moves, and tasks that are distinct puzzles."""

import itertools
import random
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any, ClassVar

from burnish.core.errors import BadTask, BurnishError
from burnish.core.records import Task
from burnish.envs.game import Game, last_match

Cell = complex  # A cell is column + row * 1j, so that making a move is an addition.
MOVES = {"up": -1j, "down": 1j, "left": -1 + 0j, "right": 1 + 0j}
ANSWER = "Answer with one word: Up, Down, Left or Right."
ATTEMPTS = 2000


class GridGame(Game):
    """A GridGame plays a task's `map`, or generates a map from the task's seed if it has none."""

    symbols: ClassVar[str]
    unmoved: ClassVar[dict[int, int]]  # This table translates a map into the part of it that no move changes.

    def try_generate(self, generator: random.Random) -> str | None:
        """Return a random map that can be solved within the turns, or None if this try gave none."""
        raise NotImplementedError

    def board(self, cells: dict[Cell, str], seed: int) -> Any:
        """Return a board with `observe()` and `move(direction)`. Raise BadTask if the cells are not a puzzle."""
        raise NotImplementedError

    def generate(self, seed: int) -> str:
        generator = random.Random(seed)
        for _ in range(ATTEMPTS):
            if found := self.try_generate(generator):
                return found
        raise BurnishError(
            f"{self.name} finds no puzzle that can be solved in {self.max_turns} turns with these settings. "
            "Raise env.max_turns or env.size, or ask for fewer boxes or holes."
        )

    def tasks(self) -> list[Task]:
        """Return tasks with distinct layouts, so that play in one task never reaches a position of another."""
        found: dict[str, Task] = {}
        latest = 0
        for seed in itertools.count():
            if len(found) == self.count or seed - latest > ATTEMPTS:  # A small grid runs out of layouts.
                break
            text = self.generate(seed)
            if (layout := text.translate(self.unmoved)) not in found:
                found[layout], latest = {"seed": seed, "map": text}, seed
        return list(found.values())

    def check(self, task: Task) -> None:
        super().check(task)
        if task.get("map"):
            self.board(read_map(task["map"], self.symbols), 0)

    def maker(self, task: Task) -> Callable[[], Awaitable["GridEnv"]]:
        async def make() -> GridEnv:
            return GridEnv(self, task.get("map"))

        return make

    def action(self, reply: str, env: Any) -> Cell | None:
        return MOVES.get((last_match(self.action_pattern or rf"\b({'|'.join(MOVES)})\b", reply) or "").lower())


class GridEnv:
    """A GridEnv gives a board `reset` and `step`. They are async because they are too quick to be worth a thread."""

    def __init__(self, game: GridGame, text: Any) -> None:
        self._game, self._text = game, text

    async def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._board = self._game.board(read_map(self._text or self._game.generate(seed), self._game.symbols), seed)
        return self._board.observe(), {"env_instruction": self._board.rules, "success": False}

    async def step(self, direction: Cell) -> tuple[str, float, bool, dict[str, Any]]:
        before = self._board.player
        reward, over, won = self._board.move(direction)
        info = {"success": won, "moved": self._board.player != before, "metrics_agg_mode": {"moved": "mean"}}
        return self._board.observe(), reward, over, info


def read_map(text: Any, symbols: str) -> dict[Cell, str]:
    lines = text if isinstance(text, list) else str(text).replace("/", "\n").splitlines()
    rows = [row for line in lines if (row := "".join(str(line).split()))]
    if len(set(map(len, rows))) != 1 or not set("".join(rows)) <= set(symbols):
        raise BadTask(f"its map is {text!r:.60}. Write rows of equal length, a line each, of {' '.join(symbols)}.")
    return {complex(x, y): symbol for y, row in enumerate(rows) for x, symbol in enumerate(row)}


def draw_map(cells: dict[Cell, str]) -> str:
    """Return a map as text. The cells must be in order, row by row."""
    return "\n".join(" ".join(cells[cell] for cell in row) for _, row in itertools.groupby(cells, lambda at: at.imag))


def square(size: int) -> Iterator[Cell]:
    return (complex(x, y) for y in range(size) for x in range(size))


def distances(start: Cell, passable: Collection[Cell]) -> dict[Cell, int]:
    """Return the fewest moves from `start` to each passable cell that can be reached."""
    found, frontier = {start: 0}, [start]
    for cell in frontier:
        for near in (cell + move for move in MOVES.values()):
            if near in passable and near not in found:
                found[near] = found[cell] + 1
                frontier.append(near)
    return found
