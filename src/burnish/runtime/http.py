"""This module makes HTTP requests, with bounded attempts and concurrency. No error message ever holds the API key.

A request to a Service first waits for one of the service's slots. It keeps that slot while it waits out a rate limit,
so that the other requests do not reach a service that is short of capacity.
"""

import asyncio
import contextlib
import email.utils
import functools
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
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from burnish.core.errors import BurnishError, first_line
from burnish.core.settings import Settings
from burnish.runtime.jobs import queueing

log = logging.getLogger("burnish")
FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0  # These bound the seconds between two requests, where the service names no pause.
RATE_LIMIT_SECONDS = 900.0  # A rate limit is waited out for this long,
LONG_PAUSE_SECONDS = 10.0  # with a warning after this long.
LARGEST_ANSWER = 2**26
LOOPBACK = ("localhost", "127.0.0.1", "::1")
# A semaphore belongs to one event loop, so each loop has its own limiters.
_limiters: weakref.WeakKeyDictionary[object, dict[object, "_Limiter"]] = weakref.WeakKeyDictionary()


class ServiceFailed(BurnishError):
    """A request failed. `wait` is our first pause before a retry, and `retry_after` is the pause that was asked for."""

    def __init__(self, message: str, status: int = 0, wait: float = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.wait, self.retry_after = status, wait, retry_after


def _is_rate_limit(error: BaseException) -> bool:
    """Return whether the service would take the same request later. An empty account answers 429 too, and would not."""
    if not isinstance(error, ServiceFailed) or re.search(r"(?i)insufficient_quota|request too large", str(error)):
        return False
    return error.status in (429, 529) or (error.status == 503 and error.retry_after > 0)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, ServiceFailed) and (not 300 <= error.status < 500 or error.status in (408, 409))


def _backoff(state: RetryCallState) -> float:
    """Return the seconds to wait after a failed attempt: what the service asked for, or else a pause that doubles."""
    error = _error_of(state)
    return min(error.retry_after or error.wait * 2 ** min(state.attempt_number - 1, 30), LONGEST_WAIT)


def _error_of(state: RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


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
    """A Received is an HTTP response. `shown` is the start of its text without the key, fit for an error message."""

    status: int
    content_type: str
    text: str
    shown: str
    retry_after: float

    def json(self) -> Any:
        """Return the parsed body, or raise ServiceFailed unless the response is a 200 that holds JSON."""
        if self.status != 200:
            raise ServiceFailed(f"HTTP {self.status}, {self.shown:.300}", self.status, FIRST_WAIT, self.retry_after)
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            raise ServiceFailed(f"its answer is not JSON: {self.shown:.300}") from None


async def send(
    url: str, body: Any, key: str, timeout: float | None, jar: Any = None, most_bytes: float = LARGEST_ANSWER
) -> Received:
    """POST `body` as JSON, or GET if it is None, and return the response whatever its status.

    Redirects are not followed, so the key reaches no other host. Each request has its own connection, so cancelling
    it aborts that request at the server, and no other.
    """
    import aiohttp

    method, headers, content = "GET" if body is None else "POST", _bearer(key), bytearray()
    try:
        connector, limit = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(timeout)
        session = aiohttp.ClientSession(connector=connector, timeout=limit, trust_env=_is_remote(url), cookie_jar=jar)
        async with session, session.request(method, url, json=body, headers=headers, allow_redirects=False) as response:
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > most_bytes:
                    raise ServiceFailed(f"its answer is over {most_bytes / 2**20:g} MB")
    except TimeoutError:
        raise ServiceFailed(f"it did not answer within {timeout or math.inf:g} s") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise ServiceFailed(_redacted(first_line(error), key), wait=FIRST_WAIT) from None
    text = content.decode(errors="replace")
    shown = " ".join(_redacted(text[:5000], key).split())[:400]
    return Received(response.status, response.content_type, text, shown, _retry_after(response.headers))


def _is_remote(url: str) -> bool:
    """Return whether the environment's proxy applies to a URL. No proxy could reach this machine's loopback."""
    return urlsplit(url).hostname not in LOOPBACK


def _bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def _redacted(text: str, key: str) -> str:
    return text.replace(key, "[key]") if key else text


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a response asks its client to wait, or 0. They come as a number or as a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with contextlib.suppress(ValueError):
            if 0 < (seconds := unit * float(headers.get(name, ""))) < math.inf:
                return seconds
    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(headers.get("retry-after", ""))
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0.0)
    return 0.0


