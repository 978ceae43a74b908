"""Opening a run's models without their weights, and checking that they fit together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date

from burnish.chat.renderer import Renderer
from burnish.chat.settings import TEMPLATE_ARGUMENT, ChatSettings
from burnish.chat.template import variables_of
from burnish.config.base import Layer
from burnish.core.errors import BurnishError
from burnish.core.protocols import Role
from burnish.core.references import is_placeholder
from burnish.language.config import LanguageConfig
from burnish.language.screening import with_room_to_think
from burnish.learner.setup import vocab_size
from burnish.models.experts import Routers
from burnish.models.files import ModelFiles
from burnish.models.lora import cannot_go_on, goes_on, going_on, settings_of
from burnish.models.reward_model import RewardModelFiles
from burnish.models.yarn import with_yarn
from burnish.store.folder import fingerprint_weights


@dataclass(frozen=True)
class OpenModel:
    """An OpenModel is all that is known of a run's models before any weights are loaded."""

    files: ModelFiles
    renderer: Renderer
    companions: Mapping[Role, ModelFiles] | None  # the reference, teacher and critic; None if nothing is to be trained
    weights_fingerprint: str | None = None  # a digest of the policy's files, if they are in a folder

    def sees(self) -> bool:
        return self.files.processor is not None


def open_model(config: LanguageConfig, learns: bool = True) -> OpenModel:
    files = open_files(config, learns)
    renderer = open_renderer(files, config.chat)
    if not learns:
        return OpenModel(files, renderer, None)
    return OpenModel(files, renderer, open_companions(config, files), fingerprint_weights(files.source.path))


def fitted_to_model(config: LanguageConfig, model: OpenModel) -> LanguageConfig:
    """Return the config with what must stay fixed while training: the hub models' commits, the date and the length."""
    opened = (model.files, *(model.companions or {}).values())
    # A resume reads the kept copy of an adapter, which has no commit. The earlier one must stay on record.
    commits = config.commits | {name: commit for each in opened for name, commit in each.commits.items()}
    fixed = config.model_copy(update={"commits": commits, "began": config.began or date.today()})
    fixed = fixed.model_copy(update={"yarn_factor": config.yarn_factor or model.files.yarn_factor})  # an adapter's
    return with_room_to_think(fixed, model.renderer)


def trains_a_part(config: LanguageConfig, files: ModelFiles) -> bool:
    """Return whether some weights are not trained. No checkpoint holds those, so the model's files must not change."""
    return bool(config.lora.rank) or (files.processor is not None and not config.vision.train_encoder)


def open_files(config: LanguageConfig, learns: bool = True) -> ModelFiles:
    """Open the run's model. Every process of a run does so here, so that all have the same prompts and weights."""
    first_format = config.tasks_format == 1
    template, kept = config.chat.given_template, config.kept.get(config.model)
    if kept is None and is_placeholder(config.model):
        raise BurnishError(
            "This run's model was loaded by a Python script, and no copy of it is at hand. Give model=(model, "
            "tokenizer) again, or name another model."
        )
    kind = RewardModelFiles if config.traits.classifier else ModelFiles
    files = kind.open(config.model, config.vision, template, first_format, config.commits, kept)
    files = with_yarn(files, config.yarn_factor)
    if files.yarn_factor and config.sampler.kind != "embedded":
        raise BurnishError(
            f"{files.name} is run with a yarn_factor of {files.yarn_factor:g}, which an engine would not know of. Use "
            "the embedded sampler, or a copy of the model that has YaRN in its config.json."
        )
    if learns and goes_on(files, config.lora):
        files = going_on(files)
    if learns and config.lora.rank:
        files = with_base(config, files)
    if isinstance(files, RewardModelFiles):
        return files.for_training(config.began or date.today())
    return replace(files, must_learn=_stops_to_learn(config, files)) if learns and not first_format else files


def with_base(config: LanguageConfig, files: ModelFiles) -> ModelFiles:
    """Return a model's files as `lora.base` has them load. Refuse what cannot be done with a base in nf4."""
    files = replace(files, quantises=config.lora.base == "nf4")
    if not files.nf4_weights:
        return files
    if files.adapter and files.merges_adapter and (files.adapter.on_nf4 or files.published_nf4):
        raise BurnishError(
            f"The adapter in {files.name} was trained on an nf4 base. Merged and quantised again, most of it would be "
            "rounded away. Unset lora.base, or give it the adapter's own rank, alpha and targets so that it goes on."
        )
    conflicts = {
        "sampler.fp8 would round it again": config.sampler.fp8 != "off",
        "cluster.tensor_parallel cannot split it": config.cluster.mesh_shape["tensor"] > 1,
        "cluster.pipeline_parallel cannot cut it": config.cluster.mesh_shape["pipeline"] > 1,
        "cluster.expert_parallel cannot deal it": config.cluster.deals_experts,
        "cluster.offload cannot move it": config.cluster.offload,
    }
    if conflict := next(filter(conflicts.get, conflicts), None):
        raise BurnishError(f"The base is held in nf4, and {conflict}. Unset {conflict.split()[0]}.")
    return files


