"""This module serves the page. A request names a run by number, and a file only by a name that `Confined` knows.

Every address carries the server's token. A cookie would not do, since a browser sends it to every port of a machine.
"""

import asyncio
import contextlib
import hashlib
import ipaddress
import re
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from aiohttp import web
from aiohttp.typedefs import Handler

from burnish.core.errors import BurnishError, first_line
from burnish.viewer import episodes
from burnish.viewer.overview import names_of, overview, version
from burnish.viewer.reading import Confined, stamp, to_json
from burnish.viewer.report import TYPES, policy, read_assets

USUAL_PORT = 8787
ANSWER_SECONDS = 0.25  # After this long, the remaining batches wait for the page's next request.
_SELF = "'self'"
_ASSET_LINK = re.compile(r'(?:from |href=|src=)"[\w./]+\.(?:js|css)(?=")')
HEADERS = {
    "Content-Security-Policy": policy(script=_SELF, style=_SELF, connect=_SELF, media=_SELF, img=f"{_SELF} data:")
    + "; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Routes:
    """This class holds the viewer's HTTP handlers, and the token that each request must carry."""

    def __init__(self, folders: Sequence[Confined], host: str) -> None:
        self._folders, self._names, self._host = folders, names_of(folders), host
        self.token = secrets.token_hex(16)
        with_token = rf"\g<0>?token={self.token}"
        self._assets = {name: _ASSET_LINK.sub(with_token, text) for name, text in read_assets().items()}
        self._overview = lru_cache(len(folders))(lambda n, _: to_json(overview(folders[n], self._names[n])))
        self._rows = lru_cache(2**15)(lambda folder, batch, _: to_json(episodes.rows(folder, batch)))

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        run = r"/runs/{run:[0-9]{1,4}}"
        app.router.add_get("/versions", self._versions)
        app.router.add_get(run, self._get_overview)
        app.router.add_get(f"{run}/rows", self._get_rows)
        app.router.add_get(f"{run}/episodes", self._get_episodes)
        app.router.add_get(run + "/files/{name:.+}", self._get_file)
        app.router.add_get(r"/{name:[\w.]*}", self._get_asset)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), self.token.encode()):
            raise web.HTTPUnauthorized(text="Open the whole address that burnish view printed, with its token.")
        if not self._is_ours(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text="Open the address that burnish view printed, or use localhost.")
        response = await handler(request)
        response.headers.update(HEADERS)
        return response

    def _is_ours(self, header: str) -> bool:
        """Return whether a Host header names this server, on any port, since a tunnel may change the port."""
        # This stops DNS rebinding: another site can reach a local port only under a name of its own.
        name = (header[1:].partition("]") if header.startswith("[") else header.partition(":"))[0].lower()
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback or not is_loopback(self._host)
        return name in ("localhost", self._host.lower())

    def _number(self, request: web.Request) -> int:
        if (number := int(request.match_info["run"])) >= len(self._folders):
            raise web.HTTPNotFound
        return number

    async def _versions(self, _: web.Request) -> web.Response:
        versions = (f"{folder.path} {version(folder)}".encode(errors="replace") for folder in self._folders)
        return await _answer(lambda: to_json([hashlib.sha256(each).hexdigest()[:16] for each in versions]))

    async def _get_overview(self, request: web.Request) -> web.Response:
        number = self._number(request)
        return await _answer(lambda: self._overview(number, version(self._folders[number])))

    async def _get_rows(self, request: web.Request) -> web.Response:
        folder, search = self._folders[self._number(request)], request.query.get("search", "")

        def first_batches() -> str:
            found, began = [], time.monotonic()
            for batch in request.query.get("batches", "").split(","):
                file = None if search else folder.batch_file(batch)
                rows = self._rows(folder, batch, stamp(file)) if file else to_json(episodes.rows(folder, batch, search))
                found.append(rows)
                if time.monotonic() - began > ANSWER_SECONDS:
                    break
            return f"[{','.join(found)}]"

        return await _answer(first_batches)

    async def _get_episodes(self, request: web.Request) -> web.Response:
        folder, ids = self._folders[self._number(request)], request.query.get("ids", "").split(",")
        return await _answer(lambda: to_json([episodes.episode(folder, id_, "tokens" in request.query) for id_ in ids]))

    async def _get_file(self, request: web.Request) -> web.StreamResponse:
        if (found := self._folders[self._number(request)].media(request.match_info["name"])) is None:
            raise web.HTTPNotFound
        return web.FileResponse(found[0], headers={"Content-Type": found[1]})

    async def _get_asset(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"] or "index.html") not in self._assets:
            raise web.HTTPNotFound
        return web.Response(text=self._assets[name], content_type=TYPES[name.rpartition(".")[2]])


async def _answer(work: Callable[[], str]) -> web.Response:
    return web.Response(text=await asyncio.to_thread(work), content_type="application/json")


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def listen(host: str, port: int | None) -> socket.socket:
    """Return a listening socket. With no port given, use the usual one, or any free one if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with contextlib.suppress(OSError, TypeError):
            return socket.create_server((host, USUAL_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, OverflowError, TypeError) as error:
        reason = first_line(error).partition(" (while")[0]
        raise BurnishError(
            f"The viewer cannot listen on {host}, port {port or USUAL_PORT}: {reason}. Choose another --port or --host."
        ) from None


def serve(routes: Routes, listener: socket.socket) -> None:
    """Serve the page until Ctrl-C or SIGTERM."""
    web.run_app(routes.application(), sock=listener, print=None, access_log=None, shutdown_timeout=1)
