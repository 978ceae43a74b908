"""These are the built-in tools. Use one as it is, or give it arguments first: `search(path="docs.jsonl")`."""

from burnish.chat.tools import Toolbox
from burnish.tools.interpreter import Python
from burnish.tools.mcp_client import MCP
from burnish.tools.retrieval import Search

mcp, python, search = MCP(), Python(), Search()

__all__ = ["mcp", "python", "search"]
BUILT_IN: dict[str, Toolbox] = {name: globals()[name] for name in __all__}
