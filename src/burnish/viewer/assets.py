"""This module reads the page's HTML, CSS and JavaScript, and builds its Content Security Policy."""

from importlib.resources import files

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def read_assets() -> dict[str, str]:
    entries = (files("burnish.viewer") / "page").iterdir()
    return {entry.name: entry.read_text("utf-8") for entry in entries if entry.name.rpartition(".")[2] in TYPES}


def policy(**sources: str) -> str:
    """Return a Content Security Policy that allows only these sources."""
    # With trusted types required and none allowed, no string can be parsed as markup.
    allowed = "".join(f"{kind}-src {source}; " for kind, source in sources.items())
    never = "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    return f"default-src 'none'; {allowed}{never}"
