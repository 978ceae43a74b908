"""What the run folder needs to know of a language model's run: what identifies it, and how its steps are recorded."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.config.private_text import private_texts
from burnish.core.protocols import Credit, Source
from burnish.core.records import Group, Metrics
from burnish.data.held_out import count_trained_on
from burnish.data.tasks import fingerprint
from burnish.kernels.device import Trace, measuring
from burnish.language.config import LanguageConfig
from burnish.language.inputs import Inputs
from burnish.language.model import OpenModel, trains_a_part
from burnish.language.start import follow_kept
from burnish.language.trainer import Trainer
from burnish.loop.recorder import Parts, RunHooks
from burnish.loop.resume import Identity, ModelMark
from burnish.models.lora import Adapters
from burnish.report.display import exact_episodes
from burnish.store.blanking import Blanker
from burnish.store.episodes import encode_groups, write_vocabulary
from burnish.store.folder import RunFolder

Groups = list[Group]


def identity_of(config: LanguageConfig, model: OpenModel, inputs: Inputs, tasks: Mapping[str, str]) -> Identity:
    """Return what must stay the same when the run is resumed. `tasks` has the fingerprint of each source of tasks."""
    files, companions, adapted = model.files, model.companions or {}, config.lora.rank is not None
    # Each model stands under the setting that names it, with whether a resumed run still reads its weights.
    named = {
        "model": (files, adapted or "reference" in companions or config.traits.reference is not None),
        "teacher": (companions.get("teacher"), True),
        "critic.model": (companions.get("critic"), adapted),
    }
    marks = {
        setting: ModelMark(each.source.read_config(), each.weights_fingerprint(), in_use)
        for setting, (each, in_use) in named.items()
        if each is not None
    }
    return Identity(
        tasks,
        files.fingerprint(),
        base=files.source.path if trains_a_part(config, files) else None,
        listed=inputs.listed,
        trained_on=count_trained_on(inputs.train, inputs.held_out),
        left_out=inputs.left_out,
        usable=fingerprint(inputs.train),
        epochs=config.epochs,
        models=marks,
        first_fingerprints={
            role: each.first_weights_fingerprint for role, each in companions.items() if files.first_format
        },
    )


def parts_of(
    trainer: Trainer,
    folder: RunFolder,
    source: Source[Groups],
    credit: Credit[Groups, Any],
    summarise: Callable[[Groups, int], Metrics],
    evaluate: Callable[[], Awaitable[tuple[Metrics, Groups]]] | None,
) -> Parts[Groups, Any]:
    """Return a source, a credit and a loaded Trainer's learner, with the hooks by which the loop records them."""
    config, files = trainer.config, trainer.model.files
    write_vocabulary(folder.path, files.tokenizer)

    def saving(write: Callable[[Path], None], to: Path) -> None:
        follow_kept(trainer, folder)
        write(to)

    task = "image-text-to-text" if files.processor else "text-generation"
    usage = partial(adapter_usage if config.lora.rank else pipeline_usage, task=task)
    hooks = RunHooks[Groups](
        summarise=summarise,
        encode=encode_groups,
        example=lambda groups: groups[0].episodes[0].reply,
        save_model=partial(saving, trainer.write_model),
        usage=reward_model_usage if config.traits.classifier else usage,
        evaluate=evaluate,
        evaluate_every=config.eval.every,
        measure=partial(measuring, trainer.policy.device if trainer.policy else torch.device("cpu")),
        trace=Trace() if config.profile else None,
        show=partial(exact_episodes, files.detokenise, blank=Blanker(private_texts(config))),
        also_save={"adapter": partial(saving, trainer.write_adapter)} if config.lora.rank else {},
        merges_later=bool(config.lora.rank),
    )
    model_bytes = 4 * files.count_parameters()  # model/ is written in fp32.
    if config.lora.rank:
        wholes = files.merges_adapter + folder.model.is_dir()  # adapter/base, and a model/ that was asked for
        model_bytes = wholes * model_bytes + 4 * Adapters(files, config.lora).count_parameters()
    compute, stop = trainer.compute, trainer.stop
    parts = Parts(config, source, credit, trainer.learner, hooks, compute, stop, trainer.fingerprints, model_bytes)
    return replace(parts, context_length=files.context_length)


def adapter_usage(adapter: str, task: str = "text-generation") -> str:
    merged = f"model = burnish.Run({str(Path(adapter).parent)!r}).model  # merges the adapter into its base, once"
    return f"import burnish\nfrom transformers import pipeline\n{merged}\ngenerate = pipeline({task!r}, model=model)"


def pipeline_usage(model: str, task: str = "text-generation") -> str:
    return f"from transformers import pipeline\ngenerate = pipeline({task!r}, model={model!r})"


def reward_model_usage(model: str) -> str:
    return f"import burnish\nreward = burnish.rewards.reward_model(model={model!r})"
