"""This module is `burnish chat`, which talks to a model in the terminal. Only replies go to standard output."""

import contextlib
import io
import itertools
import re
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from burnish.chat.chat import Chat
from burnish.chat.context import EpisodeContext
from burnish.chat.messages import Reply
from burnish.cli.flags import parse_flags
from burnish.cli.serve import MAX_TOKENS, SERVED, describe_served, named_model
from burnish.config.base import Layer
from burnish.config.layers import keyword_layer, merge, nest
from burnish.config.stored import stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.core.records import Episode, is_message, text_of
from burnish.core.seeds import derive_seed
from burnish.data.columns import template_columns, templated
from burnish.language.config import TrainerConfig
from burnish.language.trainer import Trainer
from burnish.report.display import Display
from burnish.run import Run
from burnish.store.folder import RunFolder, fingerprint_weights, trained_model

COMPARE, NEW = "--compare", "/new"
_TAKEN = (*(name for name in SERVED if not name.startswith("gateway.")), "data.system", "data.template", "chat.history")
# A run's model is prompted and sampled as it was in training. Its folder already has the chat template.
_INHERITED = {name for name in _TAKEN if name.startswith(("data.", "chat.", "rollout.", "vision."))}
_INHERITED -= {"chat.template", "rollout.max_tokens"}
# A terminal obeys these: the control characters but for tab and newline, and those that reverse the text's direction.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CANNOT_CHAT = "is a reward model, which gives scores and no replies. Name a model that writes text."


def describe_chat() -> str:
    return f"  {COMPARE:<31} Also show the replies of the model that the run started from.\n{describe_served(_TAKEN)}"


def chat(words: list[str]) -> None:
    """Answer each message on standard input, until that ends."""
    sources, settings = parse_flags([word for word in words if word != COMPARE])
    name = named_model("chat", "a chat", sources, settings, _TAKEN)
    folder = RunFolder(Path(name).expanduser().absolute())
    if COMPARE in words and not folder.holds_run:
        raise BurnishError(f"{name} is not a run, so it has no starting model. Drop {COMPARE}, or name a run.")
    with ExitStack() as stack:
        models = {"": keyword_layer({"model": name})}
        if folder.holds_run:
            models = _models_of(folder, COMPARE in words, stack)
        layers = {label: merge(nest("rollout.max_tokens", MAX_TOKENS), own, settings) for label, own in models.items()}
        configs = {label: validate(TrainerConfig, layer) for label, layer in layers.items()}
        data = next(iter(configs.values())).data
        if data.system:
            _note(f"System prompt: {data.system}")
        worded = _wording(data.template)
        speakers = {label: _Speaker(config, stack) for label, config in configs.items()}
        for message in _messages():
            if message.strip() == NEW:
                for speaker in speakers.values():
                    speaker.forget()
            else:
                _show({label: speaker.answer(worded(message)) for label, speaker in speakers.items()})


class _Speaker:
    """A _Speaker is one loaded model, with its own history of the conversation."""

    def __init__(self, config: TrainerConfig, stack: ExitStack) -> None:
        from burnish.language.steps import open_to_evaluate
        from burnish.language.workers import scratch_folder
        from burnish.models.gguf_file import scores_text

        opened, model, _ = open_to_evaluate(config)
        if scores_text(model.files.config.architectures):
            raise BurnishError(f"{config.model} {_CANNOT_CHAT}")
        if config.data.system:
            model.renderer.require_template()
        self._trainer = trainer = stack.enter_context(Trainer.from_config(opened, model, Display(quiet=True)))
        trainer.load_models(stack.enter_context(scratch_folder(config)), stack)
        stack.enter_context(trainer.compute.keeping_the_loop())
        self._numbers = itertools.count()
        self._chat: Chat | None = None

    def forget(self) -> None:
        self._chat = None

    def answer(self, message: str) -> Reply:
        compute, stop = self._trainer.compute, self._trainer.stop
        try:
            with stop.on_signals():
                return compute.run(stop.race(self._ask(message)), when_stalled=stop.check)
        except BurnishError as error:  # A template's complaint may quote a reply.
            raise BurnishError(_harmless(str(error))) from error

    async def _ask(self, message: str) -> Reply:
        trainer = self._trainer
        if self._chat is None:
            seed, system = derive_seed(trainer.config.seed, next(self._numbers)), trainer.config.data.system
            self._chat = Chat(EpisodeContext(trainer.context, Episode({}, 0), trainer.sampler.sample, seed), seed, seed)
            self._chat.messages = [{"role": "system", "content": system}] if system else []
        return await self._chat.ask(message)


