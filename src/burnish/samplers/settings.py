from pydantic import Field

from burnish.core.settings import Settings


class SamplerSettings(Settings):
    """The embedded sampler's limits."""

    max_batch: int = Field(default=256, ge=1)
    """The most replies decoded together."""
    cache_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in the key-value cache, finished calls included. Unset, it is chosen from the free memory."""
