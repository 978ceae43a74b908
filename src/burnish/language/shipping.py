"""This module gives a language model's export its form: a folder with a model card, or a GGUF file that holds one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.language.config import LanguageConfig
from burnish.store.model_folder import CARD, exporting_to, names_gguf


def form_of(destination: Path, adapter: bool) -> str:
    """Return what an export is to be: "model", "adapter" or "gguf"."""
    if not names_gguf(destination):
        return "adapter" if adapter else "model"
    if adapter:
        raise BurnishError("A GGUF file holds the whole model. Export the adapter to a folder, or ask for no adapter.")
    return "gguf"


@contextlib.contextmanager
def exporting_with_card(config: LanguageConfig, destination: Path, dtype: str, card: str) -> Iterator[Path]:
    """Yield a path to write a model's or an adapter's folder to. With the card, it then becomes `destination`."""
    if names_gguf(destination):
        from burnish.models.gguf_file import exporting_gguf

        with exporting_gguf(destination, config.vision, dtype, card) as staged:
            yield staged
    else:
        with exporting_to(destination) as staged:
            yield staged
            (staged / CARD).write_text(card, encoding="utf-8")
