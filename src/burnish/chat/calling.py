"""Running the calls in a reply. What goes wrong with one goes back to the model."""

import asyncio
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from burnish.chat.functions import as_tool
from burnish.chat.settings import ChatSettings
from burnish.chat.stage import Stage
from burnish.chat.tools import Tool, Toolbox, ToolError
from burnish.core.errors import BurnishError, first_of, suggestion
from burnish.core.images import BadPicture, as_picture, is_image, source_of
from burnish.core.messages import IMAGE_TYPES, Content, is_image_part, joined, parts_of
from burnish.core.plain import as_json
from burnish.core.records import Message
from burnish.runtime.affinity import ENDS_THE_RUN
from burnish.runtime.jobs import time_limit

log = logging.getLogger("burnish")
NO_CALLS_LEFT = "No tool calls are left. Answer now."


async def gather_tools(given: Sequence[Any]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for each in given:
        if not (isinstance(each, Tool) or callable(each)):
            raise BurnishError(
                f"A tool is {each!r:.60}. Give functions, or only schemas if you run the calls yourself."
            )
        for tool in await each.tools() if isinstance(each, Toolbox) else [as_tool(each) if callable(each) else each]:
            if tools.setdefault(tool.name, tool) is not tool:
                raise BurnishError(f"Two tools are called {tool.name}. Rename one.")
    return tools


async def run_calls(
    stage: Stage, tools: Mapping[str, Tool], calls: Sequence[dict[str, Any]], malformed: Sequence[str]
) -> list[Message]:
    """The messages that answer a reply's calls, which run at the same time."""
    left = stage.tool_uses_left
    stage.tool_uses += len(calls) + len(malformed)
    stage.count(tool_errors=0, tool_successes=0)
    try:
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(_result(stage, tools, call["function"])) for call in calls[:left]]
    except BaseExceptionGroup as errors:
        raise first_of(errors) from None
    results = [task.result() for task in running] + ["Error: this call was not run."] * len(calls[left:])
    messages = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
        for call, result in zip(calls, results, strict=True)
    ]
    if malformed:  # there is no call for a tool's message to answer
        messages.append({"role": "user", "content": "\n".join(f"Error: {text}" for text in dict.fromkeys(malformed))})
    if not stage.tool_uses_left:
        messages[-1]["content"] = joined(messages[-1]["content"], f"\n{NO_CALLS_LEFT}")
    return messages


async def _result(stage: Stage, tools: Mapping[str, Tool], function: Mapping[str, Any]) -> Content:
    settings, name = stage.venue.chat, function["name"]
    tool = tools.get(name)
    seconds = min(math.inf if tool is None or tool.timed else settings.tool_seconds, stage.limits.seconds_left)
    try:
        async with time_limit(None if seconds == math.inf else seconds) as timer:
            if tool is None:
                raise ToolError(f"there is no tool {name}.{suggestion(name, tools)} The tools are: {', '.join(tools)}.")
            parts = _as_parts(await tool.run(function["arguments"]), stage.venue.codec.processor is not None)
        stage.count(tool_successes=1)
    except ENDS_THE_RUN as error:
        stage.fatal = error  # even if the environment catches it
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, BurnishError) and not isinstance(error, BadPicture):  # which the arguments may have caused
            raise
        cause = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        parts = [f"Error: {f'{name} ran out of time.' if timer.expired() else cause}"]
        if not (isinstance(error, ToolError) or timer.expired() or name in stage.venue.failed_tools):
            stage.venue.failed_tools.add(name)
            log.warning(
                "The tool %s failed, and the model is told so. Later failures are only counted:", name, exc_info=True
            )
        stage.count(tool_errors=1)
    most = max(settings.max_result_chars // max(sum(isinstance(part, str) for part in parts), 1), 2)
    return joined([_shortened(part, most) if isinstance(part, str) else part for part in parts])


def _as_parts(result: Any, sees: bool) -> list[Any]:
    """Texts and pictures. Bytes, paths and arrays are data, unless they are wrapped in an image part."""

    def shows(part: Any) -> bool:
        return is_image(source_of(part) if is_image_part(part) else None) or (sees and _kind(part) in IMAGE_TYPES)

    if not any(map(shows, parts := parts_of(result))):
        return [_as_text(result)]
    texts = ["[image]" if shows(part) else part["text"] if _kind(part) == "text" else _as_text(part) for part in parts]
    if not sees:
        return ["".join(texts)]
    return [as_picture(part) if shows(part) else text for part, text in zip(parts, texts, strict=True)]


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _shortened(text: str, most: int) -> str:
    half, over = most // 2, len(text) - most
    return text if over <= 0 else f"{text[:half]}\n[{over} characters left out]\n{text[half + over :]}"


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return str(result)
    plain = to_jsonable_python(result, fallback=as_json, bytes_mode="base64")
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def tool_reward(counts: Mapping[str, int], settings: ChatSettings) -> float:
    """Of the calls that an agent runs for itself, only their number is known."""
    successes, errors = counts.get("tool_successes", 0), counts.get("tool_errors", 0)
    made = successes + errors if "tool_errors" in counts else min(counts.get("tool_calls", 0), settings.max_tool_calls)
    uses = {"call": made, "success": successes, "error": errors + counts.get("malformed_calls", 0)}
    return sum(rate * uses[name] for name, rate in settings.tool_rewards.items())
