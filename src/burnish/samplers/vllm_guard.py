"""This ASGI middleware makes vLLM ask for its key on every route.

vLLM's own check leaves out the routes that replace its weights. This file is copied to where a started engine imports
it. The engine has an environment of its own, so only the standard library may be used here.
"""

import os
import secrets
from typing import Any


class RequireKey:
    def __init__(self, app: Any) -> None:
        self._app, self._expected = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
