"""Writing a language model's weights out, from a live learner or from a checkpoint, and a Trainer's checkpoints."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.chat.messages import digest
from burnish.chat.settings import ChatSettings
from burnish.core.errors import BurnishError
from burnish.core.protocols import Learner, State, Weights
from burnish.kernels.plan import DTYPES
from burnish.language.config import LanguageConfig
from burnish.language.model import OpenModel, open_files, trains_a_part
from burnish.models.files import ModelFiles
from burnish.models.lora import Adapters, adapts_experts
from burnish.models.policy import Policy
from burnish.models.settings import LoraSettings
from burnish.models.setup import write_merged
from burnish.models.writing import write_trained
from burnish.samplers.holders import OnRanks
from burnish.store import durable
from burnish.store.checkpoints import MANIFEST, Checkpoints
from burnish.store.folder import RunFolder, check_base, fingerprint_weights
from burnish.store.weights import drop_needless_index


def write_model(model: OpenModel, lora: LoraSettings, weights: Weights, policy: Policy | None, folder: Path) -> None:
    """Write a learner's weights as a folder that plain transformers loads. `policy` is None if ranks hold them."""
    files = model.files
    if lora.rank:
        if model.weights_fingerprint and fingerprint_weights(files.source.path) != model.weights_fingerprint:
            raise BurnishError(
                f"The weights in {files.name} have changed since they were loaded, so the adapter cannot be merged "
                "into them. Put back the same model."
            )
        write_merged(files, lora, weights, folder)
    elif policy is not None:
        files.save(policy.network, folder)
    elif isinstance(weights, OnRanks) and _all_see(weights, folder):
        weights.call_each("export", folder.absolute())
        drop_needless_index(folder)
    else:
        write_trained(files, weights, folder)


def _all_see(ranks: OnRanks, folder: Path) -> bool:
    """Return whether every rank sees a folder. A Trainer may be told to export to a disk of its own machine."""
    folder.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as probe:
        return all(ranks.call_each("sees", Path(probe.name).absolute()))


def export_checkpoint(
    config: LanguageConfig, folder: RunFolder, step: int, to: Path, adapter: bool, dtype: str
) -> None:
    """Write a checkpoint of a run as a model, or as an adapter."""
    if adapter:
        _, adapters, trained = read_adapter(folder, config, step)
        adapters.export({name: weight.to(DTYPES[dtype]) for name, weight in trained.items()}, to)
    else:
        _export_model(folder, config, step, to, DTYPES[dtype])


def save_checkpoint(folder: Path, config: LanguageConfig, model: OpenModel, learner: Learner[Any], own: State) -> None:
    """Save a Trainer's learner, and its `own` state, in the format of a run's checkpoints."""
    checkpoints, state = Checkpoints(folder), learner.state_dict()
    for step in checkpoints.steps():
        if "trainer" not in checkpoints.plain(step) or step > state["steps"]:
            raise BurnishError(
                f"{folder} has a checkpoint of step {step}, which is a run's or is later than this Trainer's step, "
                f"{state['steps']}. Save to another folder."
            )
    with durable.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    checkpoints.save(state["steps"], {"learner": state, "trainer": own | {"same": _must_be_same(config, model)}})
    checkpoints.prune(config.checkpoint.keep)


