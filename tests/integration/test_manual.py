"""The manual's examples run, its links lead somewhere, and its reference is current."""

import re

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config

from scripts import reference
from tests.support import REPOSITORY
from tests.support.manual import check_examples, walk_through
from tests.support.marks import slow_except

WALKS = ["docs/trainer.md", "README.md", "docs/tutorial.md", "docs/how-to.md"]
WALKS += ["docs/coming-from.md", "docs/comparing.md"]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (REPOSITORY / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", slow_except(WALKS, "README.md"))
def test_a_pages_examples_run_in_order_with_a_tiny_model(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    walk_through((REPOSITORY / page).read_text())


@pytest.mark.parametrize("page", PAGES)
def test_the_other_examples_run_if_they_stand_alone_and_name_only_what_exists(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_examples((REPOSITORY / page).read_text(), run_python=page not in WALKS)


def test_the_manual_builds_with_no_broken_link(tmp_path):
    build(load_config(str(REPOSITORY / "mkdocs.yml"), site_dir=str(tmp_path), strict=True))
    assert "rollout.max_tokens" in (tmp_path / "reference" / "index.html").read_text()
    for link in re.findall(r"\]\(([^)#]+)", (REPOSITORY / "README.md").read_text()):
        assert (REPOSITORY / link).exists()


def test_the_reference_is_current():
    assert reference.REFERENCE.read_text() == reference.reference(), "run `make docs`"
