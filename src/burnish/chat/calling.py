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
from burnish.core.plain import as_json
from burnish.core.records import Message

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
    left = max(stage.venue.chat.max_tool_calls - stage.tool_uses, 0)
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
    if stage.tool_uses >= stage.venue.chat.max_tool_calls:
        messages[-1]["content"] += f"\n{NO_CALLS_LEFT}"
    return messages


async def _result(stage: Stage, tools: Mapping[str, Tool], function: Mapping[str, Any]) -> str:
    settings, name = stage.venue.chat, function["name"]
    tool = tools.get(name)
    seconds = min(math.inf if tool is None or tool.timed else settings.tool_seconds, stage.limits.seconds_left)
    timer = asyncio.timeout(None if seconds == math.inf else seconds)
    try:
        async with timer:
            if tool is None:
                raise ToolError(f"there is no tool {name}.{suggestion(name, tools)} The tools are: {', '.join(tools)}.")
            text = _as_text(await tool.run(function["arguments"]))
        stage.count(tool_successes=1)
    except BurnishError:
        raise
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        text = f"Error: {f'{name} ran out of time.' if timer.expired() else cause}"
        if not (isinstance(error, ToolError) or timer.expired() or name in stage.venue.failed_tools):
            stage.venue.failed_tools.add(name)
            log.warning(
                "The tool %s failed, and the model is told so. Later failures are only counted:", name, exc_info=True
            )
        stage.count(tool_errors=1)
    half, over = settings.max_result_chars // 2, len(text) - settings.max_result_chars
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
