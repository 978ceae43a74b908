"""This module opens the model of one step of a run, for an evaluation."""

from dataclasses import replace

from torch import Tensor

from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.language.config import LanguageConfig
from burnish.language.export import read_adapter
from burnish.language.inputs import Inputs
from burnish.language.model import OpenModel, open_files, open_model, open_renderer, with_base
from burnish.language.recording import identity_of
from burnish.loop.job import RunStep
from burnish.models.files import not_a_language_model
from burnish.models.lora import cannot_go_on, going_on, merged_start, settings_of
from burnish.models.reward_model import RewardModelFiles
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


def of_another_kind(name: str, is_reward_model: bool) -> BurnishError:
    """Return the error for a reward model that is to be evaluated as a language model, or for the reverse."""
    if is_reward_model:
        return not_a_language_model(name)
    return BurnishError(f"{name} is a language model, so its scores would be random. Name a trained reward model.")


def open_to_evaluate(
    config: LanguageConfig, at: RunStep | None = None
) -> tuple[LanguageConfig, OpenModel, dict[str, Tensor]]:
    """Return the config and the model to evaluate, and the tensors that are to replace those of its adapter.

    An adapter is kept apart from its base where it can be. Merged in bf16, part of it would be rounded away.
    """
    if at is not None and at.unmerged:  # The base is opened as the run opened it. Step 0's adapter is as it loads.
        given = {name: getattr(config, name) for name in ("chat", "vision", "sampler", "yarn_factor")}
        own = validate(LanguageConfig, stored_layer(at.run)).model_copy(update=given)
        files, _, adapter = read_adapter(at.run, own, at.step) if at.step else (open_files(own), None, {})
        return config, OpenModel(files, open_renderer(files, config.chat), None), adapter
    if config.lora.base:  # A chat opens the start of a run in this way, and its new adapters add nothing.
        return config, OpenModel(files := open_files(config), open_renderer(files, config.chat), None), {}
    model = open_model(config, learns=False)
    if at is not None and not at.step:
        model = replace(model, files=merged_start(model.files, validate(LanguageConfig, stored_layer(at.run)).lora))
    is_as_trained = at is not None and stored_layer(at.run).get("method") == config.method  # A new head is seeded.
    if isinstance(model.files, RewardModelFiles) and not (model.files.has_trained_head or is_as_trained):
        raise of_another_kind(model.files.name, is_reward_model=False)
    stored, as_loaded = model.files.adapter, config.sampler.uses_weights_as_loaded
    if stored is None or stored.beside_weights or cannot_go_on(model.files) or not as_loaded:
        return config, model, {}
    if config.traits.reference == "loaded":  # With LoRA, the reference would be this very adapter.
        return config, model, {}
    config = config.model_copy(update={"lora": settings_of(model.files)})
    return config, replace(model, files=with_base(config, going_on(model.files))), {}
