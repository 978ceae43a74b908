"""This module describes a tokenizer in the terms of llama.cpp, which has its own code for each kind that it knows.

A tokenizer is recognised by how it splits and merges text, and never by its name. Any other kind is refused.
"""

import json
import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from burnish.chat.template import variables_of
from burnish.core.errors import BurnishError
from burnish.models.files import ModelFiles

SPACE = "\u2581"  # SentencePiece writes a space as this.
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's name for each way to split text into words, by the steps of it and whether a known word skips the merges.
SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("words and bytes",), False): "gpt-2",
    (("digits", "words and bytes"), False): "smollm",
    ((_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS, "bytes"), False): "qwen2",
    ((_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS, "bytes"), True): "llama-bpe",
    (
        (f"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS, "bytes"),
        True,
    ): "tekken",
}
# llama.cpp stops at a token with one of these names, whether or not the file says so.
_STOPS_BY_NAME = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")
_UNSET_DATE = (
    "{% if date_string is defined and date_string == strftime_now('%d %b %Y') %}"
    "{% set date_string = not_defined %}{% endif %}{{ '' }}"
)
_SAMPLE = "Hello, it's 12 to 345.\n\ndef f(x):\n    return [x,  'caf\u00e9 \u4e16\u754c']"


def cannot_write(cause: str) -> BurnishError:
    return BurnishError(f"burnish cannot write this model as GGUF: {cause}. Export it to a folder instead.")


def add_vocabulary(gguf: Any, writer: Any, files: ModelFiles) -> None:
    """Give a GGUFWriter the model's tokens, its way of splitting text, its chat template and its stop tokens."""
    tokenizer, rows = files.tokenizer, files.config.get_text_config().vocab_size
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = json.loads(backend.to_str()) if backend else {"model": {}}
    model = parts["model"]
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type") != "BPE" or affixes or model["dropout"] or not model["merges"]:
        raise cannot_write("its tokenizer is not a plain BPE one")
    added = {token["content"]: token for token in parts["added_tokens"] if token["id"] < rows}
    for text, token in added.items():
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            raise cannot_write(f"its token {text!r} depends on the spaces around it, which llama.cpp ignores")
    ids = {text: id_ for text, id_ in tokenizer.get_vocab().items() if id_ < rows}
    kinds = dict.fromkeys(ids, gguf.TokenType.NORMAL)
    if model["byte_fallback"]:
        kinds |= {text: gguf.TokenType.BYTE for text in ids if _BYTE.fullmatch(text)}
        # Runs of spaces, such as Gemma's, must stay ordinary tokens, or llama.cpp would print their marks.
        added = {text: token for text, token in added.items() if token["special"] or SPACE not in text}
    for text, token in added.items():
        kinds[text] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    texts = {id_: text for text, id_ in ids.items()}
    tokens = [texts.get(id_, f"[PAD{id_}]") for id_ in range(rows)]
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(text, gguf.TokenType.UNUSED) for text in tokens])

    prompt = _sample_prompt(tokenizer)
    if model["byte_fallback"]:
        pieces = _Pieces(parts, ids, added)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([pieces.scores.get(text, pieces.lowest) for text in tokens])
        writer.add_add_space_prefix(pieces.needs_prefix(prompt, tokenizer.encode(prompt, add_special_tokens=False)))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(parts))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    _add_template(writer, tokenizer, prompt)
    _add_stops(writer, files)


def _sample_prompt(tokenizer: Any) -> str:
    """Return a prompt such as the model is given: a short chat in its template, or plain text if it has none."""
    if not tokenizer.chat_template:
        return _SAMPLE
    messages = [{"role": role, "content": _SAMPLE} for role in ("user", "assistant", "user")]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def _add_template(writer: Any, tokenizer: Any, prompt: str) -> None:
    template, start = tokenizer.chat_template, tokenizer.bos_token
    if isinstance(template, dict):
        writer.add_chat_template([{"name": name, "template": _undated(text)} for name, text in template.items()])
    elif template:
        writer.add_chat_template(_undated(template))
    if start is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    elif template and "bos_token" in variables_of(template):
        raise cannot_write("its chat template uses bos_token, which its tokenizer lacks and llama.cpp would make up")
    # transformers adds no start token to a chat, but llama.cpp adds one to any prompt that does not begin with it.
    adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    writer.add_add_bos_token(adds_start and (not template or prompt.startswith(start)))
    writer.add_add_eos_token(False)


def _undated(template: str) -> str:
    """Return a template that ignores the date_string that llama.cpp gives it. Llama 3.1's has a default of its own."""
    return _UNSET_DATE + template if "date_string" in variables_of(template) else template


