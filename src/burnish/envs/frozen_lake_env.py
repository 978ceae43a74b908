"""In the `frozen_lake` environment, the policy walks across a grid to a goal and avoids the holes."""

import random
from typing import ClassVar, Literal

from pydantic import Field

from burnish.core.errors import BadTask
from burnish.envs.grids import ANSWER, MOVES, Cell, GridGame, distances, draw_map, square

PLAYER_ON = {"_": "P", "O": "X", "G": "√"}  # The player is drawn thus on ice, in a hole and at the goal.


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
