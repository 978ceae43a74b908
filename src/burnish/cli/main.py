"""This module is the `burnish` command. A mistake gets one short message and exit status 2, and Ctrl-C gets 130."""

import argparse
import contextlib
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from burnish.api import branch, dry_run, evaluate, train
from burnish.cli import compare
from burnish.cli.chat import chat, describe_chat
from burnish.cli.check import ABOUT_A_MODEL, ABOUT_AN_ENGINE, check, check_engine
from burnish.cli.flags import describe_flags, parse_flags
from burnish.cli.serve import describe_served, serve
from burnish.config.base import Layer, RunConfig
from burnish.config.layers import merge, read_layer
from burnish.config.stored import require_supplied, stored_layer
from burnish.core.errors import BurnishError, suggestion
from burnish.core.plain import lookup
from burnish.kinds import kind_of, validate
from burnish.recipes import recipes
from burnish.report.findings import merit
from burnish.store.best import export_best
from burnish.store.blanking import blanked_traceback
from burnish.store.folder import RunFolder, read_lines

USAGE = {
    "train": (
        "[RECIPE | FILE.toml] [--dry-run] [--section.key VALUE ...]",
        "Train a model. A dry run shows real episodes, and the time and memory to expect, and keeps nothing.",
    ),
    "eval": (
        "[RECIPE | FILE.toml | RUN] [--step N] [--rows FILE] [--section.key VALUE ...]",
        "Score a model or a run's checkpoint, with no training.",
    ),
    "compare": (
        "A B [--metric NAME] [--by COLUMN] [--shared] [--all]",
        "Compare two evaluations' rows, task by task: the difference, its interval, and the tasks that flipped.",
    ),
    "resume": (
        "RUN [--steps N] [--section.key VALUE ...]",
        "Go on with a run, or extend a finished one to N steps in all. Most settings may change.",
    ),
    "branch": (
        "RUN DEST [--step N] [--section.key VALUE ...]",
        "Start a new run in DEST from a kept checkpoint, with its optimiser and its place in the data.",
    ),
    "export": (
        "RUN [DEST] [--step N | --best] [--dtype TYPE] [--adapter] [--push OWNER/NAME [--public]]",
        "Copy a run's model to a folder, a .gguf file or the hub, or its best episodes to a .jsonl file for SFT.",
    ),
    "chat": (
        "MODEL | RUN [--compare] [--section.key VALUE ...]",
        "Talk to a model in the terminal. Each line of the input is a message, and /new starts again.",
    ),
    "view": (
        "RUN... [--port N] [--host ADDRESS] [--html FILE]",
        "Show runs in a browser, live while they train, or write them to one page that needs nothing else.",
    ),
    "serve": ("MODEL | RUN [--section.key VALUE ...]", "Serve a model over the OpenAI and Anthropic APIs."),
    "check": (
        "MODEL [--gpu SIZE | NAME [--host-memory SIZE]] [--section.key VALUE ...]",
        "Show a model's tier, stop tokens, template, history modes and memory, or how a run would fit on some GPU.",
    ),
    "check-engine": ("MODEL --sampler.kind KIND [--sampler.url URL]", "Check that a vLLM or SGLang engine can train."),
}
_OWN_FLAGS = ("compare", "export", "view")  # The flags of the other commands are settings.
LOOPBACK = "127.0.0.1"
_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# A user who ends DEST like this expects one file of that format. Any other dot, as in qwen2.5-0.5b, is part of a name.
_FILE_ENDINGS = re.compile(
    r"\.(ggml|safetensors|bin|pt|pth|ckpt|pkl|onnx|npz|h5|keras|tflite|mlpackage|engine|llamafile|nemo"
    r"|zip|tar|tgz|gz|bz2|xz|zst|7z|json|ndjson|csv|tsv|parquet|arrow|xlsx|txt|html)",
    re.IGNORECASE,
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` or else the command line names, and return its exit status."""
    log, handler = logging.getLogger("burnish"), _Warnings()
    log.addHandler(handler)
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
    except BurnishError as error:
        if os.environ.get("BURNISH_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has left, as `head` does. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (blanked := blanked_traceback(error)) is None:
            raise
        print(blanked, end="", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
    return 0


def _dispatch(words: list[str]) -> None:
    if words[0] not in (*USAGE, "help", "-h", "--help", "--version"):  # argparse would not suggest the nearest command.
        raise BurnishError(f"There is no command {words[0]}.{suggestion(words[0], USAGE)} Use {', '.join(USAGE)}.")
    parser = _parser()
    given, others = parser.parse_known_args(words)  # The settings' flags are left in order, for `parse_flags`.
    if given.version:
        print(f"burnish {version('burnish')}")
    elif given.help or given.command == "help":
        print(parser.format_help(), end="", flush=True)  # argparse's own action would ignore a closed pipe.
    else:
        given.handler(given, others)


def _parser() -> argparse.ArgumentParser:
    listed = "\n".join(f"  burnish {name} {usage}\n      {about}" for name, (usage, about) in USAGE.items())
    parser = argparse.ArgumentParser(
        "burnish",
        "burnish COMMAND ...",
        f"Post-train language models with reinforcement learning.\n\n{listed}",
        f"Recipes: {', '.join(recipes())}. `burnish train --help` lists the settings.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,  # A setting such as --v must not be taken for --version.
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("--version", action="store_true", help="show the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", prog="burnish", help="one of those above")
    commands.add_parser("help")
    for name, (usage, about) in USAGE.items():
        command = commands.add_parser(name, usage=f"%(prog)s {usage}", description=about, add_help=name in _OWN_FLAGS)
        command.set_defaults(handler=_with_settings, parser=command)

    branching = commands.choices["branch"]
    branching.allow_abbrev = False
    branching.set_defaults(handler=_branch)
    branching.add_argument("--step", metavar="N", type=int, help="the checkpoint of this step, in place of the newest")
    compare.add_arguments(commands.choices["eval"], commands.choices["compare"])

    checking = commands.choices["check"]
    checking.allow_abbrev = False
    checking.add_argument(
        "--gpu", metavar="SIZE | NAME", help="plan for this card, such as 24GB or H100, or for 8xH100"
    )
    checking.add_argument("--host-memory", metavar="SIZE", help="with --gpu: the memory of its machine [32GB]")

    export = commands.choices["export"]
    export.set_defaults(handler=_export)
    export.add_argument("run", metavar="RUN", type=Path)
    export.add_argument("destination", metavar="DEST", type=Path, nargs="?", help="with --push, it may be left out")
    which = export.add_mutually_exclusive_group()
    which.add_argument("--step", metavar="N", type=int, help="the checkpoint of this step, in place of the newest")
    which.add_argument("--best", action="store_true", help="the checkpoint with the best evaluation")
    export.add_argument(
        "--dtype", type=lambda word: _DTYPES.get(word, word), choices=_DTYPES.values(), help="of the weights [fp32]"
    )
    export.add_argument("--adapter", action="store_true", help="of a LoRA run: the adapter alone, not merged")
    export.add_argument("--push", metavar="OWNER/NAME", help="upload the model to a private repository on the hub")
    export.add_argument("--public", action="store_true", help="with --push: let anyone download it")
    export.add_argument("--min-reward", metavar="R", type=float, help="of a .jsonl: the least reward [above 0]")

    view = commands.choices["view"]
    view.set_defaults(handler=_view)
    view.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run's folder; several are overlaid")
    view.add_argument("--port", metavar="N", type=int, help="to listen on [8787, or any if that is taken]")
    view.add_argument("--host", metavar="ADDRESS", help=f"to listen on [{LOOPBACK}: this machine alone]")
    view.add_argument("--html", metavar="FILE", type=Path, help="write one self-contained report, and serve nothing")
    return parser


def _with_settings(given: argparse.Namespace, words: list[str]) -> None:
    """Run a command whose flags are settings, or print its help, which depends on the kind of run."""
    of_a_model = {"serve": serve, "check-engine": check_engine}
    if {"-h", "--help"} & set(words):
        print(given.parser.format_help(), _settings_help(given.command, words), sep="", flush=True)
    elif given.command == "chat":
        chat(words)
    elif given.command == "check":
        check(*parse_flags(words), given.gpu, given.host_memory)
    elif given.command in of_a_model:
        of_a_model[given.command](*parse_flags(words))
    elif given.command == "eval":
        _run("eval", words, step=given.step, rows=given.rows)
    else:
        _run(given.command, words)


def _settings_help(command: str, words: list[str]) -> str:
    if command in ("train", "eval"):
        return f"Recipes: {', '.join(recipes())}. The value `none` turns a setting off.\n{describe_flags(_kind(words))}"
    if command == "chat":
        return describe_chat()
    if command == "serve":
        return describe_served()
    return {"check": ABOUT_A_MODEL, "check-engine": ABOUT_AN_ENGINE}.get(command, "")


def _run(command: str, words: list[str], **options: Any) -> None:
    """Run `burnish train`, `burnish eval` or `burnish resume`. `options` are eval's flags that are not settings."""
    dry = command == "train" and "--dry-run" in words
    words = [word for word in words if not (dry and word == "--dry-run")]
    sources, settings = flags_of(words)
    if len(sources) > 1 or (command == "resume" and not sources):
        extra = f"Unexpected argument {sources[1]}. " if sources else "Name the run. "
        raise BurnishError(f"{extra}Usage: burnish {command} {USAGE[command][0]}")
    if command == "eval" and "out" in settings and _kind(words) is not kind_of({"kind": "diffusion"}):
        raise BurnishError(
            "burnish eval prints its scores and writes no files in a folder, so nothing would be in --out. Drop it. "
            "To keep each episode's score, add --rows scores.jsonl"
        )
    if command == "eval" and "steps" in settings and sources and RunFolder(Path(sources[0]).expanduser()).holds_run:
        raise BurnishError(f"An evaluation takes no steps. To score a checkpoint, write --step {settings['steps']}")
    if command == "resume":
        if "out" in settings:
            raise BurnishError(
                "--out cannot move a run. Copy its folder, and resume the copy; or use `burnish branch`."
            )
        folder = RunFolder(Path(sources[0]).absolute())
        folder.about()
        # A run that failed before its first step starts afresh, from the settings that it stored.
        settings |= {"out": folder.path, "resume": True}
        if not folder.resumable:
            settings = merge(stored_layer(folder) | {"began": None}, settings)
            require_supplied(validate(settings), folder)
        train(**settings)
    elif command == "eval":
        evaluate(*sources, **options, **settings)
    elif dry:
        dry_run(*sources, **settings)
    else:
        train(*sources, **settings)


def _branch(given: argparse.Namespace, words: list[str]) -> None:
    if {"-h", "--help"} & set(words):
        return _with_settings(given, words)
    folders, settings = flags_of(words)
    if len(folders) != 2:
        raise BurnishError(f"Name the run, and a folder for its branch. Usage: burnish branch {USAGE['branch'][0]}")
    branch(folders[0], folders[1], step=given.step, **settings)


def flags_of(words: list[str]) -> tuple[list[str], Layer]:
    """Split a command's words into its sources (a recipe, file or run) and its settings."""
    return parse_flags(words, _kind(words))


def _kind(words: list[str]) -> type[RunConfig]:
    """Return the config class that --kind or the recipe, file or run names. A mistake in them is reported later."""
    with contextlib.suppress(BurnishError):
        if named := re.search(r"(?:^| )--kind[ =](\w+)", " ".join(words)):
            return kind_of({"kind": named[1]})
        if words and not words[0].startswith("-"):
            folder = RunFolder(Path(words[0]).expanduser())
            return kind_of(stored_layer(folder) if folder.holds_run else read_layer(words[0]))
    return kind_of({})


def _export(given: argparse.Namespace, others: list[str]) -> None:
    if given.destination is None and others and not others[0].startswith("-"):  # argparse misses it after a flag.
        given.destination = Path(others.pop(0))
    if others:
        given.parser.error(f"unrecognized arguments: {' '.join(others)}")
    if given.push is None and given.public:
        raise BurnishError("--public is for --push. Drop it, or add --push OWNER/NAME.")
    if given.push is None and given.destination is None:
        raise BurnishError(f"Name DEST, or add --push. Usage: burnish export {USAGE['export'][0]}")
    folder = RunFolder(given.run.expanduser())
    folder.about()
    destination = given.destination and given.destination.expanduser().resolve()
    ending = given.destination.suffix if destination else ""
    if ending.lower() == ".jsonl":
        if given.step is not None or given.best or given.dtype or given.adapter or given.push is not None:
            raise BurnishError(
                "A .jsonl file gets episodes, not a model. Drop --step, --best, --dtype, --adapter and --push."
            )
        rows, tasks = export_best(folder, destination, given.min_reward)
        print(f"Exported the best episode of {rows} of {tasks} tasks to {given.destination}")
        return
    if given.min_reward is not None:
        raise BurnishError("--min-reward chooses episodes. Drop it, or name a .jsonl file as DEST.")
    if _FILE_ENDINGS.fullmatch(ending) and not destination.is_dir():
        raise BurnishError(
            f"burnish cannot write a {ending} file. It exports episodes to a .jsonl file, and a model to a .gguf file "
            f"or a folder of safetensors, so name a folder such as {str(given.destination).removesuffix(ending)}-model."
        )

    from burnish.export import export, push
    from burnish.language.card import ON_NF4

    chosen = (folder, destination, given.step, given.best, given.dtype or "fp32", given.adapter)
    step, address = (export(*chosen), None) if given.push is None else push(*chosen, given.push, given.public)
    if destination:
        print(f"Exported step {step} to {given.destination}")
    if address:
        print(f"Pushed step {step} to {address}, which is {'public' if given.public else 'private'}")
    if lookup(stored_layer(folder), "lora.base") == "nf4":
        print(ON_NF4[given.adapter])
    evals = {row["step"]: merit(row) for row in read_lines(folder.evals_file)} if given.best else {}
    if 0 in evals and not folder.scored_alike_since() and evals[0] > evals[step]:
        print("It is the best of the trained steps, but the model that the run started from scored better.")


def _view(given: argparse.Namespace, others: list[str]) -> None:
    """Run `burnish view`. `others` holds any runs that were named after a flag."""
    if flags := [word for word in others if word.startswith("-")]:
        given.parser.error(f"unrecognized arguments: {' '.join(flags)}")
    runs = [*given.runs, *map(Path, others)]

    from burnish.viewer.reading import Confined

    folders = list({folder.path: folder for folder in map(Confined, runs)}.values())
    for folder in folders:
        if not folder.holds_run and (inner := sorted(folder.path.glob("*/run.json"))):
            raise BurnishError(f"{folder.path} is a folder of runs. Name some of them, such as {inner[0].parent}.")
        folder.about()
    if given.html is not None:
        if given.port is not None or given.host is not None:
            raise BurnishError("--html writes a file and serves nothing. Drop --port and --host.")
        if given.html.suffix.lower() not in (".html", ".htm") or given.html.expanduser().is_dir():
            raise BurnishError(f"--html needs the name of an .html file, not {given.html}. Try --html report.html.")

        from burnish.viewer.report import write_report

        count, whole = write_report(folders, given.html.expanduser())
        print(f"Wrote {given.html}, with {'all' if whole else 'a sample of'} {count:,} episodes")
        return

    from burnish.viewer.server import Routes, listen
    from burnish.viewer.server import serve as serve_pages

    host = given.host or LOOPBACK
    with listen(host, given.port) as listener:
        routes = Routes(folders, host)
        shown = {"0.0.0.0": LOOPBACK, "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        print(f"Open http://{shown}:{listener.getsockname()[1]}/?token={routes.token} (Ctrl-C ends it)", flush=True)
        serve_pages(routes, listener)


class _Warnings(logging.Handler):
    """This handler writes to whatever sys.stderr is at the time, so that the live display can redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {self.format(record)}", file=sys.stderr)
