"""This module writes the model card of an export: its method, data, settings and scores.

A card is made to be published. So a function appears by its name alone, a file without its folder, and other text only
if it holds nothing like an address, a path or a key. All that a user wrote is set as code, so it is never markup.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.config.arguments import ARGUMENT_TABLES, ENGINE_ARGUMENTS, FUNCTIONS, as_tables, written
from burnish.config.layers import SOURCES, is_among, leaves_of
from burnish.core.records import Metrics
from burnish.core.references import is_built_in, is_placeholder, is_reference, may_be_file
from burnish.language.config import LanguageConfig
from burnish.report.display import describe_scores, printable
from burnish.store.folder import ADAPTER_CONFIG, RunFolder, changes_scores
from burnish.store.kept import is_kept, origin_of

if TYPE_CHECKING:
    from burnish.models.files import ModelFiles

WITHHELD = "(left out, as it may be private)"
# These say where and how fast a run went, or have a place of their own in the card.
_NOT_LISTED: tuple[str, ...] = ("kind", "model", "method", "steps", "epochs", "out", "resume", "quiet", "profile")
_NOT_LISTED += ("device", "threads", "kernels", "checkpoint", "sinks", "cluster", "gateway", "sampler", "learner")
_ALWAYS_LISTED: tuple[str, ...] = ("seed", "optim.lr", "rollout.groups", "rollout.group_size", "rollout.max_tokens")
_ALWAYS_LISTED += ("rollout.temperature", "loss.objective", "advantage.estimator", "lora.alpha", "dpo.beta")
_PROMPTS = {"system": "system prompt", "template": "wording of each task"}
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(:[\w.-]+)?(@[\w./\[\]:%+-]+)?")
_MAY_BE_PRIVATE = re.compile(
    r"://|\S:\S+@\w"  # an address, or a password before a host
    r"|(?<![\w</)\]}])(~|\.\.?)?/[\w.-]+[/.]\w|~/|(?<!\w)[a-z]:\\[\w .-]+\\"  # a path
    r"|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}|\b(sk-|hf_|ghp_)[\w-]{8}|\bbearer\s+\S"  # a key
    r"|(password|passphrase|secret|api.?key|access.?token)\w*\W{0,2}\s*(is\b|[:=])",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSWORD")
ON_NF4 = (  # for a merged model, and for an adapter
    "The adapter was trained on the base in nf4, and is merged into those numbers, not into the original weights.",
    "It was trained on the base in nf4, and `base_quantization_config.json` has the `BitsAndBytesConfig` for that.",
)
ON_YARN = "It was trained with YaRN at a factor of {:g}, which peft does not apply, so give the base that too."
SHORTEST_SECRET = 6  # characters. Shorter text would be found in others by chance.


@dataclass(frozen=True)
class Base:
    """A Base is the model under a starting adapter."""

    name: str | None  # on the hub, or its folder. It is None if only a run has these weights
    commit: str | None = None


@dataclass(frozen=True)
class History:
    """A History says how some weights were trained, up to the step that is exported."""

    method: str  # a sentence, in Markdown
    scores: Sequence[str]  # paragraphs, in Markdown
    base: Base | None  # None unless the starting model was an adapter
    tags: Sequence[str] = ()  # the methods of a run, up to this step
    changes: Sequence[Mapping[str, Any]] = ()  # all those of the run, as its run.json lists them
    own_loop: bool = False  # whether a Trainer was given its data call by call


@dataclass
class Learnt:
    """Learnt records what a Trainer's updates learnt by, since each call may differ from the Trainer's settings."""

    methods: list[str] = field(default_factory=list)
    score: Metrics = field(default_factory=dict)  # of the last batch that was learnt from
    waiting: list[tuple[str, Metrics]] = field(default_factory=list)  # the same, of gradients that are not yet applied

    def add(self, config: LanguageConfig, metrics: Metrics) -> None:
        method = config.method if config.supervised else f"RL with the objective {_name(config.loss.objective)}"
        self.waiting.append((method, {name: float(metrics[name]) for name in ("reward", "loss") if name in metrics}))

    def update(self) -> None:
        self.methods = list(dict.fromkeys([*self.methods, *(method for method, _ in self.waiting)]))
        self.score, self.waiting = self.waiting[-1][1], []


def run_card(config: LanguageConfig, folder: RunFolder, step: int, form: str) -> str:
    """Return the card of one step of a run. `form` is "model", "adapter" or "gguf"."""
    evals, metrics = (folder.logged(file) for file in (folder.evals_file, folder.metrics_file))
    rows = [f"| {row['step']} | {describe_scores(row)} |" for row in evals if row["step"] <= step]
    scores = ["\n".join(["| After step | Evaluation |", "|---|---|", *rows])] if rows else []
    if not any(row["step"] == step for row in evals):
        scores.append(f"These weights, of step {step}, were not evaluated.")
    scores += _training_score(next((row for row in metrics if row["step"] == step), {}))
    stages = _stages(config.method, changes := folder.changes(), step)
    parts = (f"by {_code(name) if name else 'an unrecorded method'} for {_steps(count)}" for name, count in stages)
    method, tags = f"It was trained {', and then '.join(parts)}.", [name for name, _ in stages if name]
    return _card(config, step, form, History(method, scores, _base_of_run(config, folder), tags, changes))


def trainer_card(
    config: LanguageConfig, step: int, form: str, learnt: Learnt, files: "ModelFiles | None" = None
) -> str:
    """Return the card of a Trainer's current weights."""
    by = f", by {' and '.join(map(_code, learnt.methods))}" if learnt.methods else ""
    method = f"It was trained for {_steps(step)} in its author's own loop{by}."
    scores = ["burnish made no evaluation of these weights.", *_training_score(learnt.score)]
    base = None
    if files is not None and files.adapter is not None and not files.adapter.beside_weights:
        source = files.source
        base = Base(origin_of(Path(source.path)) if source.is_folder else source.path, source.revision)
    return _card(config, step, form, History(method, scores, base, own_loop=True))


