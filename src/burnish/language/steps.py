"""This module opens the model of one step of a run, for an evaluation."""

from torch import Tensor

from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.language.config import LanguageConfig
from burnish.language.export import _read_adapter
from burnish.language.inputs import Inputs
from burnish.language.model import OpenModel, open_files, open_model, open_renderer
from burnish.language.recording import identity_of
from burnish.loop.job import RunStep
from burnish.store.folder import RunFolder, check_base


def check_start(run: RunFolder) -> None:
    """Refuse a run whose starting model is gone, or has other weights than when the run began."""
    config = validate(LanguageConfig, stored_layer(run))
    identity = identity_of(config, open_model(config, learns=False), Inputs({}, [], [], {}), {})
    if lookup(run.about(), "models.model.weights") not in (None, identity.models["model"].weights):
        raise BurnishError(
            f"The weights in {config.model} have changed since the run in {run.path} began, so they are not its step "
            "0. Put back the same model."
        )
    if identity.base is not None:  # A run of format 1 has only this fingerprint.
        check_base(run, identity.base)


def open_unmerged(config: LanguageConfig, at: RunStep) -> tuple[OpenModel, dict[str, Tensor]]:
    """Open a LoRA run's base as the run did, and read a step's adapter. That of step 0 is as it loads, so is empty."""
    own = validate(LanguageConfig, stored_layer(at.run)).model_copy(
        update={"chat": config.chat, "vision": config.vision}
    )
    files, _, adapter = _read_adapter(at.run, own, at.step) if at.step else (open_files(own), None, {})
    return OpenModel(files, open_renderer(files, config.chat), None), adapter
