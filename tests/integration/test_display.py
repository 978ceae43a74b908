import io
import re
import sys
from pathlib import Path

import pytest
from rich.console import Console

import burnish
from burnish.language.recording import pipeline_usage
from burnish.report.display import Display, LiveDisplay, clock, sparkline
from tests.support.runs import small_run, train_until, varied

UNRULY = "[/b] [red]a :smile: \x1b[2J\x9b1m\x07\r\nb\N{RIGHT-TO-LEFT OVERRIDE}"
TAMED = "[/b] [red]a :smile: [2J 1m b"


def step(number, reward=0.5):
    return {"step": number, "reward": reward, "sampled_tokens": 3000, "seconds": 2}


@pytest.fixture(params=[40, 80])
def console(request, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(request.param))
    return Console(file=io.StringIO())


def test_a_log_gets_plain_lines_and_an_ending(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = burnish.train(**small_run(model, steps=2), out="run")
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out
    assert printed.err == ""
    lines = re.findall(
        r"^step (\d)/2  reward (\S+)  (\S+) cut off  [\d,]+ tokens/s  \d+:\d\d left  \"", printed.out, re.MULTILINE
    )
    assert lines == [(str(row["step"]), f"{row['reward']:.3f}", f"{row['truncated']:.0%}") for row in run.metrics()]
    assert f"Before: {run.evals()[0]['reward']:.3f}" in printed.out
    assert f"After:  {run.evals()[-1]['reward']:.3f}" in printed.out
    assert "The model is in run/model." in printed.out


def test_quiet_prints_nothing(model, tmp_path, capfd):
    burnish.train(**small_run(model, steps=1), out=tmp_path, quiet=True)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("reward", "advice"), [(varied, "resume=True"), ("tests.support.runs:varied", "resume 'my run'")]
)
def test_an_interrupted_run_says_how_to_go_on(model, tmp_path, monkeypatch, capsys, reward, advice):
    monkeypatch.chdir(tmp_path)
    train_until(1, **small_run(model, reward=reward), out="my run")
    assert re.search(f"Saved at step 1.*{advice}\n$", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(("reward", "warnings"), [(lambda reply, task: 0.35, 1), (varied, 0)])
@pytest.mark.parametrize("steps", [2, 7])
def test_a_constant_reward_is_warned_of_once(model, tmp_path, caplog, steps, reward, warnings):
    burnish.train(**small_run(model, reward=reward, steps=steps, eval={}), out=tmp_path, quiet=True)
    assert len(re.findall("No learning signal.*reward is constant", caplog.text)) == warnings


def test_a_plain_line_keeps_a_reply_as_text(capsys):
    display = Display()
    with display.following([], 10):
        display.step(step(1), UNRULY)
    assert capsys.readouterr().out == f'step  1/10  reward 0.500  1,500 tokens/s  0:18 left  "{TAMED}"\n'


def test_an_ascii_or_closed_pipe_does_not_end_a_run(monkeypatch):
    class Pipe(io.BytesIO):
        reading = True

        def write(self, data):
            if not self.reading:
                self.reading = True
                raise BrokenPipeError
            return super().write(data)

    display, pipe = Display(), Pipe()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe, encoding="ascii"))
    display.say("é")
    assert pipe.getvalue() == b"?\n"
    pipe.reading = False
    display.say("é")


def test_the_live_display(console):
    display = LiveDisplay(console)
    with display.following([step(1, 0.0), step(2, 0.5)], 10):
        display.phase("sampling")
        display.step(step(3, 1.0), UNRULY + " long" * 99)
    drawn = console.file.getvalue()
    frame = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", drawn.rpartition("\x1b[2K")[2])
    assert all(part in frame for part in ("3/10", "0:14 left", "▁▅█", "1.000", "1,500 tokens/s", TAMED)), frame
    assert len(frame.splitlines()) == 4
    assert len(frame.splitlines()[-1] + "^C") < console.width
    assert "\x1b[2J" not in drawn
    assert drawn.endswith("\x1b[?25h")  # the cursor is back


def test_what_a_user_prints_under_the_live_display_stays_text(console, capsys):
    with LiveDisplay(console).following([], 1):
        print("[/b] half a line", end="", flush=True)
        print("for the log", file=sys.stderr)
    assert "[/b] half a line" in console.file.getvalue()
    assert capsys.readouterr().err == "for the log\n"


def test_the_lines_that_load_the_model_are_never_wrapped(console):
    model = Path("/a/long/way/to/[the]/model")
    LiveDisplay(console).finish([], model, pipeline_usage)
    assert f"model={str(model)!r})\n" in console.file.getvalue()


def test_figures():
    assert [clock(seconds) for seconds in (0, 59.6, 3661)] == ["0:00", "1:00", "1:01:01"]
    assert sparkline([2, 2], 4) == "▁▁"
    assert sparkline([0] * 500 + [1] * 500, 4) == "▁▁██"