def how_to_load(named: str | None) -> str:
    """Return a last section for the card of an adapter that names this base, or nothing if that is on the hub."""
    if named is None:
        where = "This adapter fits only the weights in `base/`, in this folder. Load those"
    elif Path(named).is_absolute():
        where = (
            f"The base is not in this folder, and `{ADAPTER_CONFIG}` has its path on the author's machine. Load a copy"
        )
    else:
        return ""
    return f"\n## Loading\n\n{where} as `base`, and then call `PeftModel.from_pretrained(base, folder)`.\n"


def _stages(last: str, changes: Sequence[Mapping[str, Any]], step: int) -> list[tuple[str | None, int]]:
    """Return each method that a run used up to a step, in order, with the number of steps that it took."""
    stages, first, method = [], 1, None
    for change in (each for each in changes if each["setting"] == "method"):
        stages.append((change.get("was", method), min(change["step"], step + 1) - first))
        first, method = change["step"], change.get("now")
    return [(name, count) for name, count in (*stages, (method or last, step + 1 - first)) if count > 0]


def _base_of_run(config: LanguageConfig, folder: RunFolder) -> Base | None:
    """Return the base of the adapter that a run began with, if any. Only the run's own files are read for it."""
    if not is_kept(folder.start):
        return None
    if is_kept(folder.base):
        return Base(origin_of(folder.base))
    adapter = json.loads((folder.start / ADAPTER_CONFIG).read_bytes())
    name, revision = adapter["base_model_name_or_path"], adapter.get("revision")
    return Base(name, config.commits.get(f"{name}@{revision}" if revision else name))


