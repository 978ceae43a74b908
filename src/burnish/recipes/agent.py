"""This recipe trains an outside agent. `solve` knows only the OpenAI API, and `env` points it at the policy."""

import json
import re
from typing import Any

from burnish.core.errors import need
from burnish.recipes.arithmetic import correct

openai = need("openai", "agent", "The recipe agent")
MOST_TURNS = 3
CALCULATOR = {
    "name": "calculator",
    "description": "Works out a sum.",
    "parameters": {"type": "object", "properties": {"sum": {"type": "string"}}, "required": ["sum"]},
}
# A model this small calls a tool only if it has seen that done.
_CALL = {"id": "example01", "type": "function", "function": {"name": "calculator", "arguments": '{"sum": "7 + 5"}'}}
EXAMPLE = [
    {"role": "user", "content": "What is 7 + 5?"},
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "12"},
    {"role": "assistant", "content": "It is 12."},
]


def calculator(arguments: str) -> str:
    terms = re.fullmatch(r"\s*(\d{1,9})\s*\+\s*(\d{1,9})\s*", str(json.loads(arguments).get("sum")))
    return str(int(terms[1]) + int(terms[2])) if terms else "Error: write the sum as a + b."


def solve(client: Any, model: str, question: str) -> str:
    messages = [*EXAMPLE, {"role": "user", "content": question}]
    for _ in range(MOST_TURNS):
        tools = [{"type": "function", "function": CALCULATOR}]
        message = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": calculator(call.function.arguments)})
    return ""


def env(chat: Any, task: dict[str, Any]) -> float:
    with openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        return correct(solve(client, chat.model, task["prompt"]), task)
