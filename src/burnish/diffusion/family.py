"""This module defines the interface that a family of video models, such as Wan, must implement."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from torch import Tensor

from burnish.diffusion.config import VideoSettings

Condition = dict[str, Tensor]  # the encoded first frames; each tensor has the batch as its first axis


class Family(Protocol):
    """A Family encodes, denoises and decodes. Videos are [B, 3, T, H, W] and pictures [3, H, W], from -1 to 1."""

    PIPELINES: ClassVar[tuple[str, ...]]
    transformers: tuple[str, ...]  # the names of the components that denoise; the last is trained
    needs_image: bool

    def __init__(self, configs: dict[str, dict[str, Any]], video: VideoSettings) -> None:
        """Refuse a video size that the model cannot make. `configs` is by component, with the pipeline's under ""."""

    @property
    def latent_shape(self) -> tuple[int, ...]: ...

    def transformer_at(self, sigma: float) -> str: ...

    def text(self, pipeline: Any, prompt: str) -> Tensor: ...

    def picture(self, pipeline: Any, picture: Tensor) -> Condition: ...

    def velocity(
        self, transformer: Callable[..., Any], latents: Tensor, sigma: float, text: Tensor, pictures: Condition
    ) -> Tensor: ...

    def decode(self, pipeline: Any, latents: Tensor, pictures: Condition, recompute: bool) -> Tensor: ...