def _card(config: LanguageConfig, step: int, form: str, history: History) -> str:
    unread, screen = config.unread(), _Screen(config)
    later = {change["setting"]: change for change in reversed(history.changes) if change["step"] > step}
    data, settings, prompts, data_sets = [], [], [], list[str]()
    for name, declared, value in leaves_of(config):
        shown = screen.code(name) if name.startswith("domains.") else _code(name)
        if name.partition(".")[0] in _NOT_LISTED or name in (*ARGUMENT_TABLES, *unread):
            continue
        value = later.get(name, {}).get("was", value)
        if name in later and "was" not in later[name]:
            settings.append(f"- {shown}: changed after this step, so the run no longer has the value that was used")
        elif value is None or _is_default(name, declared.default, value):
            continue
        elif is_among(name, SOURCES):
            data.append(f"- {shown}: {screen.source(value)}")
            data_sets += [] if screen.objects_to(str(value)) else filter(None, [_hub_name(value, needs_owner=True)])
        elif name.split(".")[-2:-1] == ["data"] and (called := _PROMPTS.get(name.rpartition(".")[2])):
            prompts.append(f"The {called} ({shown}):\n\n{screen.block(value)}")
        else:
            settings.append(f"- {shown}: {screen.setting(name, value)}")
    if history.own_loop:
        data.append(f"{'- ' if data else ''}The loop gave its data call by call, and burnish kept no record of it.")
    changes = [screen.change(change) for change in history.changes if change["step"] <= step]
    base = config.model if history.base is None else history.base.name
    about = {
        "library_name": {"model": "transformers", "adapter": "peft"}.get(form),
        "base_model": None if screen.objects_to(str(base)) else _hub_name(base),
        "datasets": sorted(set(data_sets)),
        "tags": ["burnish", *dict.fromkeys(history.tags), *(["gguf"] if form == "gguf" else [])],
    }
    start = screen.model(config.model, config.commits.get(config.model))
    if history.base is not None and not is_placeholder(config.model):
        start += f", which is an adapter of {screen.model(base, history.base.commit) if base else 'a local model'}"
    kind = "This LoRA adapter" if form == "adapter" else "This model"
    merged = " Its LoRA adapter is merged in." if config.lora.rank and form != "adapter" else ""
    merged += f" {ON_NF4[form == 'adapter']}" if config.lora.base else ""
    merged += f" {ON_YARN.format(config.yarn_factor)}" if config.yarn_factor and form == "adapter" else ""
    whose = "the Trainer's, which a call may have replaced" if history.own_loop else "the run's"
    lost = " The method changed later, so any that only an earlier method read are lost." if "method" in later else ""
    paragraphs = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in about.items() if value), "---"]),  # YAML
        "# Model card",
        f"{kind} was trained from {start}.{merged}",
        *("## Method", history.method, *changes),
        *("## Data", "\n".join(data) or "The environment made its own tasks.", *prompts),
        *("## Scores", *history.scores),
        "## Settings",
        f"These are {whose}. Others that bear on learning had their defaults in burnish {version('burnish')}.{lost}",
        "\n".join(settings),
    ]
    return "\n\n".join(paragraphs) + "\n"