class _Limiter:
    """A _Limiter bounds the concurrent requests to one service, and makes them wait out its rate limit."""

    def __init__(self, url: str | None, slots: int) -> None:
        self._url, self._slots = url, asyncio.Semaphore(slots)
        self._limited_since: float | None = None  # The service has accepted no request since this time.
        self._warned = False

    async def run(self, request: Callable[[], Awaitable[Any]]) -> Any:
        """Make a request, and repeat it while it meets a rate limit. No wait counts towards an episode's timeout."""
        with queueing():
            await self._slots.acquire()
        pause = functools.partial(self._pause, time.monotonic())
        retrying = AsyncRetrying(self._sleep, wait=pause, retry=retry_if_exception(_is_rate_limit))
        try:
            answer: Any = await retrying(request)
        finally:
            self._slots.release()
        self._limited_since = None
        return answer

    def _pause(self, began: float, state: RetryCallState) -> float:
        """Return the seconds to wait after a refusal, or raise ServiceFailed if the rate limit would last too long."""
        now, error = time.monotonic(), _error_of(state)
        wait = error.retry_after or _backoff(state)
        self._limited_since = self._limited_since or now
        total = now + wait - min(began, self._limited_since)
        if total > RATE_LIMIT_SECONDS:
            raise ServiceFailed(f"its rate limit lasts over {RATE_LIMIT_SECONDS / 60:g} minutes ({error})", 429)
        if total > LONG_PAUSE_SECONDS and not self._warned:
            self._warned = True
            log.warning("%s is at its rate limit, so requests wait. A higher limit there would save time.", self._url)
        return wait

    async def _sleep(self, seconds: float) -> None:
        with queueing():
            await asyncio.sleep(seconds)


class Service(Settings):
    """A Service holds the settings of a reward, tool or sandbox that may call a URL, and makes its requests."""

    url: Url | None = None
    api_key: SecretStr | None = None
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    attempts: int = Field(default=3, ge=1)
    concurrency: int = Field(default=8, ge=1)

    @property
    def authorisation(self) -> dict[str, str]:
        return _bearer(self._key())

    @property
    def remote(self) -> bool:
        return _is_remote(self.url or "")

    def without_key(self, text: str) -> str:
        return _redacted(text, self._key())

    async def post(self, route: str, body: Any, timeout: float, read: Callable[[Any], Any]) -> Any:
        """Post `body`, and return what `read` makes of the JSON in the response."""
        return await self.fetch(route, body, timeout, lambda received: read(received.json()))

    async def fetch(
        self, route: str, body: Any, timeout: float, read: Callable[[Received], Any], cookie_jar: Any = None
    ) -> Any:
        """Send a request, and return what `read` makes of the response. A failure of `read` also costs an attempt."""
        parts = urlsplit(self.url or "")
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(route) + route).geturl()
        limiters = _limiters.setdefault(asyncio.get_running_loop(), {})
        limiter = limiters.setdefault((self.url, self.concurrency), _Limiter(self.url, self.concurrency))

        async def request() -> Any:
            received = await send(url, body, self._key(), timeout, cookie_jar)
            try:
                return read(received)
            except (LookupError, TypeError, AttributeError):
                raise ServiceFailed(f"its answer has another form: {received.shown:.150}") from None

        stop, retry = stop_after_attempt(self.attempts), retry_if_exception(_is_transient)
        retrying = AsyncRetrying(asyncio.sleep, stop, _backoff, retry, reraise=True)
        try:
            return await retrying(limiter.run, request)
        except ServiceFailed as error:
            attempts = retrying.statistics["attempt_number"]
            failed = f"failed in {attempts} attempts" if attempts > 1 else "failed"
            fix = "Set api_key_env to the variable that holds its key" if error.status in (401, 403) else "Check it"
            raise ServiceFailed(self.without_key(f"{self.url} {failed}: {error}. {fix}."), error.status) from None

    def _key(self) -> str:
        return (self.api_key.get_secret_value() if self.api_key else os.environ.get(self._key_variable(), "")).strip()

    def _key_variable(self) -> str:
        return self.api_key_env or ""


def is_openai_url(url: str | None) -> bool:
    """Return whether a URL is that of OpenAI's own API over HTTPS. A URL that is missing or malformed is not."""
    return re.match(r"(?ai)https://([\w-]+\.)*api\.openai\.com(:\d+)?([/?#]|$)", url or "") is not None
