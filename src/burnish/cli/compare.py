"""This module is the `burnish compare` command, and the flags of `burnish eval` that prepare for it."""

import argparse

from burnish.comparison import SHOWN, compare
from burnish.report.display import Display


def add_arguments(evaluate: argparse.ArgumentParser, command: argparse.ArgumentParser) -> None:
    """Add the flags of `burnish eval` that are not settings to its parser, and set up that of `burnish compare`."""
    evaluate.allow_abbrev = False  # A misspelt setting must not be taken for one of these.
    evaluate.add_argument("--step", metavar="N", type=int, help="a run's kept checkpoint, or 0 for its starting model")
    evaluate.add_argument("--rows", metavar="FILE", help="write a row for each episode to this new .jsonl file")

    command.set_defaults(handler=_compare)
    command.add_argument("a", metavar="A", help="the file that `burnish eval --rows` wrote")
    command.add_argument("b", metavar="B", help="another; the difference is B less A")
    command.add_argument("--metric", metavar="NAME", help="the column to compare [reward, or loss if supervised]")
    command.add_argument("--by", metavar="COLUMN", help="match tasks by this column [by their content]")
    command.add_argument("--shared", action="store_true", help="compare the tasks in both, although one has others")
    command.add_argument("--all", action="store_true", help=f"list every task that flipped [{SHOWN} in each direction]")


def _compare(given: argparse.Namespace, others: list[str]) -> None:
    if others:
        given.parser.error(f"unrecognized arguments: {' '.join(others)}")
    comparison = compare(given.a, given.b, metric=given.metric, by=given.by, shared=given.shared)
    Display(quiet=False).say(comparison.summary(None if given.all else SHOWN))
