"""These are the settings of adapters, vision and mixtures of experts."""

from typing import Any, Literal

from pydantic import Field

from burnish.core.settings import Settings


class LoraSettings(Settings):
    """These settings train low-rank adapters (LoRA) on a frozen base model."""

    rank: int | None = Field(default=None, ge=1)
    """Train adapters of this rank, and not the whole model. optim.lr then defaults to ten times the method's.
    If the model is an adapter, these settings default to its own."""
    alpha: float = Field(default=32.0, gt=0)
    """An adapter's output is scaled by alpha / rank."""
    targets: tuple[str, ...] = ()
    """The names of the layers to adapt, such as q_proj, lm_head or embed_tokens. Unset, it is all-linear, which is
    every linear layer but the output head, and the routed experts of a mixture."""
    experts: bool = True
    """Adapt the routed experts of a mixture, where lora.targets covers them. vLLM and SGLang need false."""
    base: Literal["nf4"] | None = None
    """Hold the frozen base in four bits (QLoRA), for the sampler and the learner alike."""


class VisionSettings(Settings):
    """These settings say how a vision-language model reads pictures."""

    enabled: bool | None = None
    """Let the model see pictures. Unset, only a model with no text-only form does; Qwen3.5 and Gemma 3 need true."""
    processor: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for the model's image processor, such as do_image_splitting or size."""
    train_encoder: bool = False
    """Train the vision encoder too. A frozen encoder encodes each picture only once."""


class ExpertSettings(Settings):
    """These settings apply to mixture-of-experts models."""

    balance: float = Field(default=0.0, ge=0)
    """The weight of the load-balancing loss, which is computed for each episode over its own tokens."""
    replay: bool | None = None
    """Have the learner send each token to the experts that the sampler chose. Unset, it does wherever the sampler can
    report them; true refuses a run in which it cannot."""
