"""Write the manual's reference page from the code."""

import dataclasses
import html
import inspect
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import burnish
import burnish.control
from burnish import envs, rewards, tools
from burnish.cli.main import USAGE
from burnish.core.settings import Settings
from burnish.kinds import KINDS
from burnish.recipes import recipes
from burnish.rollout.settings import DomainSettings

REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
# These members of Trainer serve burnish's own commands.
INTERNAL = {
    "from_config",
    "load_models",
    "runner",
    "clear_cache",
    "write_model",
    "write_adapter",
    "plan",
    "sampler",
    "learner",
}
BUILT_IN = {"reward": rewards.BUILT_IN, "env": envs.BUILT_IN, "tools": tools.BUILT_IN}


def reference() -> str:
    lines = ["# Reference", "", "`make docs` writes this page from the code.", "", "## Commands", ""]
    lines += _table(
        ["Command", "Does"], ([f"`burnish {name} {usage}`", about] for name, (usage, about) in USAGE.items())
    )
    lines += [
        "## Recipes",
        "",
        *_table(["Recipe", "About"], ([f"`{n}`", _about(path)] for n, path in recipes().items())),
    ]
    for kind, config in KINDS.items():
        lines += [f"## Settings of a {kind} run", "", *_settings(config)]
    lines += ["## Settings of a domain", "", *_settings(DomainSettings)]
    for setting, table in BUILT_IN.items():
        lines += [f"## Built in for `{setting}`", ""]
        for name, thing in table.items():
            lines += [f"### `{name}`", "", _prose(thing), "", *_settings(type(thing))]
    lines += ["## Python", ""]
    for name, thing in _public():
        if not (inspect.ismodule(thing) or isinstance(thing, Settings) or _is_section(thing)):
            lines += [f"### `{name}`", "", *([f"`{_signature(name, thing)}`", ""] * inspect.isfunction(thing))]
            meanings = {f"`{_signature(own, value)}`": _meaning(thing, own, value) for own, value in _members(thing)}
            lines += [_prose(thing), "", *_table(["Member", "Meaning"], (row for row in meanings.items() if row[1]))]
            if plain := [member for member, meaning in meanings.items() if not meaning]:
                lines += [f"It also has {', '.join(plain)}.", ""]
            for own, value in _members(thing):
                if thing is burnish.Trainer and inspect.isfunction(value) and "Args:" in value.__doc__:
                    lines += [f"#### `Trainer.{own}`", "", _prose(value), ""]
    sections = ", ".join(f"`{name}`" for name, thing in _public() if _is_section(thing))
    return "\n".join([*lines, "### Sections", "", f"Each may stand for its section's dict: {sections}.", ""])


def _public() -> Iterator[tuple[str, Any]]:
    for module in (burnish, rewards, envs, tools, burnish.control):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in getattr(module, "__all__", ()))


def _is_section(thing: Any) -> bool:
    return inspect.isclass(thing) and issubclass(thing, Settings)


def _members(thing: Any) -> list[tuple[str, Any]]:
    if not inspect.isclass(thing) or _is_section(thing):
        return []
    fields = dict.fromkeys(field.name for field in dataclasses.fields(thing)) if dataclasses.is_dataclass(thing) else {}
    own = dict.fromkeys(thing.__annotations__) | vars(thing) | fields
    hidden = INTERNAL if thing is burnish.Trainer else set()
    return [(name, value) for name, value in own.items() if not name.startswith("_") and name not in hidden]


def _signature(name: str, thing: Any) -> str:
    if not inspect.isfunction(thing):
        return name
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return f"{name.rpartition('.')[2]}{inspect.Signature([each for each in bare if each.name != 'self'])}"


def _prose(thing: Any, first: bool = False) -> str:
    documented = inspect.isclass(thing) or callable(thing) or isinstance(thing, property | Settings)
    text = inspect.cleandoc(thing.__doc__ or "") if documented else ""
    text = re.sub(r"(?m)^(Args|Returns|Raises):$", r"**\1**\n", text)
    text = re.sub(r"(?m)^    ([\w*]+):", r"- `\1`:", text).replace("\n        ", " ").replace("\n    ", "\n")
    return text.partition("\n\n")[0] if first else text


def _meaning(owner: type, name: str, value: Any) -> str:
    """A member's docstring, or the comment on a field's line."""
    comment = re.search(rf"(?m)^    {name}: .*  # (.+)$", inspect.getsource(owner))
    return comment[1] if comment else _prose(value, first=True)


def _about(recipe: Path) -> str:
    return " ".join(line[2:] for line in re.match(r"(?:# .*\n)*", recipe.read_text())[0].splitlines())


def _settings(section: type[Settings]) -> list[str]:
    def default(field: Any) -> str:
        unset = field.is_required() or field.default in (None, (), {})
        return "" if unset else f"`{json.dumps(field.default, default=str)}`"

    rows = ([f"`{name}`", default(field), field.description or ""] for name, field in section.leaves())
    return _table(["Setting", "Default", "Meaning"], rows)


def _table(heads: list[str], rows: Iterator[Sequence[str]]) -> list[str]:
    def cell(text: str) -> str:
        return " ".join((text if text[:1] == "`" else html.escape(text, False)).split()).replace("|", "\\|")

    body = [f"| {' | '.join(map(cell, row))} |" for row in rows]
    return [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *body, ""] if body else []


if __name__ == "__main__":
    REFERENCE.write_text(reference())
