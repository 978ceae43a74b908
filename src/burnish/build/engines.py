"""vLLM and SGLang as samplers."""

from contextlib import ExitStack

from burnish.config.schema import Config
from burnish.core.protocols import Sampler
from burnish.core.threads import Compute
from burnish.models.files import ModelFiles
from burnish.store.weights import Shelf


def open_engines(config: Config, files: ModelFiles, compute: Compute, shelf: Shelf, stack: ExitStack) -> list[Sampler]:
    """One for each URL, or one that is started at its first `load` and ends with the stack."""
    raise NotImplementedError
