"""The `frozen_lake` and `sokoban` environments are games of four moves on a map that is written as text."""

import itertools
import random
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from burnish.core.errors import BadTask, BurnishError
from burnish.core.records import Task
from burnish.envs.game import Game, last_match

Cell = complex  # A cell is column + row * 1j, so that making a move is an addition.
MOVES = {"up": -1j, "down": 1j, "left": -1 + 0j, "right": 1 + 0j}
ANSWER = "Answer with one word: Up, Down, Left or Right."
ATTEMPTS = 2000
PLAYER_ON = {"_": "P", "O": "X", "G": "√"}  # The player is drawn thus on ice, in a hole and at the goal.
WALLS = 0.15  # In Sokoban, this is the chance that an inner cell is a wall.
STEP, PLACED, SOLVED = -0.1, 1.0, 10.0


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


class FrozenLake(GridGame):
    """Play FrozenLake. The reward is 1 at the goal, which is at least two moves away. A hole ends the episode."""

    name: ClassVar[str] = "frozen_lake"
    symbols: ClassVar[str] = "P_OG"
    unmoved: ClassVar[dict[int, int]] = str.maketrans("P", "_")

    size: int = Field(default=4, ge=2)
    """The number of cells along a side."""
    holes: float = Field(default=0.2, ge=0, lt=1)
    """The chance that a cell is a hole."""
    slippery: bool = False
    """Whether two moves in three slip to one side."""
    view: Literal["grid", "words"] = "grid"
    """Show the map, or say where the goal is and which neighbours are holes."""
    max_turns: int = Field(default=10, ge=1)
    """The most replies in an episode."""

    def try_generate(self, generator: random.Random) -> str | None:
        cells = {cell: "O" if generator.random() < self.holes else "_" for cell in square(self.size)}
        start, goal = generator.sample(list(cells), 2)
        cells |= {start: "P", goal: "G"}
        moves = distances(start, {cell for cell in cells if cells[cell] != "O"}).get(goal, 0)
        return draw_map(cells) if 2 <= moves <= self.max_turns else None

    def board(self, cells: dict[Cell, str], seed: int) -> "LakeBoard":
        return LakeBoard(self, cells, random.Random(f"slips {seed}"))


class LakeBoard:
    """A LakeBoard is the state of one game. Its `move` returns (reward, done, won)."""

    def __init__(self, game: FrozenLake, cells: dict[Cell, str], generator: random.Random) -> None:
        players, goals = ([cell for cell in cells if cells[cell] == symbol] for symbol in "PG")
        if len(players) != 1 or len(goals) != 1:
            raise BadTask("its map needs exactly one player, P, and one goal, G.")
        self.player, self._goal = players[0], goals[0]
        self._game, self._cells, self._generator = game, cells | {self.player: "_"}, generator
        legend = "You are P on a frozen lake. G is the goal, O a hole and _ ice. " if game.view == "grid" else ""
        warning = "You may slip. " if game.slippery else ""
        self.rules = f"{legend}Reach the goal and avoid the holes. {warning}{ANSWER}"

    def move(self, direction: Cell) -> tuple[float, bool, bool]:
        if self._game.slippery:
            direction *= self._generator.choice((1, 1j, -1j))
        if self.player + direction in self._cells:
            self.player += direction
        won = self.player == self._goal
        return float(won), self._cells[self.player] != "_", won

    def observe(self) -> str:
        under = self._cells[self.player]
        if self._game.view == "grid":
            return draw_map(self._cells | {self.player: PLAYER_ON[under]})
        if under != "_":
            return "You reached the goal." if under == "G" else "You fell into a hole."
        away = {name: int(((self._goal - self.player) / move).real) for name, move in MOVES.items()}
        goal = " and ".join(f"{steps} {name}" for name, steps in away.items() if steps > 0)
        holes = ", ".join(name for name, move in MOVES.items() if self._cells.get(self.player + move) == "O")
        return f"The goal is {goal}. Holes: {holes or 'none'}."


