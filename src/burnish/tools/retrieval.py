"""The `search` tool looks up documents in a local index, or asks a retriever over HTTP."""

import dataclasses
import functools
import glob
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import regex
from pydantic import Field, PrivateAttr

from burnish.chat.tools import Tool, Toolbox, ToolError, as_tool
from burnish.core.errors import BurnishError
from burnish.core.references import TaskSource, is_reference, resolve
from burnish.data.names import column
from burnish.data.sources import TRAINING, read_rows
from burnish.runtime.http import Service
from burnish.runtime.jobs import Workers

TEXTS = ("contents", "text", "content", "body", "passage", "document")
MOST_WORDS = 64  # Only this many words of a query are used, since each adds to its cost.
_WORD = regex.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces.
_worker = Workers(1)  # With one thread, an index is built once and never read by two threads.


class Index:
    """An Index is a BM25 index in SQLite, for one thread at a time. It spills to a temporary file when it is large."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        try:
            self._db.execute("CREATE VIRTUAL TABLE corpus USING fts5(words, shown UNINDEXED, tokenize=porter)")
            rows = ((" ".join(_WORD.findall(text)), text.encode(errors="replace")) for text in documents)
            with self._db:
                count = self._db.executemany("INSERT INTO corpus VALUES (?, ?)", rows).rowcount
        except sqlite3.Error as error:
            raise BurnishError(f"search: SQLite cannot build the index ({error}). Use a retriever, by url.") from None
        if count < 1:
            raise BurnishError("search.path has no documents. Give it some.")

    def search(self, query: str, count: int) -> list[str]:
        """Return the `count` documents that best match a query. Ties go to the earlier document."""
        if not (words := list(dict.fromkeys(_WORD.findall(query.lower())))[:MOST_WORDS]):
            return []
        found = self._db.execute(
            "SELECT shown FROM corpus WHERE corpus MATCH ? ORDER BY bm25(corpus), rowid LIMIT ?",
            (" OR ".join(f'"{word}"' for word in words), count),  # Quotes keep a word from being FTS5 syntax.
        )
        return [shown.decode() for (shown,) in found]


def index_of(source: Any) -> Index:
    """Return the index of a corpus. The last few are cached, so a toolbox made for each episode builds no new one."""
    if callable(source) or (isinstance(source, str) and is_reference(source)):
        source = list(resolve("search.path", source)())
    if not isinstance(source, str | tuple):
        return _of_documents(tuple(_read_documents(source)))
    names = (source,) if isinstance(source, str) else source
    paths = [Path(match) for name in names for match in (name, name.rpartition("@")[0], *glob.glob(name)) if match]  # noqa: PTH207
    files = sorted(file.resolve() for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return _of_files(source, tuple((file, file.stat().st_mtime_ns, file.stat().st_size) for file in files))


def document_text(row: Any) -> str | None:
    """Return a document's title and text on one line. In a `contents` column, the title is the first line."""
    if not isinstance(row, Mapping):
        return " ".join(row.split()) if isinstance(row, str) else None
    title, text = column(row, "title"), column(row, *TEXTS)
    if text is None:
        return None
    if title is None and column(row, "contents") is not None and "\n" in str(text).strip():
        title, text = str(text).strip().split("\n", 1)
    return " ".join((str(text) if title is None else f"{title}: {text}").split())


_of_documents = functools.lru_cache(maxsize=4)(Index)


@functools.lru_cache(maxsize=4)
def _of_files(source: str | tuple[str, ...], _versions: object) -> Index:
    return Index(_read_documents(source))


def _read_documents(source: Any) -> Iterator[str]:
    for place, row in read_rows(source, "search.path", (*TRAINING, "corpus"), ("title", *TEXTS)):
        if text := document_text(row):
            yield text
        elif text is None and not (isinstance(row, Mapping) and any(name in row for name in TEXTS)):
            has = f"its fields: {', '.join(map(str, row)):.150}" if isinstance(row, Mapping) else f"it is {row!r:.60}"
            raise BurnishError(f'{place}: this document has no text ({has}). Give it a "text", and perhaps a "title".')


class Search(Toolbox, Service):
    """Let the policy search the corpus at `path`, or the retriever at `url`."""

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
            # The query is cut and cleaned. If it could make the retriever fail, the episode would escape its score.
            queries = [query[:2000].encode(errors="replace").decode()]
            body = {"queries": queries, "topk": self.results, "return_scores": True}
            found = (await self.post("", body, self.timeout, _documents))[: self.results]
        return "\n".join(f"[{number}] {text}" for number, text in enumerate(found, 1)) or "Nothing was found."


def _documents(answer: Any) -> list[str]:
    """Return the texts in a retriever's answer. Search-R1 sends a list for each query, and ROLL a single list."""
    hits = answer["result"]
    hits = hits[0] if hits and isinstance(hits[0], list) else hits
    texts = [document_text(hit.get("document", hit)) for hit in hits]
    if None in texts:
        raise LookupError
    return list(filter(None, texts))
