"""In the `shop` environment, as in WebShop, the policy searches, opens a product, chooses its options and buys it."""

import itertools
import json
import logging
import random
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from burnish.core.errors import BurnishError, first_line
from burnish.core.records import Task
from burnish.core.settings import PathText
from burnish.data.text import json_rows, open_text, read_text
from burnish.envs.game import Game
from burnish.tools.retrieval import Index

log = logging.getLogger("burnish")
UNPRICED = 100.0  # WebShop gives this price to a product that has none.
_SIZES = {"size": ("small", "medium", "large")}
KINDS = {
    **dict.fromkeys(("jacket", "shirt", "sweater", "gloves"), (("washable", "wool", "slim", "padded", "soft"), _SIZES)),
    **dict.fromkeys(("backpack", "tent", "suitcase"), (("waterproof", "light", "foldable", "rugged", "lockable"), {})),
    **dict.fromkeys(("lamp", "speaker", "fan"), (("cordless", "compact", "quiet", "smart", "solar"), {})),
    **dict.fromkeys(("mug", "pan", "bottle"), (("steel", "ceramic", "insulated", "handmade", "stackable"), _SIZES)),
}
COLOURS = ("black", "white", "red", "blue", "green", "grey", "yellow")
BRANDS = ("Alder", "Brook", "Cedar", "Dune", "Ember", "Fjord", "Grove", "Heath")
RULES = "You are in a web shop. Reply with one action: search[words] or click[label]."
BUY, BACK, NEXT, PREVIOUS = "buy now", "back", "next", "previous"
PAGES, LONGEST_DESCRIPTION = 5, 600


@dataclass(frozen=True, slots=True)
class Product:
    """A Product is one item of the catalogue. `options` maps a name such as "size" to the values on offer."""

    id: str
    title: str
    kind: str
    price: float
    description: str
    attributes: Sequence[str]
    options: dict[str, Sequence[str]]


@dataclass(frozen=True, slots=True)
class Goal:
    """A Goal is what the policy is asked to buy: a kind of product, with attributes, options and a budget."""

    text: str
    product: Product  # This product meets the goal.
    attributes: Sequence[str]
    options: Sequence[str]
    budget: float

    def score(self, bought: Product, chosen: Iterable[str]) -> float:
        """Return the fraction of the goal's demands that a purchase meets, or 0 for the wrong kind of product."""
        description, picked = f" {' '.join(words(f'{bought.title} {bought.description}'))} ", set(chosen)
        met = [each in bought.attributes or f" {' '.join(words(each))} " in description for each in self.attributes]
        met += [*(wanted in picked for wanted in self.options), bought.price <= self.budget]
        return sum(met) / len(met) if bought.kind == self.product.kind else 0.0


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def generate_catalogue(count: int) -> tuple[list[Product], list[Goal]]:
    generator, products, goals = random.Random(0), [], []
    for number in range(count):
        kind = generator.choice(list(KINDS))
        attributes, brand = generator.sample(KINDS[kind][0], 3), generator.choice(BRANDS)
        options: dict[str, Sequence[str]] = {"color": generator.sample(COLOURS, 3), **KINDS[kind][1]}
        title, price = f"{brand} {attributes[0]} {kind}", generator.randint(500, 9900) / 100
        products.append(Product(f"p{number}", title, kind, price, ", ".join(attributes), attributes, options))
        wanted = sorted(generator.sample(attributes, 2))
        goals.append(_with_options(f"Buy this: {', '.join(wanted)} {kind}", products[-1], wanted))
    return products, goals


