"""`Server` is the interface to an inference engine over HTTP. vllm.py and sglang.py implement it."""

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
from burnish.core.targets import Array
from burnish.models.replay import Routing
from burnish.runtime.http import ServiceFailed, send

CONTROL_SECONDS = 1800.0  # enough to read a large model from a slow disk
PROBE_SECONDS = 30.0
MOST_IN_FLIGHT = 8192
USUAL_SHARE = 0.3  # the engine's fraction of the memory of a GPU that also holds the learner


class EngineLost(BurnishError):
    """The engine is gone, or no longer has the weights that it was given."""


class Refused(BurnishError):
    """The engine answered with an HTTP status that is neither 200 nor a server error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Generation:
    """A Generation holds the tokens that one HTTP request sampled. `end` is stop, length or abort."""

    end: str = "abort"
    ids: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    kept_ids: list[list[int]] | None = None
    routes: Array | None = None  # [tokens read, layers, chosen], or the same numbers in one row


@dataclass(frozen=True)
class EngineNeeds:
    dtype: str
    context_length: int | None
    truncates: bool  # whether sampling uses top-k
    broadcast: bool
    shares_gpu: bool
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    memory_share: float = USUAL_SHARE  # the engine's fraction of a shared GPU


class Server(ABC):
    """A Server is the client of one engine. Each `*_fix` is the advice that an error message gives about it."""

    name: ClassVar[str]
    control_fix: ClassVar[str]  # if the engine does not let its weights be replaced
    logp_fix: ClassVar[str]  # if its log-probabilities ignore the temperature
    mask_fix: ClassVar[str]  # if it does not say which ids top-k kept
    lora_fix: ClassVar[str]  # if it does not take an adapter
    plain_routing_flag: ClassVar[str]  # the arguments that choose a kernel for experts whose routing can be reported
    lora_routes: ClassVar[str] = ""  # the prefix of the routes for adapters
    share_flag: ClassVar[str]  # the argument that sets the engine's fraction of a GPU's memory
    share_is_of_total: ClassVar[bool]  # whether that is a fraction of all the memory, or of what is free at the start

    def __init__(self, url: str = "", key: str = "", adapts: bool = False) -> None:
        """Address an engine. With `adapts`, the engine keeps its base model and is sent only LoRA adapters."""
        self.url, self.key, self.adapts = url.rstrip("/").removesuffix("/v1"), key, adapts
        self.adapter = ""  # the name of the adapter that the engine was last given
        self.label = ""  # the version label of the weights that the engine was last given
        self.routing: Routing | None = None  # the routers whose choices the engine is asked to report
        self.must_report = False  # whether the run ends if the engine cannot, and does not go on without replay

    def __str__(self) -> str:
        return f"{self.name} at {self.url}"

    @abstractmethod
    def arguments(self, model: str, needs: EngineNeeds) -> list[str]:
        """Return the arguments with which a Python interpreter starts the engine, without the host and the port."""

    @abstractmethod
    def environment(self, cache: Path) -> dict[str, str]:
        """Return the environment variables to start the engine with. It may write to the folder `cache`."""

    @abstractmethod
    async def connect(self) -> bool:
        """Find out what the engine supports, and return whether it is asleep. Raise EngineLost if it is not up yet."""

    @abstractmethod
    async def require_same(self) -> None:
        """Raise EngineLost unless the engine is still the process that was last given weights."""

    @abstractmethod
    async def generate(self, name: str, request: Request, stop_ids: Collection[int]) -> Generation:
        """Sample under the request id `name`. Raise EngineLost unless the tokens came from the weights that we sent."""

    @abstractmethod
    async def abort(self, name: str | None = None) -> None:
        """Abort the named request, or else all of them. Each answers with the tokens that it has so far."""

    @abstractmethod
    async def pause(self) -> None:
        """Abort the requests in flight, and take no more until `resume`."""

    @abstractmethod
    async def resume(self, label: str) -> None:
        """Empty the engine's prefix cache, label its new weights, and let it generate again after `pause`."""

    @abstractmethod
    async def read(self, folder: Path) -> None:
        """Have the engine load its weights from a model folder."""

    @abstractmethod
    async def sleep(self) -> None:
        """Free the engine's cache and weights, since new weights always follow. A LoRA base moves to the host."""

    @abstractmethod
    async def wake(self, weights: bool) -> None:
        """Have the engine take back the memory for its weights, or if `weights` is false, all its other memory."""

    async def read_adapter(self, folder: Path) -> None:
        """Have the engine load an adapter. The name is new each time, since an engine keys its cache by the name."""
        if self.adapter:
            with contextlib.suppress(Refused):  # A restarted engine has no adapter to unload.
                await self.ask(f"{self.lora_routes}/unload_lora_adapter", {"lora_name": self.adapter})
        self.adapter = f"burnish-{secrets.token_hex(8)}"
        body = {"lora_name": self.adapter, "lora_path": str(folder)}
        try:
            await self.ask(f"{self.lora_routes}/load_lora_adapter", body)
        except Refused as error:
            raise BurnishError(f"{error} {self.lora_fix}") from None

    async def ask(self, route: str, body: Any = None, seconds: float | None = CONTROL_SECONDS) -> Any:
        """POST a body, or GET if there is none. Each request has its own connection, whose closing aborts only it."""
        try:
            answer = await send(self.url + route, body, self.key or "", seconds, most_bytes=math.inf)
        except ServiceFailed as error:
            raise EngineLost(f"{self} did not answer {route}: {error}") from None
        if answer.status == 200:
            return json.loads(answer.text) if answer.content_type == "application/json" else answer.text
        said = f"{self} answered {route} with HTTP {answer.status}: {answer.shown}"
        if answer.status >= 500:
            raise EngineLost(said)
        fix = "Set sampler.api_key_env to the variable that holds its key." if answer.status in (401, 403) else ""
        fix += f" {self.control_fix}" if answer.status in (403, 404) else ""
        raise Refused(f"{said}. {fix.strip()}".strip(), answer.status)

    async def ask_if_there(self, route: str, body: Any = None) -> Any:
        """Do as `ask` does, but return None if the engine's release has no such route."""
        try:
            return await self.ask(route, body)
        except Refused as error:
            if error.status != 404:
                raise
            return None

    def require_label(self, labels: Collection[str | None]) -> None:
        if set(labels) != {self.label}:
            raise EngineLost(f"{self} has other weights than it was given: it was restarted, or another run uses it")


def truncates(request: Request) -> bool:
    return request.sampling.top_k is not None and request.sampling.temperature > 0


def allow_connections(engines: int) -> int:
    """Raise the limit on open files, and return how many requests each engine may have in flight."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each request takes a file, and 1,024 is a common limit.
    wanted = 2 * MOST_IN_FLIGHT * engines
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return max(limit // (2 * engines), 1)
