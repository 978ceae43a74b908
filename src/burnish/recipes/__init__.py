"""This package holds ready-made runs. A recipe is a TOML file in this folder, and flags override it like any other."""

from pathlib import Path


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