def _models_of(folder: RunFolder, compare: bool, stack: ExitStack) -> dict[str, Layer]:
    """Return the settings of a run's trained model, and of its starting model if asked, each under its label."""
    stored, run = stored_layer(folder), Run(folder.path)
    if (kind := stored.get("kind", "language")) != "language":
        raise BurnishError(f"{folder.path} is a {kind} run. Only a language model can chat.")
    if stored.get("method") == "reward_model":
        raise BurnishError(f"{folder.path} {_CANNOT_CHAT}")
    kept = [nest(name, value) for name in (*_INHERITED, "tasks_format") if (value := lookup(stored, name)) is not None]
    shared = merge(nest("data.system", _system_of_episodes(run)), *kept)
    if lookup(shared, "chat.history") == "strict":  # That would end the chat where the template rewrites a turn.
        shared = merge(shared, nest("chat.history", "template"))
    if stored.get("tools"):
        _note("The run's tools are not offered here, because a chat runs none of its code.")
    start = _starting_model(folder, stored) if compare else None
    if run.status in ("finished", "stopped") and (folder.unmerged or folder.model.is_dir()):
        model = Path(trained_model(folder.path))
    else:
        from burnish.export import export

        model = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        step = export(folder, model, None, False, "fp32", False)
        _note(f"The run is {run.status}. This is its checkpoint of step {step}.")
    trained = merge(shared, {"model": str(model)})
    return {"trained": trained, "starting model": merge(shared, start)} if start else {"": trained}


def _starting_model(folder: RunFolder, stored: Layer) -> Layer:
    """Return the settings of the model that a run began with, at its commit and with the run's chat template."""
    model, was = stored["model"], lookup(folder.about(), "models.model.weights") or folder.about().get("base")
    now = fingerprint_weights(model) if "kept" not in stored and Path(model, "config.json").is_file() else None
    if was and now and was != now:
        raise BurnishError(
            f"The weights in {model} have changed since the run in {folder.path} began, so they are not its starting "
            f"model. Put back the same model, or drop {COMPARE}."
        )
    names = ["model", "commits", "kept", "yarn_factor", *(["lora"] if lookup(stored, "lora.base") == "nf4" else [])]
    where = {name: stored[name] for name in names if name in stored}
    return where | nest("chat.template", lookup(stored, "chat.template"))


def _system_of_episodes(run: Run) -> str | None:
    """Return the system prompt with which every episode of a run's last step began, if they had the same one."""
    with contextlib.suppress(BurnishError, OSError):  # The step's files may have been deleted to save room.
        firsts = [episode.messages[0] for episode in run.episodes(len(run.metrics())) if episode.messages]
        texts = {text_of(first) if is_message(first) and first["role"] == "system" else "" for first in firsts}
        if len(texts) == 1:
            return texts.pop() or None
        if texts:
            _note("The run's tasks have different system prompts. Choose one with --data.system.")
    return None


def _wording(template: str | None) -> Callable[[str], str]:
    """Return the function that words a message as data.template worded the run's tasks."""
    if template is None:
        return str
    if len(columns := template_columns(template)) != 1:
        _note(f"data.template needs {len(columns)} columns, so messages are sent as you write them.")
        return str
    _note(f"Each message goes into: {template}")
    return lambda message: templated(template, message, {columns[0]: message})


def _messages() -> Iterator[str]:
    """Yield each line of standard input that is not blank. One that ends in a backslash goes on in the next."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if typed := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` a history, and keys to edit with)
        _note(f"{NEW} starts again, and Ctrl-D ends the chat.")
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            line = input(("  " if lines else "> ") if typed else "").removesuffix("\r")
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                message, lines = "\n".join(lines), []
                if message.strip():
                    yield message
    if "".join(lines).strip():
        yield "\n".join(lines)


def _show(replies: Mapping[str, Reply]) -> None:
    """Print a reply, or two: side by side in a terminal, and otherwise one after the other, each under its label."""
    texts = {label: _harmless(reply.whole) for label, reply in replies.items()}
    if "" in texts:
        print(texts[""], flush=True)
    elif sys.stdout.isatty():
        table = Table(*(Column(label, ratio=1, overflow="fold") for label in texts), expand=True)
        table.add_row(*map(Text, texts.values()))
        Console().print(table)
    else:
        print("\n".join(f"{label}:\n{textwrap.indent(text, '  ')}" for label, text in texts.items()), flush=True)
    for label, reply in replies.items():
        whose = f" ({label})" if label else ""
        if reply.truncated and reply.tokens:
            _note(f"The reply{whose} was cut off after {reply.tokens} tokens.")
        elif reply.truncated:
            _note(f"The conversation{whose} fills the model's context. Send {NEW} to start again.")


def _note(text: str) -> None:
    print(_harmless(text), file=sys.stderr, flush=True)


def _harmless(text: str) -> str:
    """Return text with all that a terminal would obey spelt out, and with all that it cannot show replaced."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    spelt = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    return spelt.encode(encoding, "replace").decode(encoding)