def adapter_settings(config: LanguageConfig, files: ModelFiles) -> Layer | None:
    """Return the `lora` settings with which a model's adapter goes on training, or None if it has none that does.

    It is merged into its base instead only if the user has given other `lora` settings, which say what to train.
    """
    adapter, given = files.adapter, config.lora.model_fields_set
    if adapter is None or adapter.beside_weights:
        return None
    if not (obstacle := cannot_go_on(files)):
        own = settings_of(files).model_copy(update=config.lora.model_dump(include=given))
        return own.model_dump() if goes_on(files, own) else None
    if "rank" not in given:
        raise BurnishError(
            f"The adapter in {files.name} {obstacle}, so it cannot go on training as plain LoRA. To merge it into its "
            "base, set lora.rank: to a number to train a new adapter on the result, or to none to train every weight."
        )
    return None


def _stops_to_learn(config: LanguageConfig, files: ModelFiles) -> tuple[frozenset[int], ...]:
    """Return sets of stop tokens. In each set, at least one token must be one that the model can learn to write."""
    if config.traits.imitates:
        return _taught_stops(files)
    # Here any stop token will do, and the starting policy is changed only if it could never learn one.
    return (files.stop_ids,) if config.lora.rank else ()


def _taught_stops(files: ModelFiles) -> tuple[frozenset[int], ...]:
    taught = (files.end_of_turn, files.tokenizer.eos_token_id)  # after a message, and after plain text
    return tuple(frozenset({id_}) for id_ in dict.fromkeys(taught) if id_ is not None)


def check_stops_are_learnable(files: ModelFiles) -> None:
    """Refuse demonstrations for a model that was loaded for another method, if they could never teach it to stop."""
    if untrained := replace(files, must_learn=_taught_stops(files)).new_rows.keys() - files.new_rows.keys():
        raise BurnishError(
            f"{files.name} was never trained to write {files.tokenizer.decode(min(untrained))}, which ends a "
            'demonstration. Make the Trainer with method="sft", which repairs that token, and can still do rollouts.'
        )


def open_renderer(files: ModelFiles, settings: ChatSettings) -> Renderer:
    """Return the renderer of a model that `open_files` has opened, and so has any template that was given."""
    variables = {name: value for name, value in settings.template_kwargs.items() if name != TEMPLATE_ARGUMENT}
    if files.first_format and variables:  # Such a run was let through with variables that changed nothing.
        used = variables_of(files.tokenizer.chat_template or "")
        variables = {name: value for name, value in variables.items() if name in used}
    return Renderer(files.tokenizer, files.stop_ids, variables, settings.tool_format == "text", files.processor)


def needs_reference(config: LanguageConfig) -> bool:
    """Return whether a run keeps the model that it began with, to compare the policy with."""
    kl = config.loss.kl
    return config.traits.reference == "loaded" or bool(kl.coef and kl.target == "reference")


def open_companions(config: LanguageConfig, files: ModelFiles) -> dict[Role, ModelFiles]:
    """Open and check the files of each model besides the policy, by its role."""
    if config.experts.balance:
        Routers(files.skeleton)  # This refuses a model that has no experts.
    companions: dict[Role, ModelFiles] = {"reference": files} if needs_reference(config) else {}
    named: dict[Role, str | None] = {"teacher": config.teacher, "critic": config.critic.model}
    vision = config.vision if files.processor else None
    for role, name in named.items():
        if name is not None:
            companions[role] = with_yarn(ModelFiles.open(name, vision, None, files.first_format, config.commits), None)
            _check_companion(role, companions[role], files, config)
    return companions


def _check_companion(role: Role, other: ModelFiles, policy: ModelFiles, config: LanguageConfig) -> None:
    ours, theirs = policy.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    if differing := [token for token, id_ in ours.items() if theirs.get(token) != id_]:
        raise BurnishError(
            f"The {role} {other.name} and the policy disagree on the ids of {len(differing)} tokens, such as "
            f"{min(differing)!r}. Choose a {role} with the policy's tokenizer."
        )
    if (size := other.config.get_text_config().vocab_size) < vocab_size(policy):
        raise BurnishError(f"The {role} has {size} ids, but the tokenizer has {vocab_size(policy)}. Choose another.")
    if policy.processor is not None and other.processor is None:
        raise BurnishError(f"The {role} {other.name} cannot see pictures, as the policy does. Choose one that can.")
    longest = min(policy.context_length or math.inf, config.rollout.max_episode_tokens or math.inf)
    if (other.context_length or math.inf) < longest:
        raise BurnishError(
            f"The {role} has a context of {other.context_length}, and an episode could be longer. "
            f"Set rollout.max_episode_tokens to at most that."
        )
