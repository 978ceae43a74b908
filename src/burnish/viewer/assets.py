"""The page's own files, and the policy under which a browser runs them."""

from importlib.resources import files

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def read_assets() -> dict[str, str]:
    entries = (files("burnish.viewer") / "page").iterdir()
    return {entry.name: entry.read_text("utf-8") for entry in entries if entry.name.rpartition(".")[2] in TYPES}


def policy(**sources: str) -> str:
    """All else is forbidden. With trusted types required and none allowed, no string can be parsed as markup."""
    allowed = "".join(f"{kind}-src {source}; " for kind, source in sources.items())
    never = "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    return f"default-src 'none'; {allowed}{never}"
