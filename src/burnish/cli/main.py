"""The commands. A mistake gets one short message and exit status 2; Ctrl-C gets 130."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from burnish.api import dry_run, evaluate, train
from burnish.cli import export, view
from burnish.cli.check import ABOUT_A_MODEL, ABOUT_AN_ENGINE, check, check_engine
from burnish.cli.serve import describe_served, serve
from burnish.config.base import RunConfig
from burnish.config.flags import describe_flags, parse_flags
from burnish.config.kinds import kind_of
from burnish.config.layers import Layer, merge, read_layer
from burnish.config.stored import require_supplied, stored_layer
from burnish.config.validate import validate
from burnish.core.errors import BurnishError, suggestion
from burnish.recipes import recipes
from burnish.store.folder import RunFolder

USAGE = {
    "train": (
        "[RECIPE | FILE.toml] [--dry-run] [--section.key VALUE ...]",
        "Train a model. A dry run shows real episodes, and the time and memory to expect, and keeps nothing.",
    ),
    "eval": ("[RECIPE | FILE.toml | RUN] [--section.key VALUE ...]", "Score a model, with no training."),
    "resume": ("RUN [--steps N]", "Go on with a run, or extend a finished one to N steps in all."),
    "export": export.USAGE,
    "view": view.USAGE,
    "serve": ("MODEL | RUN [--section.key VALUE ...]", "Serve a model over the OpenAI and Anthropic APIs."),
    "check": ("MODEL", "Show a model's tier, stop tokens, template, the cost of each history mode, and its memory."),
    "check-engine": ("MODEL --sampler.kind KIND [--sampler.url URL]", "Check that a vLLM or SGLang engine can train."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    log, handler = logging.getLogger("burnish"), _Warnings()
    log.addHandler(handler)
    try:
        _dispatch(command, words)
    except BurnishError as error:
        if os.environ.get("BURNISH_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `burnish train --help | head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
    return 0


def _dispatch(command: str, words: list[str]) -> None:
    if command == "--version":
        print(f"burnish {version('burnish')}")
    elif command in ("-h", "--help", "help"):
        print("Post-train language models with reinforcement learning.\n")
        print("\n".join(f"  burnish {name} {usage}\n      {about}" for name, (usage, about) in USAGE.items()))
        print(f"\nRecipes: {', '.join(recipes())}. `burnish train --help` lists the settings.", flush=True)
    elif command not in USAGE:
        raise BurnishError(f"There is no command {command}.{suggestion(command, USAGE)} Use {', '.join(USAGE)}.")
    elif command == "export":
        export.export_command(words)
    elif command == "view":
        view.view_command(words)
    elif {"-h", "--help"} & set(words):
        usage, about = USAGE[command]
        print(f"usage: burnish {command} {usage}\n\n{about}", flush=True)
        if command == "serve":
            print(describe_served(), flush=True)
        elif command.startswith("check"):
            print(ABOUT_A_MODEL if command == "check" else ABOUT_AN_ENGINE, flush=True)
        elif command != "resume":
            print(f"Recipes: {', '.join(recipes())}. The value `none` turns a setting off.")
            print(describe_flags(_kind(words)), flush=True)
    elif command == "serve":
        serve(*parse_flags(words))
    elif command.startswith("check"):
        (check if command == "check" else check_engine)(*parse_flags(words))
    else:
        _run(command, words)


def _run(command: str, words: list[str]) -> None:
    dry = command == "train" and "--dry-run" in words
    words = [word for word in words if not (dry and word == "--dry-run")]
    sources, settings = flags_of(words)
    if len(sources) > 1 or (command == "resume" and not sources):
        extra = f"Unexpected argument {sources[1]}. " if sources else "Name the run. "
        raise BurnishError(f"{extra}Usage: burnish {command} {USAGE[command][0]}")
    if command == "eval" and "out" in settings and _kind(words) is not kind_of({"kind": "diffusion"}):
        raise BurnishError(
            "burnish eval prints its scores and writes no files, so nothing would be in --out. Drop it. "
            "To keep the scores, send them to a file: burnish eval ... > scores.txt"
        )
    if command == "resume":
        if "out" in settings:
            raise BurnishError("--out cannot move a run. Copy its folder, and resume the copy.")
        folder = RunFolder(Path(sources[0]).absolute())
        folder.about()
        # A run that failed before its first step starts afresh, from the settings that it stored.
        settings |= {"out": folder.path, "resume": True}
        if not folder.resumable:
            settings = merge(stored_layer(folder) | {"began": None}, settings)
            require_supplied(validate(settings), folder)
        train(**settings)
    else:
        (dry_run if dry else train if command == "train" else evaluate)(*sources, **settings)


def flags_of(words: list[str]) -> tuple[list[str], Layer]:
    return parse_flags(words, _kind(words))


def _kind(words: list[str]) -> type[RunConfig]:
    """Whose flags these are, by --kind or by the recipe, file or run. A mistake in those is explained later."""
    with contextlib.suppress(BurnishError):
        if named := re.search(r"(?:^| )--kind[ =](\w+)", " ".join(words)):
            return kind_of({"kind": named[1]})
        if words and not words[0].startswith("-"):
            folder = RunFolder(Path(words[0]).expanduser())
            return kind_of(stored_layer(folder) if folder.holds_run else read_layer(words[0]))
    return kind_of({})


class _Warnings(logging.Handler):
    """Writes to whatever sys.stderr is at the time, so that the live display can keep clear of it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {self.format(record)}", file=sys.stderr)
