"""This module converts between messages and the items of OpenAI's Responses API, in which NeMo Gym writes rollouts."""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from burnish.core.records import Message, Schema, as_conversation, text_of

Json = dict[str, Any]
KINDS = ("message", "reasoning", "function_call", "function_call_output")


def input_of(request: Mapping[str, Any]) -> list[Json]:
    """Return a request's items, with its instructions joined to any leading system messages, as Gym joins them."""
    items = as_conversation(request["input"])
    if not request.get("instructions"):
        return items
    system = [request["instructions"]]
    while items and items[0].get("role") in ("system", "developer"):
        system.append(text_of(items.pop(0)))
    return [{"role": "system", "content": "\n\n".join(system)}, *items]


def schemas_of(request: Mapping[str, Any]) -> list[Schema]:
    keys = ("name", "description", "parameters")
    return [
        {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}
        for tool in request.get("tools") or ()
    ]


def kind_of(item: Mapping[str, Any]) -> str:
    return item.get("type") or "message"


def as_messages(items: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Return the items as messages, one for each reply. Items of kinds that are not in KINDS are skipped."""
    messages: list[Message] = []
    for item in items:
        kind, role = kind_of(item), item.get("role")
        if kind == "function_call_output":
            result = text_of({"content": item["output"]})
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
        elif kind == "message" and role != "assistant":
            messages.append({"role": "system" if role == "developer" else item["role"], "content": text_of(item)})
        elif kind in KINDS:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            reply = messages[-1]
            if kind == "function_call":
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                reply.setdefault("tool_calls", []).append(call)
            elif kind == "reasoning":
                reply["reasoning_content"] = text_of({"content": item.get("summary")})
            else:
                reply["content"] += text_of(item)
    return messages


def as_response(request: Mapping[str, Any], messages: Sequence[Message], truncated: bool) -> Json:
    """Return the replies and the tools' results as the Responses object that a verifier reads."""
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": time.time(),
        "model": "policy",
        "status": "incomplete" if truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
        "output": [item for message in messages for item in _as_items(message)],
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "tool_choice": request.get("tool_choice") or "auto",
        "tools": request.get("tools") or [],
    }


def _as_items(message: Message) -> list[Json]:
    if message["role"] == "tool":
        result = {"call_id": message["tool_call_id"], "output": message["content"]}
        return [{"type": "function_call_output", "id": _new_id("fco"), "status": "completed", **result}]
    items: list[Json] = []
    calls = message.get("tool_calls", ())
    if reasoning := message.get("reasoning_content"):
        items += [{"type": "reasoning", "id": _new_id("rs"), "summary": [{"type": "summary_text", "text": reasoning}]}]
    if message["content"] or not (items or calls):
        parts = [{"type": "output_text", "text": message["content"], "annotations": []}]
        header = {"type": "message", "id": _new_id("msg"), "role": "assistant", "status": "completed"}
        items += [{**header, "content": parts}]
    for call in calls:
        name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)
        items += [{"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}]
    return items


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