def read_webshop(paths: Sequence[str]) -> tuple[list[Product], list[Goal]]:
    """Read WebShop's files. A JSON array holds products, and an object holds attributes or instructions by ASIN."""
    arrays, notes = [], dict[str, dict[str, Any]]()
    for path in map(Path, paths):
        with open_text(path) as file:
            if file.read(4096).lstrip().startswith("["):
                arrays.append(path)
            else:
                _read_notes(path, notes)
    products: dict[str, Product] = {}
    for place, row in itertools.chain.from_iterable(json_rows(path, ()) for path in arrays):
        try:
            if (asin := str(row["asin"])) != "nan" and asin not in products:
                products[asin] = _product(row, notes.get(asin, {}))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise BurnishError(
                f"{place} is not a WebShop product ({type(error).__name__}: {first_line(error)}). "
                "Give each an asin and a name, as in items_shuffle.json."
            ) from None
    by_people = any("goals" in notes.get(asin, ()) for asin in products)
    found = [goal for asin, product in products.items() for goal in _goals(product, notes.get(asin, {}), by_people)]
    if None in found:
        log.warning("%d of %d goals are left out: their own product does not meet them.", found.count(None), len(found))
    if not (goals := [goal for goal in found if goal is not None]):
        raise BurnishError(
            f"env.paths holds {len(products)} products, and no goal that one meets. Name the array of products "
            "(items_shuffle.json) together with items_ins_v2.json, items_human_ins.json or both."
        )
    return list(products.values()), goals


def _read_notes(path: Path, notes: dict[str, dict[str, Any]]) -> None:
    try:
        for asin, note in json.loads(read_text(path)).items():
            if isinstance(note, list):
                keys = "instruction", "instruction_attributes", "instruction_options"
                listed = [attribute for goal in note for attribute in goal.get("attributes") or ()]
                note = {"goals": [[goal[key] for key in keys] for goal in note], "listed": listed}
            notes.setdefault(asin, {}).update(**note)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise BurnishError(
            f"{path} is not one of WebShop's files ({type(error).__name__}: {first_line(error)}). Name a JSON array "
            "of products, or an object of attributes or instructions by ASIN."
        ) from None


def _product(row: dict[str, Any], note: dict[str, Any]) -> Product:
    pricing, features = str(row.get("pricing") or ""), row.get("small_description") or []
    price = re.search(r"(?:^|\$)\s*(\d+(?:,\d{3})*(?:\.\d+)?)(?![,.]?\d)", pricing)
    if price is None and re.search(r"\d", pricing):
        raise ValueError(f'its pricing is {pricing!r:.30}, and not like "$1,299.00"')
    options: dict[str, Sequence[str]] = {
        name.lower(): [" ".join(str(each["value"]).lower().split()) for each in values]
        for name, values in (row.get("customization_options") or {}).items()
        if values
    }
    return Product(
        str(row["asin"]).lower(),
        row["name"].strip(),
        (row.get("query") or "").lower().strip(),
        float(price[1].replace(",", "")) if price else UNPRICED,
        " ".join([row.get("full_description") or "", *([features] if isinstance(features, str) else features)]).strip(),
        note.get("attributes") or note.get("listed") or (),
        options,
    )


def _goals(product: Product, note: dict[str, Any], by_people: bool) -> Iterator[Goal | None]:
    """Yield the goals that were written for a product, with None for each goal that the product does not meet."""
    goals = []
    if not by_people and note.get("instruction"):
        goals.append(_with_options(note["instruction"], product, note.get("instruction_attributes") or ()))
    for text, attributes, wanted in note.get("goals", ()):
        offered = [(name, value) for name, values in product.options.items() for value in values]
        # People's copies of an option differ from it in punctuation.
        chosen = dict(pair for each in wanted for pair in offered if words(pair[1]) == words(str(each)))
        if len(chosen) < len(wanted):
            yield None
        else:
            goals.append(_priced(text, product, attributes, list(chosen.values())))
    yield from (goal if goal.score(product, goal.options) == 1 else None for goal in goals)


def _with_options(text: str, product: Product, attributes: Sequence[str]) -> Goal:
    generator = random.Random(product.id)
    chosen = {name: generator.choice(values) for name, values in product.options.items()}
    demands = " and ".join(f"{name} {value}" for name, value in chosen.items())
    text = text.rstrip(". ") + (f", with {demands}" if chosen else "")
    return _priced(text, product, attributes, list(chosen.values()))


