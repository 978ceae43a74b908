"""The manual's examples run, its reference is current, and nothing that was offered has gone."""

import ast
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config

from burnish.cli.main import flags_of
from burnish.config import layers
from burnish.config.flags import parse_flags
from burnish.config.kinds import KINDS
from scripts import surface
from tests.support.methods import configure
from tests.support.runs import command
from tests.support.tiny import save_tiny_model

ROOT, REAL = surface.ROOT, "HuggingFaceTB/SmolLM2-135M-Instruct"
WALKS = ["README.md", "docs/tutorial.md", "docs/how-to.md"]
READERS_OWN = re.compile(r'\.jsonl"|\.jpg"|"runs/')  # files that an example takes its reader to have
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r'(?ms)^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', page.read_text())


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("burnish ")]


@pytest.mark.parametrize("page", WALKS)
def test_a_pages_examples_run_in_order_with_a_tiny_model(page, tmp_path, monkeypatch):
    model, names, ran = save_tiny_model(tmp_path / "model", max_position_embeddings=2048), {}, 0
    monkeypatch.chdir(tmp_path)
    for language, file, text in blocks(ROOT / page):
        text = text.replace(REAL, model)
        if file:
            Path(file).write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            assert [command(*words) for words in commands(text)] == [0] * len(text.splitlines())
        ran += language in ("python", "sh")
    assert ran and list(tmp_path.glob("runs/*/model/model.safetensors"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_other_examples_run_if_they_stand_alone_and_name_only_what_exists(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, walked = {}, str(page.relative_to(ROOT)) in WALKS
    settings = {name for kind in KINDS.values() for name, _ in kind.leaves()} | layers.ALIASES.keys()

    def check(table, prefix=""):
        for key, value in table.items():
            if prefix + key not in settings:
                assert isinstance(value, dict), prefix + key
                check(value, f"{prefix}{key}.")

    for language, _, text in blocks(page):
        if language == "python":
            code = compile(text, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if not (walked or READERS_OWN.search(text) or "(..., reward" in text):
                exec(code, names)
        elif language == "toml":
            check(tomllib.loads(text))
        for name, *words in commands(text):
            assert name in surface.USAGE
            if name in ("train", "eval", "resume", "serve", "check", "check-engine"):
                flags_of([word for word in words if word not in ("--dry-run", "--help")])


def test_the_manual_builds_with_no_broken_link(tmp_path):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path), strict=True))
    assert "rollout.max_tokens" in (tmp_path / "reference" / "index.html").read_text()
    for link in re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text()):
        assert (ROOT / link).exists()


def test_nothing_that_was_offered_has_gone_and_the_reference_is_current():
    promised, offered = set(surface.PUBLIC.read_text().splitlines()), surface.offered()
    assert not promised - offered, "these must keep working"
    assert not offered - promised and surface.REFERENCE.read_text() == surface.reference(), "run `make docs`"


def test_a_renamed_setting_keeps_its_old_name_with_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(layers.RENAMED, "optim.rate", "optim.lr")
    for given in ({"optim": {"rate": 0.5}}, parse_flags(["--optim.rate", "0.5"])[1]):
        assert configure(**given).optim.lr == 0.5
    assert caplog.messages == ["optim.rate is now called optim.lr. The old name will keep working."] * 2
