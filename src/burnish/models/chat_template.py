"""Finding the template that chat.template names, and the token with which a template ends a reply."""

import re
from collections.abc import Collection
from typing import Any

import jinja2
from transformers import AutoTokenizer

from burnish.chat.settings import is_jinja
from burnish.chat.template import ASKED, MARK, Writer
from burnish.core.errors import BurnishError, first_line
from burnish.models.source import Source
from burnish.store.folder import trained_model

_MARKER = re.compile(r"<\S+?>|\[[/A-Z_]+\]")


def find_template(given: str) -> Any:
    """Return Jinja text as it is, or the template of the model that is named. A model may have several, by name."""
    if is_jinja(given):
        return given
    try:
        template = Source.named(trained_model(given)).load(AutoTokenizer, mistral_format=False).chat_template
    except (BurnishError, OSError, ValueError) as error:
        raise BurnishError(
            f"chat.template is {given!r:.80}, which is not Jinja text, a file, or a model whose tokenizer loads "
            f"({first_line(error)}). Check its spelling; a private or gated model needs `hf auth login`."
        ) from error
    if not template:
        raise BurnishError(f"chat.template names {given}, which has no template. Name an instruction-tuned model.")
    return template


def check_template(tokenizer: Any, stop_ids: Collection[int]) -> None:
    """Refuse a template that was given to a model, if it is not valid or if it closes replies with unknown tokens."""
    try:
        tokenizer.apply_chat_template([ASKED], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise BurnishError(f"chat.template is not valid Jinja: {error.message} Mend line {error.lineno}.") from None
    except Exception:  # It may want other messages. Whether it takes the user's is checked on those.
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
    # Some templates close a turn with nothing, and then it is the next one's header that ends it.
    added = tokenizer.added_tokens_decoder
    markers = [id_ for id_ in closing or between[:1] if id_ in added and _MARKER.fullmatch(added[id_].content)]
    return next(iter(stops + markers), None)


def _after_a_reply(tokenizer: Any) -> tuple[str, str]:
    """Return what the template writes after a last reply, and what it writes between a reply and the next question."""
    writer, turns = Writer(tokenizer, {}), [ASKED, {"role": "assistant", "content": MARK}]
    last, earlier = (writer.probe(messages, add_generation_prompt=False) for messages in (turns, [*turns, ASKED]))
    return last.partition(MARK)[2], earlier.partition(MARK)[2].partition(ASKED["content"])[0]
