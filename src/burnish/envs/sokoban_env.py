"""In the `sokoban` environment, the policy pushes every box onto a target."""

import random
from typing import ClassVar

from pydantic import Field

from burnish.core.errors import BadTask
from burnish.envs.grids import ANSWER, MOVES, Cell, GridGame, distances, draw_map, square

WALLS = 0.15
STEP, PLACED, SOLVED = -0.1, 1.0, 10.0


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
