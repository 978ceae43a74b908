"""This module defines the settings under [cluster]."""

from typing import Literal

from pydantic import Field

from burnish.core.settings import Settings


class ClusterSettings(Settings):
    """These settings give roles processes of their own, on Ray. By default none has one, and Ray is not needed."""

    learners: int = Field(default=1, ge=1)
    """Ranks that each hold a shard of the model and train on a part of each batch."""
    tensor_parallel: int = Field(default=1, ge=1)
    """Processes among which each learner rank splits every layer."""
    offload: bool = False
    """Keep the learners' weights, gradients and optimiser in host memory."""
    samplers: int = Field(default=0, ge=0)
    """Replicas of the sampler. With 0, the sampler runs in the main process."""
    env_workers: int = Field(default=0, ge=0)
    """Processes that run and score episodes. With 0, the main process does that."""
    placement: Literal["apart", "together"] = "apart"
    """Samplers get devices of their own, or share the learners' and take turns with them."""
    address: str | None = Field(default=None, min_length=1)
    """A running cluster: auto, or the HOST:PORT of its head. Unset, a private one is started on this machine."""
    restarts: int = Field(default=3, ge=0)
    """How many times each process may be replaced before the run gives up."""

    @property
    def used(self) -> bool:
        return self.has_ranks or bool(self.samplers or self.env_workers)

    @property
    def has_ranks(self) -> bool:
        """Return whether the learner runs outside the main process."""
        many = self.learners * self.tensor_parallel > 1
        return many or self.offload or self.address is not None or (self.placement == "together" and self.samplers > 0)
