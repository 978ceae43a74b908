"""Asking a service for JSON, with bounded attempts and concurrency. No message ever holds the key."""

import asyncio
import json
import os
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from burnish.core.errors import BurnishError, first_line
from burnish.core.settings import Settings

LONGEST_WAIT = 30.0
LARGEST_ANSWER = 2**26
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_gates: weakref.WeakKeyDictionary[object, dict[object, asyncio.Semaphore]] = weakref.WeakKeyDictionary()


class ServiceFailed(BurnishError):
    def __init__(self, message: str, status: int = 0, wait: float = 0) -> None:
        super().__init__(message)
        self.status, self.wait = status, wait

    @property
    def may_pass(self) -> bool:
        return not 300 <= self.status < 500 or self.status in (408, 409, 429)


def _checked(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or re.search(r"(?i)key|token|secret|sig|password", parts.query):
        raise ValueError("it holds a secret, and would be stored with the run. Give the secret as api_key")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("it should begin with http:// or https://")
    return url


Url = Annotated[str, AfterValidator(_checked)]


@dataclass(frozen=True)
class Received:
    status: int
    text: str
    shown: str  # its beginning, fit for a message
    wait: float

    def json(self) -> Any:
        if self.status != 200:
            raise ServiceFailed(f"HTTP {self.status}, {self.shown}", self.status, self.wait)
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            raise ServiceFailed(f"its answer is not JSON: {self.shown}") from None


class Service(Settings):
    """The arguments of whatever may call a URL."""

    url: Url | None = None
    api_key: SecretStr | None = None
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    attempts: int = Field(default=3, ge=1)
    concurrency: int = Field(default=8, ge=1)

    @property
    def authorisation(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key()}"} if self._key() else {}

    @property
    def remote(self) -> bool:
        """Whether a proxy could reach it."""
        return urlsplit(self.url or "").hostname not in LOOPBACK

    def without_key(self, text: str) -> str:
        return text.replace(self._key(), "[key]") if self._key() else text

    async def post(self, route: str, body: Any, timeout: float, read: Callable[[Any], Any]) -> Any:
        """`read` takes the answer apart; if it raises ServiceFailed or finds nothing there, that is an attempt lost."""
        return await self.fetch(route, body, timeout, lambda received: read(received.json()))

    async def fetch(
        self, route: str, body: Any, timeout: float, read: Callable[[Received], Any], cookie_jar: Any = None
    ) -> Any:
        """With no body, a GET. `read` gets the answer whatever its status."""
        gates = _gates.setdefault(asyncio.get_running_loop(), {})
        gate = gates.setdefault((self.url, self.concurrency), asyncio.Semaphore(self.concurrency))
        for attempt in range(self.attempts):
            async with gate:
                try:
                    return _taken_apart(await self._send(route, body, timeout, cookie_jar), read)
                except ServiceFailed as error:
                    failure = error
            if not failure.may_pass or attempt + 1 == self.attempts:
                break
            await asyncio.sleep(min(failure.wait * (2**attempt if failure.status != 429 else 1), LONGEST_WAIT))
        tries = f" in {attempt + 1} attempts" * bool(attempt)
        fix = "Set api_key_env to the variable that holds its key" if failure.status in (401, 403) else "Check it"
        raise ServiceFailed(self.without_key(f"{self.url} failed{tries}: {failure}. {fix}."), failure.status)

    async def _send(self, route: str, body: Any, timeout: float, cookie_jar: Any) -> Received:
        import aiohttp

        parts = urlsplit(self.url or "")
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(route) + route).geturl()
        method, limit = "GET" if body is None else "POST", aiohttp.ClientTimeout(timeout)
        try:
            async with (
                aiohttp.ClientSession(timeout=limit, trust_env=self.remote, cookie_jar=cookie_jar) as session,
                session.request(method, url, json=body, headers=self.authorisation, allow_redirects=False) as response,
            ):
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > LARGEST_ANSWER:
                        raise ServiceFailed(f"its answer is over {LARGEST_ANSWER >> 20} MB")
        except TimeoutError:
            raise ServiceFailed(f"it did not answer within {timeout:g} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise ServiceFailed(first_line(error), wait=0.5) from None
        text = content.decode(errors="replace")
        shown = " ".join(self.without_key(text[:5000]).split())[:300]
        asked = response.headers.get("Retry-After", "")
        return Received(response.status, text, shown, int(asked) if asked.isdigit() else 0.5)

    def _key(self) -> str:
        return (self.api_key.get_secret_value() if self.api_key else os.environ.get(self.api_key_env or "", "")).strip()


def _taken_apart(received: Received, read: Callable[[Received], Any]) -> Any:
    try:
        return read(received)
    except (LookupError, TypeError, AttributeError):
        raise ServiceFailed(f"its answer has another form: {received.shown:.150}") from None
