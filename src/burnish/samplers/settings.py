"""This module defines the settings under [sampler]."""

import shlex
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from burnish.core.settings import PathText, Settings
from burnish.runtime.http import Url

STORED_MAX_BATCH = 256  # Runs of format 1 store this as the default, also those that sample from an engine.


class SamplerSettings(Settings):
    """These settings choose and configure what samples the replies."""

    kind: Literal["embedded", "vllm", "sglang"] = "embedded"
    """burnish's own sampler, or an engine over HTTP. An engine is started for you, unless url is set."""
    fp8: Literal["off", "tensor", "block"] = "off"
    """Sample from weights rounded to e4m3, with one scale for each matrix or for each block of 128 by 128."""
    max_batch: int = Field(default=512, ge=1)
    """The most replies that the embedded sampler decodes together."""
    cache_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in the embedded sampler's cache, finished calls included. Unset, free memory decides."""
    url: tuple[Url, ...] = ()
    """Running engines to attach to. Their weights are replaced."""
    python: PathText | None = None
    """The interpreter of the environment that has the engine, to start it with. Unset, it is this one."""
    args: str = ""
    """More arguments for the engine that is started, as on a command line."""
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds the key of the engines at url. For SGLang, that is its admin key."""
    transfer: Literal["auto", "disk", "broadcast"] = "auto"
    """How weights reach a replica or an engine. auto is broadcast for the embedded sampler, and disk for an engine."""

    @property
    def uses_weights_as_loaded(self) -> bool:
        """Return whether the sampler runs the model as it loads, and so need not be sent any weights."""
        return self.kind == "embedded" and self.fp8 == "off"

    @field_validator("url", mode="before")
    @classmethod
    def _one_url(cls, url: Any) -> Any:
        return (url,) if isinstance(url, str) else url

    @field_validator("args")
    @classmethod
    def _splits(cls, args: str) -> str:
        shlex.split(args)
        return args

    @model_validator(mode="after")
    def _check(self) -> Self:
        changed = set(self.model_dump(exclude_defaults=True))
        if self.max_batch == STORED_MAX_BATCH:
            changed.remove("max_batch")
        if self.kind == "embedded":
            if idle := changed & {"url", "python", "args", "api_key_env"}:
                raise ValueError(f"{min(idle)} is for an engine. Set sampler.kind to vllm or sglang")
        elif idle := changed & {"max_batch", "cache_tokens"}:
            raise ValueError(f"{min(idle)} is for the embedded sampler. Give the engine its own limits in sampler.args")
        elif self.url and (idle := changed & {"python", "args"}):
            raise ValueError(f"{min(idle)} is for starting an engine, but url attaches to one. Set only one")
        elif self.api_key_env and not self.url:
            raise ValueError("api_key_env is for the engines at url. One that is started gets a key of its own")
        if len({url.rstrip("/") for url in self.url}) < len(self.url):
            raise ValueError("url names an engine twice. Give each once")
        if self.transfer == "broadcast" and self.kind != "embedded" and self.fp8 != "off":
            raise ValueError("fp8 weights travel with their scales, by disk only. Unset sampler.transfer")
        return self
