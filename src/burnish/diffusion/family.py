"""What the sampler needs of a family of models."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from torch import Tensor

from burnish.diffusion.settings import VideoSettings

Condition = dict[str, Tensor]  # each with the batch as its first axis


class Family(Protocol):
    """Videos are [B, 3, T, H, W] and pictures [3, H, W], from -1 to 1. `configs` has each component's, by its name;
    the pipeline's own is under ""."""

    PIPELINES: ClassVar[tuple[str, ...]]
    transformers: tuple[str, ...]  # the names of the components that denoise; the last is trained
    needs_image: bool

    def __init__(self, configs: dict[str, dict[str, Any]], video: VideoSettings) -> None:
        """Refuses a size that the model cannot make."""

    @property
    def latent_shape(self) -> tuple[int, ...]: ...

    def transformer_at(self, sigma: float) -> str: ...

    def text(self, pipeline: Any, prompt: str) -> Tensor: ...

    def picture(self, pipeline: Any, picture: Tensor) -> Condition: ...

    def velocity(
        self, transformer: Callable[..., Any], latents: Tensor, sigma: float, text: Tensor, pictures: Condition
    ) -> Tensor: ...

    def decode(self, pipeline: Any, latents: Tensor, pictures: Condition, recompute: bool) -> Tensor: ...
