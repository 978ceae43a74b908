"""A shop in the manner of WebShop: search, open a product, choose its options and buy it."""

import re
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from burnish.core.records import Task
from burnish.core.settings import PathText
from burnish.envs.catalogue import Goal, Product, generated, read_webshop
from burnish.envs.game import Game
from burnish.tools.index import Index

RULES = "You are in a web shop. Reply with one action: search[words] or click[label]."
BUY, BACK, NEXT, PREVIOUS = "buy now", "back", "next", "previous"
PAGES, LONGEST_DESCRIPTION = 5, 600


class Shop(Game):
    """The reward is the share of the goal's demands that the purchase meets. Success is all of them."""

    name: ClassVar[str] = "shop"

    paths: tuple[PathText, ...] = ()
    """WebShop's files of products, attributes and instructions, in any order. Unset, the catalogue is generated."""
    products: int = Field(default=1000, ge=1)
    """The size of a generated catalogue."""
    results: int = Field(default=5, ge=1)
    """Products on a page of results."""
    max_turns: int = Field(default=10, ge=1)
    """The most replies in an episode."""
    action_pattern: str | None = r"\b(?:search|click)\s*\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
    """A regular expression. The action is the last group of its last match, anywhere in the reply."""

    def prepare(self) -> None:
        self._stock()

    def tasks(self) -> list[Task]:
        goals = self._stock().goals[: self.count]
        return [{"seed": seed, "goal": goal.text} for seed, goal in enumerate(goals)]

    def maker(self, task: Task) -> Callable[[], Any]:
        return partial(Visit, self._stock(), self.results)

    def _stock(self) -> "Stock":
        versions = tuple(path.stat().st_mtime_ns for path in map(Path, self.paths) if path.exists())
        return _stock(self.paths, self.products, versions)


class Stock:
    def __init__(self, products: list[Product], goals: list[Goal]) -> None:
        self.goals = list({goal.text: goal for goal in goals}.values())
        self._products, self._lock = {product.id: product for product in products}, threading.Lock()
        self._index = Index(
            "\n".join([each.id, each.title, each.description, *map(" ".join, each.options.values())])
            for each in products
        )

    def search(self, query: str, count: int) -> list[Product]:
        with self._lock:
            return [self._products[found.partition("\n")[0]] for found in self._index.search(query, count)]


@lru_cache(maxsize=4)
def _stock(paths: tuple[str, ...], products: int, _versions: object) -> Stock:
    return Stock(*(read_webshop(paths) if paths else generated(products)))


class Visit:
    def __init__(self, stock: Stock, per_page: int) -> None:
        self._stock, self._per_page, self._start = stock, per_page, 0
        self._found: list[Product] | None = None
        self._open: Product | None = None
        self._chosen: dict[str, str] = {}

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._goal = self._stock.goals[seed % len(self._stock.goals)]
        return self._page(), {"env_instruction": f"{RULES}\nYour goal: {self._goal.text}", "success": False}

    def step(self, action: str) -> tuple[str, float, bool, dict[str, Any]]:
        verb, _, rest = action.lower().strip().removesuffix("]").partition("[")
        verb, label = verb.strip(), re.sub(r"\s+", " ", rest).strip()
        legal = verb == "search" or (verb == "click" and label in self._labels())
        info = {"success": False, "legal": legal, "metrics_agg_mode": {"legal": "mean"}}
        if not legal:
            return f"There is no such link on this page.\n{self._page()}", 0.0, False, info
        if verb == "search":
            self._found, self._start, self._open = self._stock.search(label, PAGES * self._per_page), 0, None
        elif self._open is None:
            self._open, self._chosen = next((each for each in self._shown() if each.id == label), None), {}
            self._start += self._per_page * {NEXT: 1, PREVIOUS: -1}.get(label, 0)
        elif label == BUY:
            score = self._goal.score(self._open, self._chosen.values())
            return f"You bought {self._open.title}.", score, True, info | {"success": score == 1}
        elif label == BACK:
            self._open = None
        else:  # two options may share a value, and each click then fills one
            names = [name for name, values in self._open.options.items() if label in values]
            self._chosen[min(names, key=lambda name: self._chosen.get(name) == label)] = label
        return self._page(), 0.0, False, info

    def _shown(self) -> list[Product]:
        return (self._found or [])[self._start : self._start + self._per_page]

    def _labels(self) -> list[str]:
        if self._open is not None:
            return [*(value for values in self._open.options.values() for value in values), BUY, BACK]
        more = self._start + self._per_page < len(self._found or [])
        return [each.id for each in self._shown()] + [PREVIOUS] * bool(self._start) + [NEXT] * more

    def _page(self) -> str:
        if (product := self._open) is not None:
            lines = [f"{product.title}, ${product.price:.2f}", product.description[:LONGEST_DESCRIPTION]]
            for name, values in product.options.items():
                chosen = f" (chosen: {self._chosen[name]})" if name in self._chosen else ""
                lines.append(f"{name}: {', '.join(values)}{chosen}")
        else:
            lines = [f"{each.id}: {each.title}, ${each.price:.2f}" for each in self._shown()]
            lines = lines or ["The search page." if self._found is None else "Nothing was found."]
        return "\n".join([*lines, ", ".join(["Actions: search[words]", *map("click[{}]".format, self._labels())])])
