"""How soon `burnish view` shows a run of 100,000 episodes: `python -m benchmarks.viewer RUN`. It needs Chromium.

The steps of RUN, which is any language run, are copied over and over into a temporary folder. Each trial starts a
fresh server and a fresh page in a browser that is already open. The files are in the system's cache.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from playwright.sync_api import sync_playwright

from burnish.store import durable
from burnish.store.episodes import calls_file
from burnish.store.folder import RunFolder, read_lines

QUIET = ["--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"]


def enlarge(source: RunFolder, copy: RunFolder, wanted: int) -> str:
    shutil.copytree(source.path, copy.path, ignore=shutil.ignore_patterns("checkpoints", "*.safetensors"))
    rows, count = [], 0
    for step, row in enumerate(itertools.cycle(read_lines(source.metrics_file)), 1):
        shutil.copyfile(source.episodes_file(row["step"]), copy.episodes_file(step))
        if (calls := calls_file(source.episodes_file(row["step"]))).is_file():
            shutil.copyfile(calls, calls_file(copy.episodes_file(step)))
        rows.append(row | {"step": step})
        if (count := count + row["episodes"]) >= wanted:
            break
    copy.metrics_file.write_text(durable.json_lines(rows))
    size = sum(file.stat().st_size for file in copy.episodes.iterdir())
    return f"{count:,} episodes in {len(rows):,} steps, {size / 1e6:.0f} MB"


def trial(browser: Any, run: Path, search: str) -> dict[str, float]:
    seconds: dict[str, float] = {}

    def timed(name: str, act: Callable[[], object], selector: str) -> None:
        began = time.perf_counter()
        act()
        page.wait_for_selector(selector, timeout=600_000)
        seconds[name] = time.perf_counter() - began

    whole = ".summary:has(b):not(:has(progress))"
    with browser.new_page() as page:
        began = time.perf_counter()
        words = [sys.executable, "-m", "burnish", "view", str(run), "--port", "0"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[1]
                seconds["the command prints its address"] = time.perf_counter() - began
                timed("the overview is drawn", lambda: page.goto(url), ".metric svg")
                timed("the first episodes are listed", lambda: page.goto(f"{url}#page=episodes"), "td.gist")
                timed("the rest are listed", lambda: None, whole)
                timed("an episode opens", lambda: page.locator("td.step a").first.click(), ".token")
                timed("all are searched", lambda: page.goto(f"{url}#page=episodes&search={search}"), whole)
            finally:
                server.terminate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--search", default="seldom")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        print(enlarge(RunFolder(given.run), copy := RunFolder(Path(folder, "run")), given.episodes))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*QUIET, "--disable-sync"])
        trials = [trial(browser, copy.path, given.search) for _ in range(given.trials)]
        browser.close()
    print(json.dumps({name: round(median(each[name] for each in trials), 2) for name in trials[0]}, indent=2))


if __name__ == "__main__":
    main()
