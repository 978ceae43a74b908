"""A shop's products and goals: generated, or read from WebShop's files."""

import itertools
import json
import logging
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError, first_line
from burnish.data.text import json_rows, open_text, read_text

log = logging.getLogger("burnish")
UNPRICED = 100.0  # as in WebShop
_SIZES = {"size": ("small", "medium", "large")}
KINDS = {
    **dict.fromkeys(("jacket", "shirt", "sweater", "gloves"), (("washable", "wool", "slim", "padded", "soft"), _SIZES)),
    **dict.fromkeys(("backpack", "tent", "suitcase"), (("waterproof", "light", "foldable", "rugged", "lockable"), {})),
    **dict.fromkeys(("lamp", "speaker", "fan"), (("cordless", "compact", "quiet", "smart", "solar"), {})),
    **dict.fromkeys(("mug", "pan", "bottle"), (("steel", "ceramic", "insulated", "handmade", "stackable"), _SIZES)),
}
COLOURS = ("black", "white", "red", "blue", "green", "grey", "yellow")
BRANDS = ("Alder", "Brook", "Cedar", "Dune", "Ember", "Fjord", "Grove", "Heath")


@dataclass(frozen=True, slots=True)
class Product:
    id: str
    title: str
    kind: str
    price: float
    description: str
    attributes: Sequence[str]
    options: dict[str, Sequence[str]]


@dataclass(frozen=True, slots=True)
class Goal:
    text: str
    product: Product  # one that meets it
    attributes: Sequence[str]
    options: Sequence[str]
    budget: float

    def score(self, bought: Product, chosen: Iterable[str]) -> float:
        """The share of its demands that a purchase meets, or 0 for the wrong kind of thing."""
        told, picked = f" {' '.join(words(f'{bought.title} {bought.description}'))} ", set(chosen)
        met = [wanted in bought.attributes or f" {' '.join(words(wanted))} " in told for wanted in self.attributes]
        met += [*(wanted in picked for wanted in self.options), bought.price <= self.budget]
        return sum(met) / len(met) * (bought.kind == self.product.kind)


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def generated(count: int) -> tuple[list[Product], list[Goal]]:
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
    """Each file is known by its shape: an array of products, or an object of attributes or instructions by ASIN."""
    arrays, notes = [], dict[str, dict[str, Any]]()
    for path in map(Path, paths):
        with open_text(path) as file:
            is_array = file.read(4096).lstrip().startswith("[")
        if is_array:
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
    """None for one that its own product does not meet."""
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
    return _priced(text.rstrip(". ") + f", with {demands}" * bool(chosen), product, attributes, list(chosen.values()))


def _priced(text: str, product: Product, attributes: Sequence[str], options: Sequence[str]) -> Goal:
    budget = (product.price // 10 + 2) * 10
    return Goal(f"{text.rstrip('. ')}, for at most ${budget:.0f}.", product, attributes, options, budget)
