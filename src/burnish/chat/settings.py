from typing import Literal

from pydantic import Field

from burnish.core.references import Arguments
from burnish.core.settings import Settings


class ChatSettings(Settings):
    """How messages become a prompt, and how tools are called."""

    template_kwargs: Arguments = {}  # noqa: RUF012 (pydantic copies it)
    """Variables for the chat template, such as enable_thinking."""
    history: Literal["template", "keep", "strict"] = "template"
    """Where the template would rewrite earlier turns: show what it writes, keep the sampled tokens, or stop the run."""
    tool_format: Literal["auto", "text"] = "auto"
    """auto is the template's own way of calling tools, if it has one. text is always the plain-text protocol."""
    max_tool_calls: int = Field(default=32, ge=1)
    """The most calls in an episode, malformed ones too."""
    tool_seconds: float = Field(default=60.0, gt=0)
    """The longest that a call of one of your functions may take."""
    max_result_chars: int = Field(default=4000, ge=2)
    """A longer result loses its middle."""
    tool_rewards: dict[Literal["call", "success", "error"], float] = {}  # noqa: RUF012 (pydantic copies it)
    """What each call, success or error earns. The sum is added under the name "tools"."""
