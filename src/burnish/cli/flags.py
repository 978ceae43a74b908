"""This module parses flags into a layer of settings: `--rollout.max-tokens 64`, or `--rollout.max-tokens=64`."""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any, get_args, get_origin

from burnish.config.base import Layer, RunConfig
from burnish.config.layers import IN_A_DOMAIN, PARTS, SOURCES, is_among, keyword_layer, merge, nest
from burnish.config.validate import unknown_setting
from burnish.core.errors import BurnishError
from burnish.core.references import names_file
from burnish.core.settings import NONE
from burnish.kinds import KINDS
from burnish.language.config import LanguageConfig

_SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0", NONE)


def parse_flags(words: Sequence[str], kind: type[RunConfig] = LanguageConfig) -> tuple[list[str], Layer]:
    """Return the words that are not flags, and the settings. Values stay text, for the config to convert."""
    positional, pending, values = [], list(words), dict[str, Any]()
    while pending:
        word = pending.pop(0)
        if re.match(r"[-\u2013\u2014][a-zA-Z]", word):
            raise BurnishError(f"{word} is not a flag. Write --{word[1:]}, with two hyphens.")
        if not word.startswith("--"):
            positional.append(word)
            continue
        flag, equals, text = word[2:].partition("=")
        name, field, key = _setting(flag, kind)
        if not equals:
            following = pending[0] if pending and not pending[0].startswith("--") else None
            switch = bool in (field.annotation, *get_args(field.annotation))
            bare_argument = is_among(name, PARTS) and key and following is None
            if bare_argument or (switch and (following or "").lower() not in _SWITCH_WORDS):
                text = "true"
            elif following is None:
                raise BurnishError(f"--{flag} needs a value. {field.description}")
            else:
                text = pending.pop(0)
        # The shell expands *.csv into several words.
        while is_among(name, SOURCES) and pending and names_file(pending[0]) and not pending[0].startswith("--"):
            values[name], text = _value(name, field, key, text, values.get(name)), pending.pop(0)
        values[name] = _value(name, field, key, text, values.get(name))
    return positional, keyword_layer(merge(*(nest(name, value) for name, value in values.items()), displace=False))


def _value(name: str, field: Any, key: str, text: str, before: Any) -> Any:
    """Return a setting's value after one more use of its flag."""
    kind = next((option for option in get_args(field.annotation) if get_origin(option) is tuple), field.annotation)
    earlier = [] if before is None else [before]
    if isinstance(before, list):
        earlier = before
    if is_among(name, PARTS) and key:
        last = earlier.pop() if earlier else {}
        parts = [*earlier, (last if isinstance(last, dict) else {"name": last}) | {key: _json_or_text(text)}]
        return parts if parts[1:] else parts[0]
    if key:
        own = text if str in get_args(kind)[1:] else _json_or_text(text)
        return (before if isinstance(before, dict) else {}) | {key: own}
    structured = text.startswith(("[", "{")) and (get_origin(kind) in (dict, tuple) or is_among(name, PARTS + SOURCES))
    value = _json_or_text(text) if structured else text
    if text.lower() == NONE:
        return [] if ... in get_args(kind) else text
    if is_among(name, ("reward", "tools")) and isinstance(value, str) and re.fullmatch(r"[\w.:/]+(, ?[\w.:/]+)+", text):
        value = text.replace(" ", "").split(",")
    if is_among(name, ("reward", "tools")) or (is_among(name, SOURCES) and all(map(names_file, [*earlier, text]))):
        return [*earlier, *(value if isinstance(value, list) else [value])] if earlier else value
    if ... in get_args(kind):  # a list, which each use of its flag adds to
        return earlier + (value if isinstance(value, list) else [text.replace("\\n", "\n").replace("\\t", "\t")])
    if get_origin(kind) is tuple and isinstance(value, str):
        return value.strip("()").split(",")
    if is_among(name, ("template", "system")):
        return re.sub(r"\\n(?!(?:eq?|u|ot|otin|abla|mid)\b)", "\n", text)  # but not LaTeX's
    extends = isinstance(before, dict) and isinstance(value, dict) and not is_among(name, PARTS)
    return before | value if extends else value


def describe_flags(kind: type[RunConfig] = LanguageConfig) -> str:
    lines, heading = [], None
    for name, field in kind.leaves():
        section = name.rpartition(".")[0]
        if section != heading:
            heading = section
            lines.append(f"\n{section or 'settings'}:")
        default = "" if field.is_required() or field.default in (None, (), {}) else f" [{json.dumps(field.default)}]"
        flag = "--" + name.replace("_", "-") + (".NAME" if get_origin(field.annotation) is dict else "")
        about = " ".join(field.description.split())
        lines += textwrap.wrap(f"  {flag:<31} {about}{default}", 110, subsequent_indent=" " * 34)
    return "\n".join(lines)


def _setting(flag: str, kind: type[RunConfig]) -> tuple[str, Any, str]:
    """Return the setting that a flag names, its field and, if that setting is a table, the key in it."""
    domain = IN_A_DOMAIN.match(flag)
    prefix = domain[0] if domain else ""  # The name of a domain keeps its hyphens.
    # Another kind's flag is taken, so that the config can say whose it is.
    kinds = [LanguageConfig] if domain else [*reversed(KINDS.values()), kind]
    fields = {name: field for other in kinds for name, field in other.fields_around(flag).items()}
    name = prefix + flag.removeprefix(prefix).replace("-", "_")
    name = LanguageConfig.ALIASES.get(name, name)
    if name in fields:
        return name, fields[name], ""
    for table, field in fields.items():
        if name.startswith(f"{table}.") and (is_among(table, PARTS) or get_origin(field.annotation) is dict):
            return table, field, (name if is_among(table, PARTS) else flag)[len(table) + 1 :]
    if example := next((setting for setting in fields if setting.startswith(f"{name}.")), None):
        raise BurnishError(f"--{flag} is a section. Name a setting in it, such as --{example.replace('_', '-')}.")
    raise BurnishError(unknown_setting(name, kind, KINDS.values()))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
