"""Run folders that a release wrote."""

from pathlib import Path

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
