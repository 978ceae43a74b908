"""The routes check a request's key, then its size, then its content, and give each error in the format of its API."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aiohttp import web

from burnish.chat.messages import PromptTooLong
from burnish.core.errors import BurnishError, first_line
from burnish.gateway.completions import Completion
from burnish.gateway.keys import KeyState, Payload, Rejected, once
from burnish.gateway.messages import Messages
from burnish.gateway.responses import Response
from burnish.gateway.wire import Request

log = logging.getLogger("burnish")
APIS: dict[str, type[Request]] = {"/chat/completions": Completion, "/responses": Response, "/messages": Messages}


class Routes:
    """Routes is the HTTP handler. `find` returns a valid key's state, or None for the shared key between batches."""

    def __init__(self, find: Callable[[Sequence[str]], KeyState | None], model: str, max_request_mb: float) -> None:
        self._find, self._model, self._most_bytes = find, model, int(max_request_mb * 2**20)
        self._too_large = f"The request is over {max_request_mb:g} MB. Send less, or raise gateway.max_request_mb."

    def runner(self) -> web.AppRunner:
        app = web.Application(client_max_size=self._most_bytes + 1)
        app.router.add_route("*", "/{path:.*}", self._handle)
        timeouts: dict[str, Any] = {"keepalive_timeout": 75, "shutdown_timeout": 0.5}
        return web.AppRunner(app, access_log=None, handler_cancellation=True, auto_decompress=False, **timeouts)

    async def _handle(self, request: web.Request) -> web.Response:
        path = re.sub(r"^(/+v1)*/+", "/", request.path).rstrip("/")  # Anthropic's SDK adds a /v1 of its own
        api = APIS.get(path) or (Messages if "anthropic-version" in request.headers else Request)
        try:
            return await self._serve(request, path)
        except Rejected as error:
            status, message, code = error.status, str(error), error.code
        except PromptTooLong as error:
            status, code = 400, "context_length_exceeded"
            message = f"The prompt is too long for the maximum context length. {error}"
        except BurnishError as error:
            status, message, code = 400, str(error), None
        except Exception as error:
            log.exception("The gateway could not answer a request.")
            status, message, code = 500, f"{type(error).__name__}: {first_line(error)}", None
        headers = {"x-should-retry": "true", "Retry-After": "1"} if status == 503 else {"x-should-retry": "false"}
        return web.json_response(api.error(status, message, code), status=status, headers=headers)

    async def _serve(self, request: web.Request, path: str) -> web.Response:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        keys = [bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        key_state = self._find(keys)
        if path == "/models" and request.method == "GET":
            return web.json_response(self._models())
        if path not in APIS or request.method != "POST":
            served = ", ".join(f"POST /v1{path}" for path in APIS)
            raise Rejected(405 if path in APIS else 404, f"There is no such route. Use {served} or GET /v1/models.")
        if key_state is None:
            raise Rejected(503, "The run is between two batches. Try again.")
        if (request.content_length or 0) > self._most_bytes:
            raise Rejected(413, self._too_large)
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise Rejected(413, self._too_large) from None
        except (web.RequestPayloadError, ConnectionError):
            raise Rejected(400, "The request's body could not be read.") from None
        work = partial(_answer, APIS[path], body, key_state)
        payload = await once(key_state.attempts, path.encode() + body, request.headers, work)
        return web.Response(body=payload.body, content_type=payload.content_type, charset="utf-8")

    def _models(self) -> dict[str, object]:
        """Return the list of models, with the fields of both the OpenAI and the Anthropic API."""
        name = self._model
        model = {"id": name, "object": "model", "created": 0, "owned_by": "burnish"}
        model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}


async def _answer(api: type[Request], body: bytes, key_state: KeyState) -> Payload:
    request = api.read(body)
    turns = request.turns(key_state)
    response = request.respond(turns[0], await key_state.answer(turns), key_state)
    if request.stream:
        return Payload("".join(request.events(response)).encode(), "text/event-stream")
    return Payload(json.dumps(response).encode(), "application/json")
