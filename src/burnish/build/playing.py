"""Wiring what plays episodes in this process."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from burnish.chat.context import RolloutContext
from burnish.chat.renderer import Renderer
from burnish.chat.settings import TEMPLATE_ARGUMENT, ChatSettings
from burnish.chat.template import variables_of
from burnish.config.schema import Config
from burnish.core.protocols import Sampler
from burnish.gateway.server import Gateway
from burnish.models.files import ModelFiles
from burnish.rollout.episode import EnvSpec
from burnish.rollout.runner import RolloutRunner


def open_renderer(files: ModelFiles, settings: ChatSettings) -> Renderer:
    """Return the codec of a model that `open_files` has opened, and that therefore has any template that was given."""
    variables = {name: value for name, value in settings.template_kwargs.items() if name != TEMPLATE_ARGUMENT}
    if files.first_format and variables:  # Such a run was let through with variables that changed nothing.
        used = variables_of(files.tokenizer.chat_template or "")
        variables = {name: value for name, value in variables.items() if name in used}
    return Renderer(files.tokenizer, files.stop_ids, variables, settings.tool_format == "text", files.processor)


def open_runner(
    config: Config, env_spec: Mapping[str, EnvSpec], files: ModelFiles, renderer: Renderer, stack: ExitStack
) -> Callable[[Sampler], RolloutRunner]:
    """The gateway opens at once, so that a port in use is reported before any weights load."""
    gateway = stack.enter_context(Gateway(config.gateway, config.model))
    rollout_context = RolloutContext(
        renderer, config.rollout, config.chat, files.context_length, gateway, today=config.began
    )
    return lambda sampler: RolloutRunner(env_spec, sampler, rollout_context)
