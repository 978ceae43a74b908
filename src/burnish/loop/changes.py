"""This module keeps the record of the settings that resumes have changed, and refuses a change that would do nothing.

A change has its `setting`, and the first `step` that it applied to. It also has the values `was` and `now`, unless the
setting holds functions, their arguments, tasks or a model.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from burnish.config.arguments import ARGUMENT_TABLES, FUNCTIONS
from burnish.config.base import RunConfig
from burnish.config.layers import PARTS, SOURCES, is_among, leaves_of
from burnish.config.stored import changed_settings
from burnish.core.code_digest import was_edited
from burnish.core.errors import BurnishError
from burnish.core.references import is_placeholder, is_reference
from burnish.store.folder import RunFolder, read_lines

Change = dict[str, Any]


def changes(
    about: Mapping[str, Any],
    before: RunConfig,
    config: RunConfig,
    code: Mapping[str, str],
    tasks: Mapping[str, str],
    start: int,
) -> list[Change]:
    """Return the run's record of changes, with those added that take effect in the step after `start`.

    `about` is its run.json and `before` its stored config. `code` and `tasks` are the present fingerprints.
    """
    if not start:  # Every step will be taken again.
        return []
    before, config = (_in_effect(each, getattr(config, "evaluates", False)) for each in (before, config))
    kept = [change for change in about.get("changes", ()) if change["step"] <= start]
    # This maps each setting that may differ to the value that step `start` had, in a list that is empty if unknown.
    were: dict[str, list[Any]] = {}
    for change in about.get("changes", ())[len(kept) :]:  # Their steps are taken again.
        were.setdefault(change["setting"], [change["was"]] if "was" in change else [])
    for name in about.get("undone", ()):  # A failed extension took steps with values that the config no longer has.
        were.setdefault(name, [each["now"] for each in kept if each["setting"] == name and "now" in each][-1:])
    for name in changed_settings(before, config):
        were.setdefault(name, _shown(before, name))
    edited = [name for name, was in about.get("code", {}).items() if name not in code or was_edited(was, code[name])]
    for name in (*edited, *(name for name, was in about["fingerprints"].items() if was != tasks[name])):
        were[name] = []
    for name, was in were.items():
        if not (was and (now := _shown(config, name))):
            kept.append({"step": start + 1, "setting": name})
        elif was != now:
            kept.append({"step": start + 1, "setting": name, "was": was[0], "now": now[0]})
    return kept


def dropped(about: Mapping[str, Any], before: RunConfig, config: RunConfig, start: int) -> list[Change]:
    """Return the record of the settings that a change left unread, with those added that step `start` still read.

    The run's config no longer has their values, which a branch from an earlier step needs.
    """
    if not start:
        return []
    unread, was_unread = config.unread(), before.unread()
    kept = [each for each in about.get("dropped", ()) if each["step"] <= start or each["setting"] in unread]
    for name, _, value in leaves_of(_in_effect(before, False)):
        if name in unread and name not in was_unread:
            values = [value] if name in config.MODELS else _shown(_in_effect(before, False), name)
            kept += [{"step": start + 1, "setting": name, "was": was} for was in values]
    return [each | {"step": min(each["step"], start + 1)} for each in kept]


def require_effect(record: Sequence[Change], before: Any, config: Any, start: int, folder: RunFolder) -> None:
    """Refuse a change that the steps after `start` would not follow."""
    about = folder.about()
    new = {change["setting"]: change for change in record if change not in about.get("changes", ())}
    if start == config.steps and (folder.finished_step() == start or "awaits" in about):
        for name, change in new.items():  # A function is let through, so that an edited script can be run again.
            if "now" in change or name == "eval.tasks":
                what = f"{name} is {change['now']!r}" if "now" in change else f"The {name} have changed"
                raise BurnishError(
                    f"{what}, but all {start} steps are taken, so none would use that. Raise steps, or go on from an "
                    "earlier step by `burnish branch`. To score the model in another way, use `burnish eval`."
                )
    optim = config.optim.over(config.steps)
    if optim.decay_steps and optim.lr != before.optim.lr and optim.final_lr == before.optim.final_lr:
        fix = "Set optim.final_lr too, or set optim.schedule to constant."
        if start >= optim.warmup_steps + optim.decay_steps:
            raise BurnishError(f"optim.lr is {optim.lr:g}, but the decay is over, so the rate is optim.final_lr. {fix}")
        if optim.lr < optim.final_lr <= before.optim.lr:
            raise BurnishError(f"optim.lr is {optim.lr:g}, so the rate would rise to {optim.final_lr:g}. {fix}")


def unproven_rewards(folder: RunFolder) -> set[str]:
    """Return the names that a change gave to reward_weights or eval.pass_reward, and that no reward has yet had."""
    names = set()
    for change in folder.changes() if folder.holds_run else ():
        if is_among(change["setting"], ("reward_weights",)):
            names |= change["now"].keys() - change["was"].keys()
        elif change["setting"] == "eval.pass_reward":
            names.add(change["now"])
    rows = (row for path in (folder.metrics_file, folder.evals_file) if names for row in read_lines(path))
    return names - {key.partition("/")[2] for row in rows for key in row if key.startswith(("reward/", "no_value/"))}


def _in_effect(config: Any, evaluates: bool) -> Any:
    """Return a config with the values that it leaves to follow others, so that their changes are recorded too."""
    update = {"optim": config.optim.over(config.steps)}
    if getattr(config.eval, "temperature", 0) is None and evaluates:
        update["eval"] = config.eval.model_copy(update={"temperature": config.rollout.temperature})
    return config.model_copy(update=update)


def _shown(config: RunConfig, setting: str) -> list[Any]:
    """Return a list of a setting's value as JSON data, or an empty list if the record does not hold such a value."""
    value = next((value for name, _, value in leaves_of(config) if name == setting), None)
    if is_among(setting, (*PARTS, *SOURCES)) or setting in (*ARGUMENT_TABLES, *config.MODELS):
        return []
    is_own = is_among(setting, FUNCTIONS) and (
        not isinstance(value, str) or is_reference(value) or is_placeholder(value)
    )
    return [] if is_own else [json.loads(json.dumps(value))]
