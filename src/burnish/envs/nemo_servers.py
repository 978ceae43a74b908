"""This module finds NeMo Gym's servers through its head server, and holds one rollout's session with a server."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from burnish.chat.tools import ToolError
from burnish.core.errors import BurnishError, suggestion
from burnish.runtime.http import LOOPBACK, Received, Service, ServiceFailed

AGENT, RESOURCES, ENVIRONMENT = "responses_api_agents", "resources_servers", "environment_servers"
PLAIN_AGENTS = ("simple_agent", "gymnasium_agent")  # burnish can run these agents' loops in their place.
HEAD_SECONDS, CLOSING_SECONDS = 60.0, 10.0


@dataclass(frozen=True)
class Server:
    """A Server is one of Gym's agents, resources servers or environment servers, as the head's config lists it."""

    name: str
    kind: str
    program: str
    url: str
    settings: Mapping[str, Any]

    def uses(self, role: str) -> str | None:
        return (self.settings.get(role) or {}).get("name")


@dataclass(frozen=True)
class Gym:
    """A Gym holds the servers of a running NeMo Gym, and the URL at which it calls the policy."""

    servers: Mapping[str, Server]
    policy_url: Any

    def runner(self, name: str | None) -> Server:
        """Return the server whose /run route plays a row."""
        server = self._named(name)
        if server.kind == RESOURCES:
            agents = [each for each in self._of(AGENT) if each.uses("resources_server") == server.name]
            if len(agents) != 1:
                raise BurnishError(
                    f"{len(agents)} of Gym's agents use {server.name}. Name one as nemo_gym.server, or set "
                    'nemo_gym.driver = "burnish".'
                )
            server = agents[0]
        # Such an environment server runs the episode itself, and its agent may have no /run that works.
        fronts = (each for each in self._of(ENVIRONMENT) if each.program == "single_agent_turn_legacy")
        return next((each for each in fronts if each.uses("agent_server") == server.name), server)

    def resources(self, name: str | None) -> tuple[Server, int | None]:
        """Return the server that holds a row's tools and verifier, and its agent's limit on replies."""
        server = self._named(name)
        resources = server.uses("resources_server")
        if server.kind == ENVIRONMENT:
            server = self._named(server.uses("agent_server"))
        if server.kind == RESOURCES:
            return server, None
        resources = resources or server.uses("resources_server")
        if server.program not in PLAIN_AGENTS or resources is None:
            raise BurnishError(
                f'{server.name} ({server.program}) has a loop of its own. Set nemo_gym.driver = "gym", or name a '
                "resources server as nemo_gym.server."
            )
        return self._named(resources), server.settings.get("max_steps")

    def _of(self, kind: str) -> list[Server]:
        return [server for server in self.servers.values() if server.kind == kind]

    def _named(self, name: str | None) -> Server:
        choices = self._of(AGENT) or self._of(RESOURCES)
        if name is None and len(choices) == 1:
            return choices[0]
        if name is not None and name in self.servers:
            return self.servers[name]
        cause = "The row has no agent_ref" if name is None else f"Gym has no server called {name}"
        raise BurnishError(
            f"{cause}.{suggestion(name or '', self.servers)} "
            f"Set nemo_gym.server to one of: {', '.join(server.name for server in choices)}."
        )


async def discover(url: str) -> Gym | None:
    """Return the Gym whose head is at `url`, or None. Call it for each episode, as ports change when Gym restarts."""

    def read(received: Received) -> Gym | None:
        return None if received.status == 404 else _read_config(received.json(), url)

    try:
        return await Service(url=url).fetch("/global_config_dict_yaml", None, HEAD_SECONDS, read)
    except ServiceFailed as error:
        raise ServiceFailed(f"NeMo Gym at {error} Gym must be running first.", error.status) from None


@functools.lru_cache(maxsize=8)
def _read_config(text: str, head: str) -> Gym:
    import yaml  # type: ignore[import-untyped]

    try:
        config = yaml.safe_load(text)
        found = [
            Server(name, kind, program, _address(head, settings["host"], settings["port"]), settings)
            for name, instance in config.items()
            for kind in (AGENT, RESOURCES, ENVIRONMENT)
            if isinstance(instance, dict) and isinstance(instance.get(kind), dict)
            for program, settings in instance[kind].items()
            if "port" in settings
        ]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        found = []
    if not found:  # The text holds API keys, so no message may quote it.
        raise ServiceFailed("its answer lists no server of NeMo Gym's", 400)
    return Gym({server.name: server for server in found}, config.get("policy_base_url"))


def _address(head: str, host: str, port: int) -> str:
    """Return a server's URL. A loopback or wildcard host in Gym's config stands for the head's machine."""
    host = urlsplit(head).hostname or host if host in (*LOOPBACK, "0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Session:
    """A Session is one rollout's link to its state on a server, by cookie. Requests change it, so none is retried."""

    def __init__(self, url: str, concurrency: int, timeout: float) -> None:
        import aiohttp

        self._service, self._timeout = Service(url=url, attempts=1, concurrency=concurrency), timeout
        self._cookies = aiohttp.CookieJar(unsafe=True)  # A safe jar ignores cookies from an IP address.
        self._in_order = asyncio.Lock()

    async def post(self, route: str, body: Any, read: Callable[[Any], Any] = lambda answer: answer) -> Any:
        return await self._request(route, body, lambda received: read(received.json()))

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        received = await self._request(f"/{quote(name, safe='')}", arguments, lambda received: received)
        if received.status >= 400:  # Gym's tools refuse their arguments with an HTTP error.
            raise ToolError(received.text)
        return received.text

    async def close(self, route: str) -> None:
        """Ask the server to end the session. Most hold nothing and refuse, which does not affect the score."""
        with contextlib.suppress(ServiceFailed, TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await self.post(route, {})

    async def _request(self, route: str, body: Any, read: Callable[[Received], Any]) -> Any:
        async with self._in_order:
            try:
                return await self._service.fetch(route, body, self._timeout, read, self._cookies)
            except ServiceFailed as error:
                raise ServiceFailed(f"NeMo Gym's {route} at {error}", error.status) from None
