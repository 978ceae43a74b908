"""This module uploads an export to the Hugging Face hub. It never changes a repository's visibility, or deletes."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from burnish.core.errors import BurnishError, first_line
from burnish.store import durable
from burnish.store.model_folder import CARD

# transformers would load any such file of an earlier model together with the new one, or in its place.
_LOADED = re.compile(
    r"(adapter_|pytorch_)?model[-\w]*\.(safetensors|bin)(\.index\.json)?|(adapter_)?config\.json|chat_template\.\w+"
)


class Repository:
    """A Repository is a place on the hub for a model. Making one checks that it can be used, and uploads nothing."""

    def __init__(self, name: str, public: bool) -> None:
        try:
            validate_repo_id(name)
            _, _ = name.split("/")
        except (HFValidationError, ValueError):
            raise BurnishError(f"--push is {name!r:.80}. Name a repository as OWNER/NAME.") from None
        if get_token() is None:
            raise BurnishError("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        self._name, self._public, self._api = name, public, HfApi()
        with self._reporting(), contextlib.suppress(RepositoryNotFoundError):
            self._checked_files()

    def push(self, export: Path, card: str, message: str) -> str:
        """Upload a model's folder or a GGUF file, with its card, as one commit. Return the repository's address."""
        is_folder = export.is_dir()
        paths = [export / name for name in durable.files_in(export)] if is_folder else [export]
        root = export if is_folder else export.parent
        new: dict[str, Path | bytes] = {path.relative_to(root).as_posix(): path for path in paths}
        with self._reporting():
            address = self._api.create_repo(self._name, private=not self._public, exist_ok=True)
            old = self._checked_files()  # The repository may have been made since the first check.
            kept = sorted(old - new.keys())
            if is_folder and (stale := list(filter(_LOADED.fullmatch, kept))):
                raise BurnishError(
                    f"{self._name} holds {stale[0]} of another model, which transformers would load with this one. "
                    "Delete that model's files there, or push to another name."
                )
            # A card that describes other weights in the repository stays. A GGUF file also has its card inside it.
            if is_folder or CARD not in old or not any(name.endswith((".safetensors", ".gguf")) for name in kept):
                new[CARD] = card.encode()
            additions = [CommitOperationAdd(name, content) for name, content in new.items()]
            self._api.create_commit(self._name, additions, commit_message=message)
        return str(address)

    def _checked_files(self) -> set[str]:
        """Return the names of the repository's files, once it is clear that it is as visible as was asked."""
        about = self._api.model_info(self._name)
        if not about.private and not self._public:
            raise BurnishError(
                f"{self._name} exists and is public, so anyone could download the model. Add --public to allow that, "
                "or push to another name."
            )
        if about.private and self._public:
            raise BurnishError(
                f"{self._name} exists and is private, and making it public would show all of its history. "
                "Drop --public, or change that in its settings on the hub."
            )
        return {file.rfilename for file in about.siblings or ()}

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BurnishError:
            raise
        except Exception as error:
            reason = getattr(error, "server_message", None) or first_line(error)
            raise BurnishError(
                f"The model could not be pushed to {self._name}: {reason.rstrip('.')}. Check your connection, and that "
                "your token may write there."
            ) from error