class Sokoban(GridGame):
    """Play Sokoban. A move earns -0.1, a box pushed onto a target 1 (off a target, -1), and the solution 10."""

    name: ClassVar[str] = "sokoban"
    symbols: ClassVar[str] = "#_OX√PS"
    unmoved: ClassVar[dict[int, int]] = str.maketrans("X√PS", "_O_O")

    size: int = Field(default=6, ge=5)
    """The number of cells along a side, with the outer walls."""
    boxes: int = Field(default=1, ge=1)
    """The number of boxes, and of targets."""
    max_turns: int = Field(default=15, ge=1)
    """The most replies in an episode."""
    format_penalty: float = Field(default=0.2, ge=0)
    """The penalty for a reply with no move, which also uses a turn. Under 0.1, such a reply costs less than a move."""

    def try_generate(self, generator: random.Random) -> str | None:
        """Make a map by pulling the boxes away from a solved room. The same moves backwards solve it."""
        floor = [cell + 1 + 1j for cell in square(self.size - 2) if generator.random() > WALLS]
        if len(floor) <= 2 * self.boxes:
            return None
        targets = generator.sample(floor, self.boxes)
        boxes, player, moves = list(targets), None, 0
        for number in range(self.boxes):
            for _ in range(generator.randint(1, 3)):
                free = set(floor) - set(boxes)
                reach = dict.fromkeys(free, 0) if player is None else distances(player, free)
                box = boxes[number]
                if pulls := [way for way in MOVES.values() if box + way in reach and box + 2 * way in free]:
                    way = generator.choice(pulls)
                    boxes[number], player, moves = box + way, box + 2 * way, moves + reach[box + way] + 1
        if player is None or moves > self.max_turns or set(boxes) & set(targets):
            return None
        walks = distances(player, set(floor) - set(boxes))
        player = generator.choice([cell for cell, walk in walks.items() if moves + walk <= self.max_turns])
        cells = dict.fromkeys(square(self.size), "#") | dict.fromkeys(floor, "_") | dict.fromkeys(targets, "O")
        return _draw_room(cells, set(boxes), player)

    def board(self, cells: dict[Cell, str], seed: int) -> "SokobanBoard":
        return SokobanBoard(cells)


class SokobanBoard:
    """A SokobanBoard is the state of one game. Its `move` returns (reward, done, won)."""

    rules = (
        "You are P in a warehouse. Push every box X onto a target O. You cannot pull a box, or push two. "
        f"# is a wall, _ floor, √ a box on a target and S you on a target. {ANSWER}"
    )

    def __init__(self, cells: dict[Cell, str]) -> None:
        players, boxes, targets = ({at for at in cells if cells[at] in some} for some in ("PS", "X√", "O√S"))
        if len(players) != 1 or len(boxes) != len(targets) or boxes == targets:
            raise BadTask("its map needs exactly one player, as many boxes as targets, and a box to push.")
        self.player, self._boxes, self._targets = players.pop(), boxes, targets
        self._cells = {cell: symbol.translate(Sokoban.unmoved) for cell, symbol in cells.items()}

    def move(self, direction: Cell) -> tuple[float, bool, bool]:
        placed = len(self._boxes & self._targets)
        ahead, beyond = self.player + direction, self.player + 2 * direction
        if ahead in self._boxes and self._is_free(beyond):
            self._boxes ^= {ahead, beyond}
        if self._is_free(ahead):
            self.player = ahead
        won = self._boxes == self._targets
        return STEP + PLACED * (len(self._boxes & self._targets) - placed) + SOLVED * won, won, won

    def observe(self) -> str:
        return _draw_room(self._cells, self._boxes, self.player)

    def _is_free(self, cell: Cell) -> bool:
        return self._cells.get(cell, "#") != "#" and cell not in self._boxes


def _draw_room(cells: dict[Cell, str], boxes: set[Cell], player: Cell) -> str:
    things = {box: "√" if cells[box] == "O" else "X" for box in boxes}
    return draw_map(cells | things | {player: "S" if cells[player] == "O" else "P"})
