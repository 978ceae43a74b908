"""This module finds a model's files, in a folder or on the Hugging Face hub."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from burnish.core.errors import BurnishError
from burnish.store.folder import ADAPTER_CONFIG

TEKKEN = "tekken.json"
# Converters, such as llama.cpp's, read these files of a tokenizer.
ORIGINAL_FILES = [
    *("tokenizer.model*", "spiece.model", "sentencepiece*.model", "*.tiktoken", TEKKEN),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
]
# A model's folder may also hold a user's own files, or a trainer's checkpoints. Only these belong to the model.
_OWN_FILES = [
    *("*model*.safetensors", "*model*.bin", "*model*.index.json", "config.json", "*_config.json", "tokenizer.*"),
    *("chat_template.*", "additional_chat_templates/*", "bpe.codes", *ORIGINAL_FILES),
]


@dataclass(frozen=True)
class Source:
    """A Source is where a model's files are: a folder, or a repository on the hub at some revision."""

    path: str  # a folder, or OWNER/NAME on the hub
    revision: str | None = None

    @classmethod
    def named(cls, name: str) -> "Source":
        """Read a folder's path, OWNER/NAME or OWNER/NAME@REVISION. A revision may hold slashes, as refs/pr/1 does."""
        if Path(name).is_dir():
            return cls(name)
        path, _, revision = name.partition("@")
        if revision and path and Path(path).is_dir():
            raise BurnishError(f"{path} is a folder, and only a model on the hub has revisions. Remove @{revision}.")
        if Path(path).is_absolute() or path.startswith(".") or path.count("/") > 1:
            raise BurnishError(f"The model folder {name} does not exist. Set model to a folder or a hub name.")
        return cls(path, revision or None)

    @property
    def is_folder(self) -> bool:
        return Path(self.path).is_dir()

    def at(self, commit: str | None) -> "Source":
        """Return a model on the hub at this commit, if one is given. A folder stays as it is."""
        return self if commit is None or self.is_folder else replace(self, revision=commit)

    def pinned(self) -> "Source":
        """Return a model on the hub at the commit that its revision stands for now. A folder stays as it is."""
        return self.at(self.require("config.json").parent.name)  # The hub's cache names a snapshot by its commit.

    def folder(self) -> Path:
        """Return the folder that has the files of this model or adapter. For the hub, that is one in its cache."""
        return (self.find("config.json") or self.require(ADAPTER_CONFIG)).parent.absolute()

    def files(self) -> tuple[Path, list[Path]]:
        """Return the folder, and the names in it of the files that belong to this model or adapter."""
        folder = self.folder()
        found = {file for pattern in _OWN_FILES for file in folder.glob(pattern) if file.is_file()}
        for index in [file for file in found if file.name.endswith(".index.json")]:
            shards = (folder / Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values())
            found.update(filter(Path.is_file, shards))
        return folder, sorted(file.relative_to(folder) for file in found)

    def read_config(self) -> dict[str, Any]:
        """Return the model's config.json as it was written."""
        return json.loads(self.require("config.json").read_text(encoding="utf-8"))

    def load(self, kind: Any, **options: Any) -> Any:
        """Return what the transformers class `kind` loads from this source. The model's own code is never run."""
        return kind.from_pretrained(self.path, revision=self.revision, trust_remote_code=False, **options)

    def require(self, file: str) -> Path:
        """Return where a file that the model is known to have is on this machine."""
        return Path(str(cached_file(self.path, file, revision=self.revision)))

    def find(self, file: str) -> Path | None:
        """Return where one of the model's files is on this machine, or None if the model has no such file."""
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = cached_file(self.path, file, revision=self.revision, **quietly)
        return Path(found) if found else None