class _Screen:
    """A _Screen turns what a user gave into Markdown, and leaves out what may be private."""

    def __init__(self, config: LanguageConfig) -> None:
        secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
        for name, _, value in leaves_of(config):
            if is_among(name, FUNCTIONS):
                secrets += _private_arguments(value)
            elif name in (*ARGUMENT_TABLES, ENGINE_ARGUMENTS):
                secrets += _texts_in(value)
        self._secrets = [secret for secret in secrets if len(secret) >= SHORTEST_SECRET]

    def objects_to(self, text: str) -> bool:
        looks_private = _MAY_BE_PRIVATE.search(text) and not _hub_name(text, needs_owner=True)
        return bool(looks_private) or any(secret in text for secret in self._secrets)

    def code(self, text: str) -> str:
        return WITHHELD if self.objects_to(text) else _code(text)

    def block(self, text: str) -> str:
        fence = "``" + _ticks(text)
        return WITHHELD if self.objects_to(text) else f"{fence}text\n{printable(text)}\n{fence}"

    def setting(self, name: str, value: Any) -> str:
        if value is None:
            return "none"
        if is_among(name, FUNCTIONS):
            return ", ".join(map(self._function, value if isinstance(value, list) else [value]))
        if name == "chat.template":
            return "replaced by the one that is saved with this model"
        if is_among(name, ("teacher", "model")):
            return self.model(value)
        if any(map(self.objects_to, _texts_in(value))):
            return WITHHELD
        if isinstance(value, dict):  # A template that was given among its variables is saved with the model too.
            value = {key: item for key, item in value.items() if key != "chat_template"}
        return self.code(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_name))

    def change(self, change: Mapping[str, Any]) -> str:
        name = change["setting"]
        was = f" from {self.setting(name, change['was'])}" if "was" in change else ""
        rescored = changes_scores(name, change.get("now"))
        scores = ", so scores from before and after it cannot be compared" if rescored else ""
        return f"{self.code(name)} changed{was} at step {change['step']:d}{scores}."

    def model(self, model: Any, commit: str | None = None) -> str:
        """Return a model's name on the hub, or the last name of its folder. A run's model is named after the run."""
        if _hub_name(model):
            return self.code(model) + (f" at the commit {_code(commit)}" if commit else "")
        if is_placeholder(model):
            return f"a {self.code(_name(model))} that was loaded in Python"
        path = Path(str(model))
        return f"the local model {self.code((path.parent if path.name in ('model', 'adapter') else path).name)}"

    def source(self, tasks: Any) -> str:
        if isinstance(tasks, tuple) and tasks and all(map(may_be_file, tasks)):
            return ", ".join(map(self.source, tasks))
        if callable(tasks) or (isinstance(tasks, str) and is_reference(tasks)):
            return f"made by the function {self.code(_name(tasks))}"
        if not isinstance(tasks, str) or is_placeholder(tasks) or _is_copy_of_a_list(tasks):
            return "given in Python"
        if _hub_name(tasks, needs_owner=True):
            return f"{self.code(tasks)} on the Hugging Face hub"
        return WITHHELD if "://" in tasks else f"{self.code(Path(tasks).name)}, from local files"

    def _function(self, part: Any) -> str:
        """Return a function's name. Of its arguments, only a built-in's numbers and switches are shown."""
        table = table if isinstance(table := as_tables(part), dict) else {"name": table}
        own = table.items() if is_built_in(table) else ()
        numbers = ", ".join(
            f"{key}={value}" for key, value in own if isinstance(value, int | float) and key != "api_key"
        )
        return self.code(_name(table["name"]) + (f"({numbers})" if numbers else ""))


def _private_arguments(part: Any) -> Iterator[str]:
    """Yield the text of each argument of a setting's functions that a run's own config.toml would not hold."""
    for table in as_tables(part if isinstance(part, list) else [part]):
        if isinstance(table, dict):
            public = set(_texts_in(written(table, "language"))) if is_built_in(table) else set()
            arguments = [value for key, value in table.items() if key not in ("name", "label")]
            yield from (text for text in _texts_in(arguments) if text not in public)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _is_default(name: str, default: Any, value: Any) -> bool:
    is_plain = isinstance(value, str | int | float | tuple | dict)  # A data set cannot be compared.
    return is_plain and name not in _ALWAYS_LISTED and value == default


def _is_copy_of_a_list(path: str) -> bool:
    return Path(path).parent.name == "tasks" and RunFolder(Path(path).parents[1]).holds_run


def _hub_name(given: Any, needs_owner: bool = False) -> str | None:
    """Return the name of a repository on the hub without its revision or split, or None for anything else."""
    found = _HUB_NAME.fullmatch(given) if isinstance(given, str) else None  # A local path is stored as an absolute one.
    if found is None or may_be_file(found["name"]) or (needs_owner and "/" not in found["name"]):
        return None
    return found["name"]


def _name(function: Any) -> str:
    """Return the bare name of a function, given itself, a reference to it or its placeholder."""
    if not isinstance(function, str):
        return getattr(function, "__name__", type(function).__name__)
    return function.removeprefix("<python ")[:-1] if is_placeholder(function) else function.rpartition(":")[2]


def _training_score(metrics: Metrics) -> list[str]:
    name = "reward" if "reward" in metrics else "loss"
    return [f"The last batch of training had a mean {name} of {metrics[name]:.3f}."] if name in metrics else []


def _steps(count: int) -> str:
    return f"{count} step{'' if count == 1 else 's'}"


def _ticks(text: str) -> str:
    """Return a run of backticks that is longer than any in the text, which therefore cannot close it."""
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    line = printable(text).replace("\n", "\\n") or " "
    padding = " " if "`" in line else ""
    return f"{_ticks(line)}{padding}{line}{padding}{_ticks(line)}"