def _priced(text: str, product: Product, attributes: Sequence[str], options: Sequence[str]) -> Goal:
    budget = (product.price // 10 + 2) * 10
    return Goal(f"{text.rstrip('. ')}, for at most ${budget:.0f}.", product, attributes, options, budget)


class Shop(Game):
    """Play a web shop. The reward is the fraction of the goal's demands that the purchase meets; success is all."""

    name: ClassVar[str] = "shop"

    paths: tuple[PathText, ...] = ()
    """WebShop's product, attribute and instruction files, in any order. By default, a catalogue is generated."""
    products: int = Field(default=1000, ge=1)
    """The size of a generated catalogue."""
    results: int = Field(default=5, ge=1)
    """The number of products on a page of results."""
    max_turns: int = Field(default=10, ge=1)
    """The most replies in an episode."""
    action_pattern: str | None = r"\b(?:search|click)\s*\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
    """A regular expression. The action is the last group of its last match, anywhere in the reply."""

    def prepare(self) -> None:
        self._catalogue()

    def tasks(self) -> list[Task]:
        return [{"seed": seed, "goal": goal.text} for seed, goal in enumerate(self._catalogue().goals[: self.count])]

    def maker(self, task: Task) -> Callable[[], Any]:
        return partial(ShopEnv, self._catalogue(), self.results)

    def _catalogue(self) -> "Catalogue":
        versions = tuple(path.stat().st_mtime_ns for path in map(Path, self.paths) if path.exists())
        return _catalogue(self.paths, self.products, versions)


class Catalogue:
    """A Catalogue holds the products, their search index and the goals. All episodes share it."""

    def __init__(self, products: list[Product], goals: list[Goal]) -> None:
        self.goals = list({goal.text: goal for goal in goals}.values())
        self._products, self._lock = {product.id: product for product in products}, threading.Lock()
        fields = ([each.id, each.title, each.description, *map(" ".join, each.options.values())] for each in products)
        self._index = Index(map("\n".join, fields))

    def search(self, query: str, count: int) -> list[Product]:
        with self._lock:
            return [self._products[found.partition("\n")[0]] for found in self._index.search(query, count)]


@lru_cache(maxsize=4)
def _catalogue(paths: tuple[str, ...], products: int, _versions: object) -> Catalogue:
    return Catalogue(*(read_webshop(paths) if paths else generate_catalogue(products)))


class ShopEnv:
    """A ShopEnv is one episode's visit to the shop, behind `reset` and `step`."""

    def __init__(self, catalogue: Catalogue, per_page: int) -> None:
        self._catalogue, self._per_page, self._start = catalogue, per_page, 0
        self._found: list[Product] | None = None
        self._open: Product | None = None
        self._chosen: dict[str, str] = {}

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._goal = self._catalogue.goals[seed % len(self._catalogue.goals)]
        return self._page(), {"env_instruction": f"{RULES}\nYour goal: {self._goal.text}", "success": False}

    def step(self, action: str) -> tuple[str, float, bool, dict[str, Any]]:
        verb, _, rest = action.lower().strip().removesuffix("]").partition("[")
        verb, label = verb.strip(), re.sub(r"\s+", " ", rest).strip()
        legal = verb == "search" or (verb == "click" and label in self._labels())
        info = {"success": False, "legal": legal, "metrics_agg_mode": {"legal": "mean"}}
        if not legal:
            return f"There is no such link on this page.\n{self._page()}", 0.0, False, info
        if verb == "search":
            self._found, self._start, self._open = self._catalogue.search(label, PAGES * self._per_page), 0, None
        elif self._open is None:
            self._open, self._chosen = next((each for each in self._shown() if each.id == label), None), {}
            self._start += self._per_page * {NEXT: 1, PREVIOUS: -1}.get(label, 0)
        elif label == BUY:
            score = self._goal.score(self._open, self._chosen.values())
            return f"You bought {self._open.title}.", score, True, info | {"success": score == 1}
        elif label == BACK:
            self._open = None
        else:  # Two options may share a value, and each click then fills one of them.
            names = [name for name, values in self._open.options.items() if label in values]
            self._chosen[min(names, key=lambda name: self._chosen.get(name) == label)] = label
        return self._page(), 0.0, False, info

    def _shown(self) -> list[Product]:
        return (self._found or [])[self._start : self._start + self._per_page]

    def _labels(self) -> list[str]:
        if self._open is not None:
            return [*(value for values in self._open.options.values() for value in values), BUY, BACK]
        before = [PREVIOUS] if self._start else []
        after = [NEXT] if self._start + self._per_page < len(self._found or []) else []
        return [each.id for each in self._shown()] + before + after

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
