"""This module gives a language model's export its form: a folder with a model card, or a GGUF file that holds one."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.language.card import how_to_load
from burnish.language.config import LanguageConfig
from burnish.store.folder import ADAPTER_CONFIG
from burnish.store.kept import bring_base
from burnish.store.model_folder import CARD, exporting_to, names_gguf


def form_of(destination: Path, adapter: bool) -> str:
    """Return what an export is to be: "model", "adapter" or "gguf"."""
    if not names_gguf(destination):
        return "adapter" if adapter else "model"
    if adapter:
        raise BurnishError("A GGUF file holds the whole model. Export the adapter to a folder, or ask for no adapter.")
    return "gguf"


def require_base_on_hub(config: LanguageConfig) -> None:
    """Refuse to push a run's adapter if nobody else could get its base. The user has not asked to publish that base."""
    from burnish.language.model import open_files

    files = open_files(config)
    if files.merges_adapter or files.source.is_folder:
        why = "has another adapter merged into it" if files.merges_adapter else "is a local model"
        raise BurnishError(
            f"This adapter's base {why}, so it is not on the hub, and nobody could load the adapter from there. Drop "
            "--adapter to push the merged model, or export the adapter to a folder without --push."
        )


@contextlib.contextmanager
def exporting_with_card(config: LanguageConfig, destination: Path, dtype: str, card: str, form: str) -> Iterator[Path]:
    """Yield a path to write a model's or an adapter's folder to. With the card, it then becomes `destination`."""
    if form == "gguf":
        from burnish.models.gguf_file import exporting_gguf

        with exporting_gguf(destination, config.vision, dtype, card) as staged:
            yield staged
    else:
        with exporting_to(destination) as staged:
            yield staged
            if form == "adapter":
                bring_base(staged)
                card += how_to_load(json.loads((staged / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
            (staged / CARD).write_text(card, encoding="utf-8")
