"""A gateway on loopback with a fake model behind it, and requests for each of its three APIs."""

import asyncio
import contextlib
import http.client
import json
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

from burnish.chat.messages import Answer, Reply
from burnish.core.records import Call, Sampling
from burnish.gateway.server import Gateway
from burnish.gateway.settings import GatewaySettings

HI = [{"role": "user", "content": "hi"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": PARAMETERS}
SCHEMA = {"type": "function", "function": FUNCTION}
CHAT, RESPONSES, MESSAGES = PATHS = "/chat/completions", "/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HI, "tools": [SCHEMA]},
    RESPONSES: {"input": "hi", "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {"messages": HI, "tools": [{"name": "weather", "description": "Today's.", "input_schema": PARAMETERS}]},
}


class Fake:
    """With no reply given, it says how many turns it has had."""

    max_tokens = 50

    def __init__(self):
        self.turns, self.reply, self.stop_reason, self.stop_string = [], None, "token", None
        self.before = lambda: asyncio.sleep(0)

    async def answer(self, turn):
        self.turns.append(turn)
        message = {"role": "assistant", **(self.reply or {"content": str(len(self.turns))})}
        await self.before()
        call = Call([1, 2, 3], Sampling(2), [4, 5], [-0.5, -0.25], stop_reason=self.stop_reason)
        return Answer(Reply(message["content"], "", call), message, call, 3, self.stop_string)


@contextlib.contextmanager
def door(**settings):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        with Gateway(GatewaySettings(**settings), "tiny") as gateway:
            yield SimpleNamespace(gateway=gateway, loop=loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def guest(running, shared=False):
    speaker = Fake()
    speaker.access = running.gateway.issue_key(speaker, running.loop, shared=shared)
    return speaker


def send(access, path, body=None, headers=None, method="POST"):
    """The connection, with the request on its way. A dict is laid over a good body."""
    url = urlsplit(access.base_url)
    connection = http.client.HTTPConnection(url.hostname, url.port, timeout=60)
    body = json.dumps(BODIES.get(path, {}) | (body or {})) if isinstance(body, dict | None) else body
    headers = {"Authorization": f"Bearer {access.api_key}"} | (headers or {})
    connection.request(method, url.path + path, body, {name: value for name, value in headers.items() if value})
    return connection


def receive(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    body = json.loads(text) if "json" in response.headers["Content-Type"] else text
    return SimpleNamespace(status=response.status, body=body, headers=response.headers)


def post(*arguments, **keywords):
    return receive(send(*arguments, **keywords))


def user_says(part):
    return [{"role": "user", "content": [part]}]
