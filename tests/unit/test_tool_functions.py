import asyncio
import enum
import functools
import gc
import json
import threading
import weakref
from typing import Annotated, Literal, NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field

from burnish.chat.tools import ToolError, as_tool, tool_schema
from burnish.core.errors import BurnishError


def call(function, /, **arguments):
    return asyncio.run(as_tool(function).run(arguments))


def properties(function):
    return as_tool(function).schema["function"]["parameters"]["properties"]


def google(city: str, days: int = 3):
    """Forecast the weather.

    Args:
        city: Where,
            by name.
        days: How far ahead.

    Returns:
        The forecast.
    """
    return city, days


def sphinx(city: str, days: int = 3):
    """Forecast the weather.

    :param city: Where, by name.
    :param days: How far ahead.
    """


def numpy(city, days=3):
    """Forecast the weather.

    Parameters
    ----------
    city : str
        Where, by name.
    days : int
        How far ahead.
    """


@pytest.mark.parametrize("function", [google, sphinx, numpy])
def test_each_docstring_style_gives_the_same_schema(function):
    described = {
        "city": {"type": "string", "description": "Where, by name."},
        "days": {"type": "integer", "default": 3, "description": "How far ahead."},
    }
    parameters = {"type": "object", "properties": described, "required": ["city"]}
    assert as_tool(function).schema == {
        "type": "function",
        "function": {"name": function.__name__, "description": "Forecast the weather.", "parameters": parameters},
    }


class Unit(enum.Enum):
    KM = "km"
    MILE = "mile"


class Stop(TypedDict):
    title: str
    hours: NotRequired[float]


class Route(BaseModel):
    unit: Unit
    then: "Route | None" = None


def plan(stops: list[Stop], route: Route, mode: Literal["rail"], near: "Stop | None" = None, size: int | str = 0):
    return stops, route, near


def test_rich_types_are_inlined_and_converted():
    shown = properties(plan)
    assert shown["stops"]["items"]["required"] == shown["near"]["required"] == ["title"]
    assert shown["stops"]["items"]["properties"]["title"] == {"type": "string", "description": ""}
    assert shown["route"]["properties"]["unit"] == {"type": "string", "enum": ["km", "mile"], "description": ""}
    assert shown["route"]["properties"]["then"]["type"] == "object"
    assert (shown["mode"]["enum"], shown["size"]["type"]) == (["rail"], ["integer", "string"])
    assert "$" not in json.dumps(shown) and '"title": "' not in json.dumps(shown)
    result = call(plan, stops=[{"title": "a", "hours": "2"}], route={"unit": "km"}, mode="rail", near=None)
    assert result == ([{"title": "a", "hours": 2.0}], Route(unit=Unit.KM), None)


def test_no_docstring_or_annotation_is_needed():
    def bare(text, times=2, json=None, _model_config: tuple[int, int] = (1, 2)):
        return text * times, _model_config

    assert [each["type"] for each in properties(bare).values()] == ["string", "integer", "string", "array"]
    assert call(bare, text="ab") == ("abab", (1, 2))
    assert call(bare, text=4, times=3) == (12, (1, 2))


def test_pydantic_fields_describe_and_constrain():
    def page(size: Annotated[int, Field(le=5, description="Rows.")], start: int = Field(7, description="First.")):
        return size, start

    assert [each["description"] for each in properties(page).values()] == ["Rows.", "First."]
    assert call(page, size=5) == (5, 7)
    with pytest.raises(ToolError, match="less than or equal to 5"):
        call(page, size=6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"google\(city, days\)\. city is missing"),
        ({"city": "a", "day": 1}, "no argument day. Did you mean days"),
        ({"city": "a", "days": "soon"}, "days: .*valid integer.*'soon'"),
    ],
)
def test_bad_arguments_are_explained_to_the_model(arguments, message):
    with pytest.raises(ToolError, match=message):
        call(google, **arguments)


class Shop:
    """Sells things."""

    def buy(self, item: str, /, count: int = 1):
        """Buy it."""
        return item, count, threading.current_thread() is threading.main_thread()

    async def __call__(self, item: str):
        return item


def test_methods_partials_and_callable_objects():
    assert call(Shop().buy, item=7, count="2") == ("7", 2, True)
    assert call(Shop(), item="tea") == "tea"
    assert as_tool(Shop()).schema["function"]["description"] == "Sells things."
    bound = functools.partial(Shop.buy, Shop(), count=5)
    assert (as_tool(bound).name, list(properties(bound))) == ("buy", ["item"])
    assert call(bound, item="tea")[:2] == ("tea", 5)
    with pytest.raises(ToolError, match="no argument count"):
        call(bound, item="tea", count=1)


def episode_tool(shop, exits, count=1):
    def go(way: Literal[exits], times=count, where=shop):
        return shop

    return go


def test_closures_share_a_schema_only_if_it_is_the_same_and_are_not_kept_alive():
    shop, other = Shop(), Shop()
    assert as_tool(episode_tool(shop, ("n", "s"))).schema is as_tool(episode_tool(other, ("n", "s"))).schema
    assert call(episode_tool(other, ("n", "s")), way="n") is other
    assert properties(episode_tool(shop, ("s", "n")))["way"]["enum"] == ["s", "n"]
    assert properties(episode_tool(shop, ("n", "s"), True))["times"]["type"] == "boolean"
    as_tool(shop.buy), as_tool(shop)
    alive = weakref.ref(shop)
    del shop
    gc.collect()
    assert alive() is None


def spread(*words: str): ...
def opaque(shop: Shop): ...
def unknown(thing: "Nowhere"): ...  # noqa: F821
def stream():
    yield 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, "with def"),
        (spread, r"\*words"),
        (opaque, "functools.partial"),
        (unknown, "Nowhere"),
        (stream, "generator"),
        ("python", "should be a function"),
    ],
)
def test_what_cannot_be_a_tool_is_refused(function, message):
    with pytest.raises(BurnishError, match=message):
        as_tool(function)


def test_a_foreign_schema_gets_what_templates_index():
    given = {"properties": {"any": True, "tags": {"type": "array"}, "root": {"$ref": "#"}}}
    shown = tool_schema("f", "", given)["function"]["parameters"]
    assert shown["required"] == []
    assert shown["properties"]["tags"]["items"] == {"type": "string"}
    assert all({"type", "description"} <= each.keys() for each in shown["properties"].values())