def _add_stops(writer: Any, files: ModelFiles) -> None:
    """Name the stop tokens. The file has three places for them, and the first is also the template's eos_token."""
    first = files.tokenizer.eos_token_id
    if first is None and (first := min(files.stop_ids, default=None)) is None:
        raise cannot_write("it has no stop token")
    others = sorted(files.stop_ids - {first})
    named = [id_ for id_ in others if files.tokenizer.convert_ids_to_tokens(id_) in _STOPS_BY_NAME]
    unnamed = [id_ for id_ in others if id_ not in named]
    if len(unnamed) > 2:
        raise cannot_write(f"it has {len(files.stop_ids)} stop tokens, and llama.cpp would stop at only some of them")
    writer.add_eos_token_id(first)
    for add, id_ in zip((writer.add_eot_token_id, writer.add_eom_token_id), unnamed + named, strict=False):
        add(id_)


def _steps(part: Mapping[str, Any] | None) -> list[Any]:
    """Return the steps of a normaliser or a pre-tokenizer, which may be one step, a sequence of them or nothing."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for each in part.get("normalizers") or part.get("pretokenizers") or () for step in _steps(each)]


def _splitter(parts: Mapping[str, Any]) -> str:
    """Return llama.cpp's name for the way in which a byte-level tokenizer splits text into words."""

    def named(step: Mapping[str, Any]) -> str:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            return "words and bytes" if step["use_regex"] else "bytes"
        if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            return step["pattern"].get("Regex", "")
        return "digits" if step["type"] == "Digits" and step["individual_digits"] else ""

    name = SPLITTERS.get((tuple(map(named, _steps(parts["pre_tokenizer"]))), parts["model"]["ignore_merges"]))
    # Qwen's tokenizers compose accents (NFC), which changes no text that is typed in the usual way.
    if name is None or any(step["type"] != "NFC" for step in _steps(parts["normalizer"])):
        raise cannot_write("its tokenizer splits text in none of the ways of GPT-2, SmolLM, Qwen 2, Llama 3 or Tekken")
    return name


class _Pieces:
    """_Pieces is a SentencePiece vocabulary as llama.cpp has it, with a score for each token in place of the merges."""

    def __init__(self, parts: Mapping[str, Any], ids: Mapping[str, int], added: Mapping[str, Any]) -> None:
        merges = [tuple(pair) for pair in parts["model"]["merges"]]
        self._ids, self._added, self.lowest = ids, added, -float(len(merges))
        self.scores = {left + right: -float(rank) for rank, (left, right) in reversed(list(enumerate(merges)))}
        steps = _steps(parts["normalizer"]) + _steps(parts["pre_tokenizer"])
        if parts["model"]["ignore_merges"] or not all(map(_only_marks_spaces, steps)):
            raise cannot_write("its tokenizer changes or splits text before it merges, which llama.cpp would not do")
        # llama.cpp joins any two neighbours that spell a token, so each such pair must be one of the merges.
        known, plain = set(merges), ids.keys() - added.keys()
        for text in plain:
            pairs = ((text[:cut], text[cut:]) for cut in range(1, len(text)))
            if any(pair[0] in plain and pair[1] in plain and pair not in known for pair in pairs):
                raise cannot_write(f"llama.cpp would form the token {text!r} where its tokenizer does not")

    def needs_prefix(self, prompt: str, expected: list[int]) -> bool:
        """Return whether llama.cpp must put a space before each stretch of text, to give a prompt the expected ids."""
        marks = "|".join(map(re.escape, sorted(self._added, key=len, reverse=True))) or "(?!)"
        stretches = [text for text in re.split(f"({marks})", prompt) if text]
        for prefix in ("", " "):
            found = ([self._ids[text]] if text in self._added else self._encode(prefix + text) for text in stretches)
            if [id_ for each in found for id_ in each] == expected:
                return bool(prefix)
        raise cannot_write("llama.cpp would turn its prompts into other tokens than transformers does")

    def _encode(self, text: str) -> list[int | None]:
        """Tokenise text as llama.cpp does, by joining the leftmost pair with the best score until none is left."""
        pieces = list(text.replace(" ", SPACE))
        while True:
            scores = [self.scores.get(left + right, -math.inf) for left, right in pairwise(pieces)]
            if (best := max(scores, default=-math.inf)) == -math.inf:
                break
            at = scores.index(best)
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        spelt = ([piece] if piece in self._ids else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
        return [self._ids.get(token) for tokens in spelt for token in tokens]


def _only_marks_spaces(step: Mapping[str, Any]) -> bool:
    """Return whether a step does no more than mark spaces. Gemma's split at a space finds none, as all are marked."""
    if step["type"] == "Metaspace":
        return step["replacement"] == SPACE and not step["split"]
    at_spaces = step["type"] in ("Replace", "Split") and step["pattern"] == {"String": " "}
    return (at_spaces and step.get("content", SPACE) == SPACE) or step == {"type": "Prepend", "prepend": SPACE}
