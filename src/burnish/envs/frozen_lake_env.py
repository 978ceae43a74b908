"""FrozenLake: walk to the goal, and not into a hole."""

import random
from typing import ClassVar, Literal

from pydantic import Field

from burnish.core.errors import BadTask
from burnish.envs.grids import ANSWER, MOVES, Cell, GridGame, distances, drawn, square


class FrozenLake(GridGame):
    """The reward is 1 at the goal, which starts at least two moves away. A hole ends the episode."""

    name: ClassVar[str] = "frozen_lake"
    symbols: ClassVar[str] = "P_OG"
    unmoved: ClassVar[dict[int, int]] = str.maketrans("P", "_")

    size: int = Field(default=4, ge=2)
    """Cells along a side."""
    holes: float = Field(default=0.2, ge=0, lt=1)
    """The chance that a cell is a hole."""
    slippery: bool = False
    """Whether two moves in three slip to one side."""
    view: Literal["grid", "words"] = "grid"
    """Show the map, or say where the goal is and which neighbours are holes."""
    max_turns: int = Field(default=10, ge=1)
    """The most replies in an episode."""

    def attempt(self, generator: random.Random) -> str | None:
        cells = {cell: "O" if generator.random() < self.holes else "_" for cell in square(self.size)}
        start, goal = generator.sample(list(cells), 2)
        cells |= {start: "P", goal: "G"}
        moves = distances(start, {cell for cell in cells if cells[cell] != "O"}).get(goal, 0)
        return drawn(cells) if 2 <= moves <= self.max_turns else None

    def board(self, cells: dict[Cell, str], seed: int) -> "Lake":
        return Lake(self, cells, random.Random(f"slips {seed}"))


class Lake:
    def __init__(self, game: FrozenLake, cells: dict[Cell, str], generator: random.Random) -> None:
        players, goals = ([cell for cell in cells if cells[cell] == symbol] for symbol in "PG")
        if len(players) != 1 or len(goals) != 1:
            raise BadTask("its map needs exactly one player, P, and one goal, G.")
        self.player, self._goal = players[0], goals[0]
        self._game, self._cells, self._generator = game, cells | {self.player: "_"}, generator
        legend = "You are P on a frozen lake. G is the goal, O a hole and _ ice. " * (game.view == "grid")
        self.rules = f"{legend}Reach the goal and avoid the holes. {'You may slip. ' * game.slippery}{ANSWER}"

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
            return drawn(self._cells | {self.player: {"_": "P", "O": "X", "G": "√"}[under]})
        if under != "_":
            return "You reached the goal." if under == "G" else "You fell into a hole."
        away = {name: int(((self._goal - self.player) / move).real) for name, move in MOVES.items()}
        goal = " and ".join(f"{steps} {name}" for name, steps in away.items() if steps > 0)
        holes = ", ".join(name for name, move in MOVES.items() if self._cells.get(self.player + move) == "O")
        return f"The goal is {goal}. Holes: {holes or 'none'}."
