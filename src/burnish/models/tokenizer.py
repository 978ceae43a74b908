"""This module loads and checks a tokenizer and its template, and keeps the files that transformers does not save."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Collection
from logging.handlers import BufferingHandler
from typing import Any, TypeVar

import jinja2
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoTokenizer

from burnish.chat.messages import END_THINK, THINK
from burnish.chat.settings import is_jinja
from burnish.chat.template import ASKED, MARK, Writer
from burnish.core.errors import BurnishError, first_line
from burnish.models.adapter import StoredAdapter
from burnish.models.source import ORIGINAL_FILES, Source
from burnish.store.folder import trained_model

log = logging.getLogger("burnish")
T = TypeVar("T")
TOKENIZER_CONFIG = "tokenizer_config.json"
_MARKER = re.compile(r"<\S+?>|\[[/A-Z_]+\]")


def load_corrected(load: Callable[..., T], fix_pattern: bool = True) -> T:
    """Load a tokenizer, or a processor that has one, by calling `load` with the options that it needs.

    Some of Mistral's tokenizers were published with a wrong pattern for splitting text. transformers warns of that, and
    corrects it only when asked. Any other warning about the tokenizer is passed on.
    """
    loaded, warnings = _load_with_warnings(load)
    if fix_pattern and any("fix_mistral_regex" in warning for warning in warnings):
        loaded, warnings = _load_with_warnings(load, fix_mistral_regex=True)
    for warning in dict.fromkeys(warnings):
        log.warning("transformers says of the tokenizer: %s", warning)
    return loaded


def _load_with_warnings(load: Callable[..., T], **options: Any) -> tuple[T, list[str]]:
    """Call `load`, and return its result with the warnings about the tokenizer, which are not printed."""
    logger, collector = transformers.utils.logging.get_logger("transformers"), BufferingHandler(sys.maxsize)
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [collector], False
    logger.setLevel(logging.WARNING)
    try:
        # With mistral-common installed, the default would be a class that has no template and no added tokens.
        loaded = load(mistral_format=False, **options)
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
    return loaded, [record.getMessage() for record in collector.buffer if "tokeniz" in record.name]


def original_files(source: Source) -> dict[str, bytes]:
    """Return the contents of the model's ORIGINAL_FILES. They are read now, since a save must not need the hub."""
    if not source.is_folder:
        with contextlib.suppress(LocalEntryNotFoundError):  # With no network, the model is what the cache holds of it.
            snapshot_download(source.path, revision=source.revision, allow_patterns=ORIGINAL_FILES)
    folder = source.folder()
    found = (file for pattern in ORIGINAL_FILES for file in folder.glob(pattern) if file.is_file())
    return {file.name: file.read_bytes() for file in found}


def require_embeddings(name: str, tokenizer: Any, rows: int, stop_ids: Collection[int]) -> None:
    """Refuse a model whose embedding, which has `rows` rows, lacks a token that could be read or trained on.

    A special token in a user's text is encoded as plain text, so one that no template writes is harmless. Gemma 3 1B
    has such a token.
    """
    written = f"{tokenizer.chat_template} {tokenizer.bos_token} {THINK} {END_THINK}"
    added = tokenizer.added_tokens_decoder
    unreachable = {id_ for id_, token in added.items() if token.special and token.content not in written}
    unreachable -= set(stop_ids)
    lacking = [token for token, id_ in tokenizer.get_vocab().items() if id_ >= rows and id_ not in unreachable]
    if lacking:
        raise BurnishError(
            f"The model {name} has no embedding for {len(lacking)} of its tokenizer's tokens, such as "
            f"{min(lacking)!r}. Load it in transformers, call model.resize_token_embeddings(len(tokenizer)), "
            "and save it again."
        )


def find_template(given: str) -> Any:
    """Return Jinja text as it is, or the template of the model that is named. A model may have several, by name."""
    if is_jinja(given):
        return given
    try:
        source = Source.named(trained_model(given))
        if not source.find(TOKENIZER_CONFIG) and (adapter := StoredAdapter.find(given, source)):
            source = Source.named(adapter.base())
        template = source.load(AutoTokenizer, mistral_format=False).chat_template
    except (BurnishError, OSError, ValueError) as error:
        raise BurnishError(
            f"chat.template is {given!r:.80}, which is not Jinja text, a file, or a model whose tokenizer loads "
            f"({first_line(error)}). Check its spelling; a private or gated model needs `hf auth login`."
        ) from error
    if not template:
        raise BurnishError(f"chat.template names {given}, which has no template. Name an instruction-tuned model.")
    return template


def take_template(name: str, tokenizer: Any, adapter: Source) -> None:
    """Give a processor's tokenizer the template of an adapter that was saved with a tokenizer but no processor."""
    own = adapter.load(AutoTokenizer, mistral_format=False)
    if own.get_vocab() != tokenizer.get_vocab():
        raise BurnishError(f"{name} has other tokens than its base's processor. Save its own processor there too.")
    tokenizer.chat_template = own.chat_template or tokenizer.chat_template


def check_template(tokenizer: Any, stop_ids: Collection[int]) -> None:
    """Refuse a template that was given to a model, if it is not valid or if it closes replies with unknown tokens."""
    try:
        tokenizer.apply_chat_template([ASKED], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise BurnishError(f"chat.template is not valid Jinja: {error.message} Mend line {error.lineno}.") from None
    except Exception:  # The template may need other messages. It is checked on the user's own later.
        pass
    marker = _MARKER.match(_after_a_reply(tokenizer)[0].strip())
    if marker and end_of_turn(tokenizer, stop_ids) is None:
        raise BurnishError(
            f"chat.template ends a reply with {marker[0]}, which is not a token of this model, so no reply could stop "
            "there. Write {{ eos_token }} in its place, or take the template of a model with the same tokenizer."
        )


def end_of_turn(tokenizer: Any, stop_ids: Collection[int]) -> int | None:
    """Return the token with which the tokenizer's template ends a reply, or None if it ends one with plain text.

    That is a stop token if one follows the reply. Otherwise it is the first added token that closes the turn.
    """
    if not tokenizer.chat_template:
        return None
    closing, between = (tokenizer.encode(text, add_special_tokens=False) for text in _after_a_reply(tokenizer))
    stops = [id_ for id_ in between + closing if id_ in stop_ids]
    # Some templates close a turn with nothing, and then the next turn's header ends the reply.
    added = tokenizer.added_tokens_decoder
    markers = [id_ for id_ in closing or between[:1] if id_ in added and _MARKER.fullmatch(added[id_].content)]
    return next(iter(stops + markers), None)


def _after_a_reply(tokenizer: Any) -> tuple[str, str]:
    """Return what the template writes after a last reply, and what it writes between a reply and the next question."""
    writer, turns = Writer(tokenizer, {}), [ASKED, {"role": "assistant", "content": MARK}]
    last, earlier = (writer.probe(messages, add_generation_prompt=False) for messages in (turns, [*turns, ASKED]))
    return last.partition(MARK)[2], earlier.partition(MARK)[2].partition(ASKED["content"])[0]
