"""These are the entry points. Each checks what it can before it imports torch, to report a mistake at once."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from rich.console import Console

from burnish.config import stored
from burnish.config.arguments import read_back
from burnish.config.base import Layer, RunConfig
from burnish.config.layers import keyword_layer, merge, nest, read_layer, without
from burnish.config.private_text import private_texts
from burnish.config.stored import overlay, require_supplied, stored_layer
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.core.records import Metrics
from burnish.core.references import check_signature, is_placeholder
from burnish.evaluation import at_step, check_step
from burnish.kinds import KINDS, commands_of, kind_of, validate
from burnish.language.loaded import taking_loaded_models
from burnish.language.presets import SUPERVISED, adapted
from burnish.language.rows import check_new
from burnish.loop.job import Job
from burnish.recipes import recipes
from burnish.report.display import Display, LiveDisplay
from burnish.run import Run
from burnish.store import durable
from burnish.store.blanking import blanking
from burnish.store.folder import RunFolder, trained_model
from burnish.store.writer import check_unused

_PROMPTING: tuple[str, ...] = ("model", "yarn_factor", "vision", "chat", "data.system", "data.template")
_PROMPTING += ("tasks_format", "began", "commits", "kept")


@taking_loaded_models
def train(
    source: str | os.PathLike[str] | None = None, /, *, on_step: Callable[[Metrics], Any] | None = None, **settings: Any
) -> Run:
    """Train a model, and return its run.

    Args:
        source: A recipe's name or a TOML file. The keywords override it.
        on_step: Called with each step's metrics, and `eval_reward` or `eval_loss` after an evaluation. Return True
            to end the run.
        **settings: At least `model`, `tasks`, and `reward` or `env`. A section, such as `rollout`, is a dict or its
            settings class. `burnish train --help` lists them all. `model` may also be a loaded `(model, tokenizer)`.

    Raises:
        BurnishError: For a fault that you can mend; the message says how.
    """
    settings = keyword_layer(settings)
    layer, with_lora = _layer_to_train(source, settings), partial(_with_lora, source, settings)
    folder = RunFolder(Path(layer["out"])) if isinstance(layer.get("out"), str) else None
    going_on = folder is not None and _asks_to_resume(layer) and folder.resumable
    if folder is not None and going_on:
        config = stored.continued(kind_of(stored_layer(folder)), folder, layer, KINDS.values())
    else:
        config = validate(layer)
    require_supplied(config)
    config.check_for_training()
    if on_step is not None:
        if not callable(on_step):
            raise BurnishError(f"on_step is {on_step!r:.60}. Give it a function that takes the step's metrics.")
        check_signature("on_step", on_step, "metrics")
    with contextlib.ExitStack() as stack:
        name = Path(source or getattr(config, "model", None) or config.kind).name.removesuffix(".toml")
        name = "loaded" if is_placeholder(name) else name
        folder = folder or RunFolder(stack.enter_context(_new_folder(name)))
        if not going_on:
            check_unused(folder)
        job = Job(folder, _display(config), on_step, with_lora=None if going_on else with_lora)
        with blanking(private_texts(config)):
            commands_of(config).train(config.model_copy(update={"out": str(folder.path)}), job)
    return Run(folder.path)


@taking_loaded_models
def branch(
    run: Run | str | os.PathLike[str],
    destination: str | os.PathLike[str],
    /,
    *,
    step: int | None = None,
    on_step: Callable[[Metrics], Any] | None = None,
    **settings: Any,
) -> Run:
    """Start a new run from a checkpoint of another, with its optimiser and its place in the data, and train it.

    Args:
        run: The run to branch from. It is only read, and the branch does not need it afterwards.
        destination: A new or empty folder for the branch.
        step: The step of a kept checkpoint. By default, it is the newest.
        on_step: As for `train`.
        **settings: Whatever may change on a resume, such as `optim={"lr": 1e-6}`. `steps` counts the parent's too.
    """
    parent, folder = (
        RunFolder(Path(os.path.normpath(Path(each).expanduser().absolute()))) for each in (run, destination)
    )
    if {"out", "resume"} & settings.keys():
        raise BurnishError("A branch is written to its destination, and always goes on. Drop `out` and `resume`.")
    kind, given = kind_of(stored_layer(parent)), keyword_layer(settings)
    below = stored.layer_after(kind, parent, step, given) if type(step) is int else stored_layer(parent)
    stored.continued(kind, parent, given, KINDS.values(), below)  # A mistake shows before anything is copied.

    from burnish.loop.branch import branched

    with branched(kind, parent, folder, step, given):
        return train(on_step=on_step, **given, out=folder.path, resume=True)


@taking_loaded_models
def dry_run(source: str | os.PathLike[str] | None = None, /, **settings: Any) -> Metrics:
    """Take one real step of a run and keep nothing: print a few episodes, and the time and memory to expect.

    Args:
        source: A recipe's name or a TOML file.
        **settings: As for `train`.

    Returns:
        The step's metrics.
    """
    settings.pop("on_step", None)
    settings = keyword_layer(settings)
    config, metrics = validate(_layer_to_train(source, settings) | {"resume": False}), Metrics()
    require_supplied(config)
    config.check_for_training()
    # Other machines are likelier to see this folder than the system's own temporary one.
    with tempfile.TemporaryDirectory(prefix=".dry-run", dir=Path.cwd() if os.access(".", os.W_OK) else None) as out:
        job = Job(RunFolder(Path(out)), Display(config.quiet), metrics.update, dry=True, out=Path(config.out or "."))
        job = replace(job, with_lora=partial(_with_lora, source, settings))
        with blanking(private_texts(config)):
            commands_of(config).train(config.model_copy(update={"out": out}), job)
    return metrics


@taking_loaded_models
def evaluate(
    source: Run | str | os.PathLike[str] | None = None,
    /,
    *,
    step: int | None = None,
    rows: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Metrics:
    """Score a model with no training, on `eval.tasks`, the `eval.hold_out` split, or else all of `tasks`.

    Args:
        source: A recipe's name, a TOML file, or a run, whose trained model and settings are then used.
        step: The run's kept checkpoint to score in place of its trained model, or 0 for the model that it began with.
        rows: A new .jsonl file that gets a row for each episode. `compare` takes two such files.
        **settings: As for `train`.

    Returns:
        The mean `reward`, its 95% interval from `low` to `high`, and the other figures of `Run.evals`.
    """
    settings.pop("on_step", None)
    run = RunFolder(Path(source).expanduser().absolute()) if source is not None and _is_run(source) else None
    if step is not None:
        check_step(step, run, "model" in settings)
    below, given = _layer_to_evaluate(source, step), keyword_layer(settings)
    if "tasks" in given and isinstance(below.get("eval"), dict):  # tasks named for an evaluation are what it is on
        below["eval"] = {name: value for name, value in below["eval"].items() if name not in ("tasks", "hold_out")}
    if below.get("method") in SUPERVISED and {"reward", "env"} & given.keys():  # then its model is to be sampled from
        below = merge(*(nest(name, value) for name in _PROMPTING if (value := lookup(below, name)) is not None))
    if run is not None and lookup(given, "sampler.kind") not in (None, "embedded"):
        below = without(below, "sampler.cache_tokens")  # The run chose that for its own sampler.
    layer = overlay(kind_of(below), below, given)
    config = validate(layer if run is None else stored.without_unread(kind_of(layer), layer, given, KINDS.values()))
    if lookup(given, "lora.base") is not None:
        raise BurnishError(
            "An evaluation takes lora.base from the run or the adapter that it is given, so leave it out. To score "
            "a run's base in four bits, use burnish eval RUN --step 0."
        )
    was_held = lookup(below, "eval.hold_out") or 0
    evaluation = getattr(config, "eval", None)
    if _is_run(source) and "tasks" not in given and (getattr(evaluation, "hold_out", None) or 0) > was_held:
        raise BurnishError(
            f"The run held out {was_held} tasks, so a larger eval.hold_out would take some that it trained on. "
            f"{f'Set it to {was_held} or less' if was_held else 'Leave it out'}, or name other tasks in eval.tasks."
        )
    unused = ["loss.objective", "loss.args", "advantage.estimator", "advantage.args", "curriculum"]
    if getattr(evaluation, "tasks", None) is not None:
        unused.append("tasks")
    if missing := [name for name in stored.python_objects(config) if name not in unused]:
        raise BurnishError(
            f"This run's {' and '.join(missing)} came from a Python script, which burnish never imports. "
            f"Give {'them' if missing[1:] else 'it'} again, as in --{missing[0]} file.py:function."
        )
    stored.require_arguments(
        {name: value for name, value in stored.missing_values(config).items() if name not in unused}
    )
    file = None if rows is None else _file_of_rows(rows, config)
    with contextlib.ExitStack() as stack:
        at = None
        if run is not None and "model" not in given:
            config, at = stack.enter_context(at_step(config, run, step, given))
        with blanking(private_texts(config)):
            return commands_of(config).evaluate(config, _display(config), at, file)


def _file_of_rows(rows: str | os.PathLike[str], config: RunConfig) -> Path:
    if not isinstance(rows, str | os.PathLike):
        raise BurnishError(f'rows is {rows!r:.60}. Name a file to write, such as "scores.jsonl". Tasks go in tasks.')
    if config.kind != "language":
        raise BurnishError(
            f"rows are a language model's prompts and replies, and this is a {config.kind} run. Drop it."
        )
    check_new(file := Path(rows).expanduser().absolute())
    return file


def _layer_to_train(source: str | os.PathLike[str] | None, settings: dict[str, Any]) -> Layer:
    below, given = {} if source is None else read_back(read_layer(source)), keyword_layer(settings)
    return overlay(kind_of(below), adapted(below, given) if source in recipes() else below, given)


def _with_lora(source: str | os.PathLike[str] | None, settings: Layer, lora: Layer) -> RunConfig:
    return validate(_layer_to_train(source, settings | {"lora": lora}))


def _asks_to_resume(layer: Layer) -> bool:
    try:
        return TypeAdapter(bool).validate_python(layer.get("resume", False))
    except ValidationError:  # the config explains it
        return False


def _is_run(source: Run | str | os.PathLike[str] | None) -> bool:
    return isinstance(source, Run) or (source is not None and RunFolder(Path(source).expanduser()).holds_run)


def _layer_to_evaluate(source: Run | str | os.PathLike[str] | None, step: int | None) -> Layer:
    if source is None:
        return {}
    folder = RunFolder(source.folder if isinstance(source, Run) else Path(source).expanduser().absolute())
    if not isinstance(source, Run) and not folder.holds_run:
        if (folder.path / "config.json").is_file():
            raise BurnishError(f"{source} is a model. Name it by the setting: --model {source}")
        return read_back(read_layer(source, "a recipe, a .toml file or a run folder"))
    if step is not None:
        layer = stored_layer(folder)
        # A diffusion run's `out` would get this step's clips, in place of those of the trained model.
        return without(layer, "out") if layer.get("kind") == "diffusion" else layer
    if folder.status() not in ("finished", "stopped"):
        raise BurnishError(
            f"The run in {folder.path} is {folder.status()}, so its newest model is not written yet. Resume it, or "
            f"evaluate one of its checkpoints: burnish eval {folder.path} --step N"
        )
    return stored_layer(folder) | {"model": trained_model(folder.path)}


@contextlib.contextmanager
def _new_folder(name: str) -> Iterator[Path]:
    """Make a folder under runs/ at once, so that no other run takes its name. It is removed if it stays empty."""
    first = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    made = [] if first.parent.exists() else [first.parent]
    with durable.writing(first):
        first.parent.mkdir(exist_ok=True)
        for path in itertools.chain([first], (Path(f"{first}-{number}") for number in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                path.mkdir(parents=True)
                break
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):  # A folder that holds anything stays.
            for folder in (path, *made):
                folder.rmdir()


def _display(config: RunConfig) -> Display:
    console = Console()
    live = console.is_terminal and console.is_interactive and not console.is_jupyter and not config.quiet
    return LiveDisplay(console) if live else Display(config.quiet)
