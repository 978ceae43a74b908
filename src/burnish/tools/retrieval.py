"""Search: in a local index, or by a retriever over HTTP."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pydantic import Field, PrivateAttr

from burnish.chat.tools import Tool, Toolbox, ToolError, as_tool
from burnish.core.errors import BurnishError
from burnish.core.references import TaskSource
from burnish.runtime.http import Service
from burnish.runtime.jobs import Workers
from burnish.tools.index import Index, document_text, index_of

_worker = Workers(1)  # so an index is built once, and never read by two threads


class Search(Toolbox, Service):
    name = "search"
    path: TaskSource = None
    results: int = Field(default=3, ge=1)
    timeout: float = Field(default=30.0, gt=0)
    _index: Index | None = PrivateAttr(default=None)

    def prepare(self) -> None:
        if (self.path is None) == (self.url is None):
            raise BurnishError("search needs either path, to a corpus, or url, to a retriever. Give it one of them.")
        self._index = None if self.path is None else index_of(self.path)

    async def tools(self) -> Sequence[Tool]:
        if self._index is None and (self.url is None or self.path is not None):
            await _worker(lambda: None if self._index else self.prepare())
        return [dataclasses.replace(as_tool(self.search), timed=True)]

    async def search(self, query: str) -> str:
        """Search the documents.

        Args:
            query: Words to look for.
        """
        if not query.strip():
            raise ToolError("The query is empty.")
        if self._index is not None:
            found = await _worker(self._index.search, query, self.results)
        else:
            # Cut and cleaned, so that no query can make the retriever fail, which would excuse the episode.
            queries = [query[:2000].encode(errors="replace").decode()]
            body = {"queries": queries, "topk": self.results, "return_scores": True}
            found = (await self.post("", body, self.timeout, _documents))[: self.results]
        return "\n".join(f"[{number}] {text}" for number, text in enumerate(found, 1)) or "Nothing was found."


def _documents(answer: Any) -> list[str]:
    """Search-R1 answers with a list for each query, and ROLL's retriever with the one list."""
    hits = answer["result"]
    hits = hits[0] if hits and isinstance(hits[0], list) else hits
    texts = [document_text(hit.get("document", hit)) for hit in hits]
    if None in texts:
        raise LookupError
    return list(filter(None, texts))
