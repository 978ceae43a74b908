"""Asking a service for JSON, with bounded attempts and concurrency. No message ever holds the key.

A request waits for one of its service's places. It keeps that place while it waits out a rate limit, so that a service
which is short of capacity is not asked by all the others meanwhile.
"""

import asyncio
import contextlib
import email.utils
import itertools
import json
import logging
import math
import os
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from burnish.core.errors import BurnishError, first_line
from burnish.core.settings import Settings
from burnish.runtime.jobs import queueing

log = logging.getLogger("burnish")
FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0  # seconds between two requests, where the service names none
RATE_LIMIT_SECONDS = 900.0  # for which a rate limit is waited out
LONG_PAUSE_SECONDS = 10.0  # after which that is worth a warning
LARGEST_ANSWER = 2**26
LOOPBACK = ("localhost", "127.0.0.1", "::1")
_gates: weakref.WeakKeyDictionary[object, dict[object, "_Gate"]] = weakref.WeakKeyDictionary()


class ServiceFailed(BurnishError):
    def __init__(self, message: str, status: int = 0, wait: float = 0, told_to_wait: float = 0) -> None:
        """`wait` is the pause before the next attempt. `told_to_wait` is the one that the service asked for."""
        super().__init__(message)
        self.status, self.wait, self.told_to_wait = status, wait, told_to_wait

    @property
    def is_rate_limit(self) -> bool:
        """Whether the service would take the same request later. An empty account also answers 429, and would not."""
        busy = self.status in (429, 529) or (self.status == 503 and self.told_to_wait > 0)
        return busy and not re.search(r"(?i)insufficient_quota|request too large", str(self))

    @property
    def may_pass(self) -> bool:
        return not 300 <= self.status < 500 or self.status in (408, 409)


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
    told_to_wait: float  # seconds, or 0

    def json(self) -> Any:
        if self.status != 200:
            raise ServiceFailed(f"HTTP {self.status}, {self.shown}", self.status, FIRST_WAIT, self.told_to_wait)
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            raise ServiceFailed(f"its answer is not JSON: {self.shown}") from None


class _Gate:
    """What the requests to one service share."""

    def __init__(self, url: str | None, places: int) -> None:
        self._url, self._places = url, asyncio.Semaphore(places)
        self._limited_since: float | None = None  # if the service has taken no request since then
        self._warned = False

    async def ask(self, request: Callable[[], Awaitable[Any]]) -> Any:
        """Make a request, and again for as long as it meets a rate limit. Neither wait is on an episode's clock."""
        with queueing():
            await self._places.acquire()
        began = time.monotonic()
        try:
            for refusals in itertools.count():
                try:
                    answer = await request()
                except ServiceFailed as error:
                    if not error.is_rate_limit:
                        raise
                    await self._wait_out(error, began, min(FIRST_WAIT * 2 ** min(refusals, 30), LONGEST_WAIT))
                else:
                    self._limited_since = None
                    return answer
        finally:
            self._places.release()

    async def _wait_out(self, error: ServiceFailed, began: float, backoff: float) -> None:
        now, wait = time.monotonic(), error.told_to_wait or backoff
        self._limited_since = self._limited_since or now
        total = now + wait - min(began, self._limited_since)
        if total > RATE_LIMIT_SECONDS:
            raise ServiceFailed(f"its rate limit lasts over {RATE_LIMIT_SECONDS / 60:g} minutes ({error})", 429)
        if total > LONG_PAUSE_SECONDS and not self._warned:
            self._warned = True
            log.warning("%s is at its rate limit, so requests wait. A higher limit there would save time.", self._url)
        with queueing():
            await asyncio.sleep(wait)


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
        gate = gates.setdefault((self.url, self.concurrency), _Gate(self.url, self.concurrency))

        async def request() -> Any:
            return _taken_apart(await self._send(route, body, timeout, cookie_jar), read)

        for attempt in range(self.attempts):
            try:
                return await gate.ask(request)
            except ServiceFailed as error:
                failure = error
            if not failure.may_pass or attempt + 1 == self.attempts:
                break
            await asyncio.sleep(min(failure.told_to_wait or failure.wait * 2**attempt, LONGEST_WAIT))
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
            raise ServiceFailed(first_line(error), wait=FIRST_WAIT) from None
        text = content.decode(errors="replace")
        shown = " ".join(self.without_key(text[:5000]).split())[:300]
        return Received(response.status, text, shown, told_to_wait(response.headers))

    def _key(self) -> str:
        return (self.api_key.get_secret_value() if self.api_key else os.environ.get(self._key_variable(), "")).strip()

    def _key_variable(self) -> str:
        return self.api_key_env or ""


def told_to_wait(headers: Mapping[str, str]) -> float:
    """Return the seconds that an answer asks its client to wait, or 0. They come as a number or as a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with contextlib.suppress(ValueError):
            if 0 < (seconds := unit * float(headers.get(name, ""))) < math.inf:
                return seconds
    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(headers.get("retry-after", ""))
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0.0)
    return 0.0


def _taken_apart(received: Received, read: Callable[[Received], Any]) -> Any:
    try:
        return read(received)
    except (LookupError, TypeError, AttributeError):
        raise ServiceFailed(f"its answer has another form: {received.shown:.150}") from None