def load_checkpoint(
    folder: Path, step: int | None, config: LanguageConfig, model: OpenModel, learner: Learner[Any]
) -> State:
    """Read what `save_checkpoint` wrote into a learner, and return the Trainer's own state. It is checked first."""
    checkpoints = Checkpoints(folder)
    if (folder / MANIFEST).exists() and folder.name.startswith("step-"):
        raise BurnishError(f"{folder} is one step's checkpoint. Give the folder that holds it, and the step as step=.")
    if not (steps := checkpoints.steps()):
        raise BurnishError(
            f"{folder} has no checkpoint from Trainer.save. To start from the weights of a run or of a model's folder, "
            "give it to the Trainer as its model."
        )
    step = steps[-1] if step is None else step
    if step not in steps:
        raise BurnishError(f"{folder} has no checkpoint of step {step}. Choose from {steps}.")
    if damage := checkpoints.damage(step):
        raise BurnishError(f"The checkpoint of step {step} is damaged ({damage}). Load another step, from {steps}.")
    if (own := checkpoints.plain(step).get("trainer")) is None:
        raise BurnishError(f"{folder} holds a run's checkpoints. Go on with that run by `burnish resume`.")
    for what, now in _must_be_same(config, model).items():
        if own["same"][what] != now:
            raise BurnishError(
                f"The Trainer that saved {folder} differs from this one in its {what}. Make this one with the same "
                "model and settings."
            )
    checkpoints.restore(step, {"learner": learner})
    return own


def _must_be_same(config: LanguageConfig, model: OpenModel) -> dict[str, str]:
    """Return a digest of each thing that a checkpoint's tensors only make sense with."""
    files, critic = model.files, (model.companions or {}).get("critic")
    base = _frozen_weights(model) if trains_a_part(config, files) else None
    has_experts = any(adapts_experts(each, config.lora) for each in (files, critic) if each is not None)
    optional = {"experts": has_experts, "base": config.lora.base}  # Stored digests have these only where they apply.
    same = {
        "architecture": [_shapes(files), files.yarn_factor] if files.yarn_factor else _shapes(files),
        "tokenizer, chat template or stop tokens": files.fingerprint(),
        "lora settings": config.lora.model_dump(exclude={name for name, counts in optional.items() if not counts}),
        "frozen weights": base,
        "critic": [config.has_critic, critic and _shapes(critic)],
    }
    return {what: digest(value) for what, value in same.items()}


def _frozen_weights(model: OpenModel) -> Any:
    """Return what identifies the weights as they were loaded. An adapter may have changed more than is trained."""
    own, adapter = model.files.source.revision or model.weights_fingerprint, model.files.adapter
    return own if adapter is None or adapter.beside_weights else [own, adapter.fingerprint]


def _shapes(files: ModelFiles) -> list[tuple[str, list[int], bool]]:
    return [(name, list(weight.shape), weight.requires_grad) for name, weight in files.skeleton.named_parameters()]


def _export_model(folder: RunFolder, config: LanguageConfig, step: int, to: Path, dtype: torch.dtype) -> None:
    """Write a whole model. What the checkpoint lacks is taken from model/ if it can be, since the base may be gone."""
    model_step = folder.model_step()
    if config.lora.rank is not None and (step != model_step or folder.unmerged):
        files, adapters, trained = read_adapter(folder, config, step)
        check_base(folder, files.source.path)
        return adapters.write_merged(trained, to, dtype)
    own = config.model_copy(update={"model": str(folder.model), "chat": ChatSettings()})  # It has the run's template.
    files = open_files(own, learns=False) if model_step else open_files(config)
    if not model_step:
        check_base(folder, files.source.path)
    if step == model_step:
        return write_trained(files, {}, to, dtype)
    shapes = {name: weight.shape for name, weight in files.skeleton.named_parameters(remove_duplicate=False)}
    needed = [name for name, weight in files.skeleton.named_parameters() if weight.requires_grad]
    return write_trained(files, Checkpoints(folder.checkpoints).weights(step, shapes, needed), to, dtype)


def read_adapter(
    folder: RunFolder, config: LanguageConfig, step: int
) -> tuple[ModelFiles, Adapters, dict[str, Tensor]]:
    files = open_files(config)
    adapters = Adapters(files, config.lora)
    if step == folder.model_step() and folder.holds_adapter:  # Its checkpoint may have been deleted.
        return files, adapters, adapters.read(folder.adapter)
    return files, adapters, dict(Checkpoints(folder.checkpoints).weights(step, adapters.shapes, adapters.shapes))
