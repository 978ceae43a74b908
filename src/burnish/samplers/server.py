"""What vLLM and SGLang have in common: the HTTP exchange, and the calls that a sampler needs from either."""

import contextlib
import json
import math
import resource
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from burnish.core.errors import BurnishError
from burnish.core.records import Request
from burnish.runtime.http import ServiceFailed, send

CONTROL_SECONDS = 1800.0  # enough to read a large model from a slow disk
PROBE_SECONDS = 30.0
MOST_IN_FLIGHT = 8192
USUAL_SHARE = 0.3  # of the memory of a GPU that also holds the learner


class Lost(BurnishError):
    """The engine is gone, or no longer has the weights that it was given."""


class Refused(BurnishError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Piece:
    """What one request sampled. `end` is stop, length or abort."""

    end: str = "abort"
    ids: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    kept_ids: list[list[int]] | None = None


@dataclass(frozen=True)
class Needs:
    """What a run asks of an engine that is started for it."""

    dtype: str
    context_length: int | None
    truncates: bool  # by top-k
    broadcast: bool
    shares_gpu: bool
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    memory_share: float = USUAL_SHARE  # if it shares a GPU


class Server(ABC):
    """One engine's routes."""

    name: ClassVar[str]
    control_fix: ClassVar[str]  # for one that does not let its weights be replaced
    logp_fix: ClassVar[str]  # for one whose log-probabilities ignore the temperature
    mask_fix: ClassVar[str]  # for one that does not say which ids top-k kept
    lora_fix: ClassVar[str]  # for one that does not take an adapter
    lora_routes: ClassVar[str] = ""  # what they begin with
    share_flag: ClassVar[str]  # the argument that sets its share of a GPU's memory
    share_is_of_total: ClassVar[bool]  # or else of what is free as it starts

    def __init__(self, url: str = "", key: str = "", adapts: bool = False) -> None:
        """One that `adapts` keeps its base, and is given adapters."""
        self.url, self.key, self.adapts = url.rstrip("/").removesuffix("/v1"), key, adapts
        self.adapter = ""  # the name of the one that it was last given
        self.label = ""  # of the weights that it was last given

    def __str__(self) -> str:
        return f"{self.name} at {self.url}"

    @abstractmethod
    def arguments(self, model: str, needs: Needs) -> list[str]:
        """For a Python interpreter, less the address."""

    @abstractmethod
    def environment(self, cache: Path) -> dict[str, str]: ...

    @abstractmethod
    async def greet(self) -> bool:
        """Find out what it can do, and whether it is asleep. Raises Lost until it is up."""

    @abstractmethod
    async def require_same(self) -> None:
        """Raises Lost unless it is still the process that was last given weights."""

    @abstractmethod
    async def generate(self, name: str, request: Request, stop_ids: Collection[int]) -> Piece:
        """Raises Lost unless the tokens came from the weights that bear our label."""

    @abstractmethod
    async def abort(self, name: str | None = None) -> None:
        """One request, or all. Each answers with what it has so far."""

    @abstractmethod
    async def pause(self) -> None: ...

    @abstractmethod
    async def resume(self, label: str) -> None:
        """With an empty cache, and its new weights labelled."""

    @abstractmethod
    async def read(self, folder: Path) -> None: ...

    @abstractmethod
    async def sleep(self) -> None:
        """The weights are dropped too, since new ones always follow. A base for adapters is kept on the host."""

    @abstractmethod
    async def wake(self, weights: bool) -> None:
        """The room for the weights, or for all the rest."""

    async def read_adapter(self, folder: Path) -> None:
        """Under a new name each time, since an engine keys its cache by that."""
        if self.adapter:
            with contextlib.suppress(Refused):  # it was started again, and has none
                await self.ask(f"{self.lora_routes}/unload_lora_adapter", {"lora_name": self.adapter})
        self.adapter = f"burnish-{secrets.token_hex(8)}"
        try:
            await self.ask(
                f"{self.lora_routes}/load_lora_adapter", {"lora_name": self.adapter, "lora_path": str(folder)}
            )
        except Refused as error:
            raise BurnishError(f"{error} {self.lora_fix}") from None

    async def ask(self, route: str, body: Any = None, seconds: float | None = CONTROL_SECONDS) -> Any:
        """With no body, a GET. Each has a connection of its own, so closing that aborts the request and no other."""
        try:
            answer = await send(self.url + route, body, self.key or "", seconds, most_bytes=math.inf)
        except ServiceFailed as error:
            raise Lost(f"{self} did not answer {route}: {error}") from None
        if answer.status == 200:
            return json.loads(answer.text) if answer.content_type == "application/json" else answer.text
        said = f"{self} answered {route} with HTTP {answer.status}: {answer.shown}"
        if answer.status >= 500:
            raise Lost(said)
        fix = "Set sampler.api_key_env to the variable that holds its key." * (answer.status in (401, 403))
        fix += f" {self.control_fix}" * (answer.status in (403, 404))
        raise Refused(f"{said}. {fix.strip()}".strip(), answer.status)

    async def ask_if_there(self, route: str, body: Any = None) -> Any:
        """None from a release that has no such route."""
        try:
            return await self.ask(route, body)
        except Refused as error:
            if error.status != 404:
                raise
            return None

    def require_label(self, labels: Collection[str | None]) -> None:
        if set(labels) != {self.label}:
            raise Lost(f"{self} has other weights than it was given: it was restarted, or another run uses it")


def truncates(request: Request) -> bool:
    return request.sampling.top_k is not None and request.sampling.temperature > 0


def allow_connections(engines: int) -> int:
    """How many requests each engine may have in flight. Each takes a file descriptor, and 1,024 is a common limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MOST_IN_FLIGHT * engines
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return max(limit // (2 * engines), 1)
