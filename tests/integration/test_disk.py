"""A dry run gives the disk that a run will need, and a run that cannot fit is refused before any update."""

import re
from pathlib import Path

import pytest

import burnish
from burnish.kinds import validate
from burnish.loop.disk import DiskNeed
from tests.support.runs import small_run

UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


def with_free_bytes(monkeypatch, count):
    monkeypatch.setattr("burnish.loop.disk.free_bytes", lambda _: count)


def test_a_dry_run_gives_about_what_the_run_then_takes(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = small_run(model, steps=2, out="run", eval={}, checkpoint={"every": 1}, quiet=False)
    burnish.dry_run(**settings)
    number, unit = re.search(r"Disk: ([\d,.]+) (\w+) at the peak", capsys.readouterr().out).groups()
    taken = sum(path.stat().st_size for path in burnish.train(**settings).folder.rglob("*") if path.is_file())
    assert float(number.replace(",", "")) * UNITS[unit] == pytest.approx(taken, rel=0.25)
    with_free_bytes(monkeypatch, 1000)
    burnish.dry_run(**settings | {"out": "other"})
    assert "other has 1.0 kB free" in capsys.readouterr().out


def test_checkpoints_that_cannot_fit_are_refused_and_the_advice_works(model, tmp_path, monkeypatch):
    settings = small_run(model, steps=4, out=tmp_path / "run", eval={}, checkpoint={"every": 1, "keep": 3})
    checkpoint = 3 * sum(path.stat().st_size for path in Path(model).glob("*.safetensors"))
    with_free_bytes(monkeypatch, int(2.5 * checkpoint))
    with pytest.raises(burnish.BurnishError, match=r"needs .* checkpoints \(4 of .* set checkpoint.keep = 1"):
        burnish.train(**settings)
    assert not (tmp_path / "run/metrics.jsonl").exists()
    assert burnish.train(**settings | {"checkpoint": {"every": 1, "keep": 1, "best": False}}).status == "finished"


def test_episodes_that_cannot_fit_are_refused_unless_a_callback_may_end_the_run(model, tmp_path, monkeypatch, caplog):
    settings = small_run(model, steps=10**6, out=tmp_path / "run", eval={})
    with_free_bytes(monkeypatch, 10**8)
    with pytest.raises(burnish.BurnishError, match=r"episodes \(1000000 steps of .* take at most \d+ steps"):
        burnish.train(**settings)
    assert not list((tmp_path / "run").glob("checkpoints/step-*"))
    assert burnish.train(**settings, on_step=lambda _: True).status == "stopped"
    assert "the disk will fill up" in caplog.text


def test_the_saves_of_the_best_checkpoint_are_counted(model):
    config = validate(small_run(model, steps=12))
    assert [DiskNeed.of(config, {}, 0, evaluates).held for evaluates in (True, False)] == [4, 1]
