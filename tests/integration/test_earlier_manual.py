"""A program that follows an earlier manual still works. That manual's examples are in `tests/stored/manual.md`."""

import pkgutil
import re

import pytest

from tests.support import REPOSITORY
from tests.support.manual import check_examples, walk_through

STORED = (REPOSITORY / "tests" / "stored" / "manual.md").read_text()
PAGES = dict(re.findall(r"(?ms)^## (\S+\.md)\n(.*?)(?=^## |\Z)", STORED))
NAMES = sorted(set(re.findall(r"\bburnish(?:\.\w+)+", STORED)))
WALKS = ["README.md", "docs/tutorial.md", "docs/how-to.md"]


@pytest.mark.slow
@pytest.mark.parametrize("page", WALKS)
def test_a_pages_examples_still_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    walk_through(PAGES[page])


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_other_examples_still_run_or_name_only_what_exists(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_examples(PAGES[page], run_python=page not in WALKS)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_it_shows_can_still_be_imported(name):
    assert pkgutil.resolve_name(name) is not None
