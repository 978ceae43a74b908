"""Running and checking the code blocks of a page of the manual, which is given as Markdown text."""

import ast
import re
import shlex
import tomllib
from pathlib import Path

from burnish.cli.main import USAGE, flags_of
from burnish.kinds import KINDS
from tests.support.runs import command
from tests.support.tiny import save_tiny_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READERS_OWN = re.compile(r'\.jsonl"|\.jpg"|"runs/')  # files that an example takes its reader to have


def blocks(page):
    """Return each code block's language, the name of the file that it shows (if any), and its text."""
    return re.findall(r'(?ms)^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', page)


def commands(text):
    """Return the arguments of each `burnish` command in a code block."""
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("burnish ")]


def walk_through(page):
    """Follow a page from top to bottom in the current folder, with a tiny model in place of the real one."""
    model, names, ran = save_tiny_model(Path.cwd() / "model", max_position_embeddings=2048), {}, 0
    for language, file, text in blocks(page):
        text = text.replace(REAL_MODEL, model)
        if file:
            Path(file).write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            assert [command(*words) for words in commands(text)] == [0] * len(text.splitlines())
        ran += language in ("python", "sh")
    assert ran and list(Path.cwd().glob("runs/*/model/model.safetensors"))


def check_examples(page, run_python):
    """Check that a page's settings, commands and flags exist, and that its Python compiles.

    With `run_python`, also run each Python block that needs none of the reader's own files.
    """
    names = {}
    settings = {name for kind in KINDS.values() for name, _ in kind.leaves()} | KINDS["language"].ALIASES.keys()

    def check(table, prefix=""):
        for key, value in table.items():
            if prefix + key not in settings:
                assert isinstance(value, dict), prefix + key
                check(value, f"{prefix}{key}.")

    for language, _, text in blocks(page):
        if language == "python":
            code = compile(text, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if run_python and not (READERS_OWN.search(text) or "(..., reward" in text):
                exec(code, names)
        elif language == "toml":
            check(tomllib.loads(text))
        for name, *words in commands(text):
            assert name in USAGE
            if name == "eval":  # These two flags are not settings.
                words = shlex.split(re.sub(r"--(step|rows) \S+", "", shlex.join(words)))
            if name == "check":  # Nor are these.
                words = shlex.split(re.sub(r"--(gpu|host-memory) \S+", "", shlex.join(words)))
            if name in ("train", "eval", "resume", "serve", "chat", "check", "check-engine"):
                flags_of([word for word in words if word not in ("--dry-run", "--compare", "--help")])
