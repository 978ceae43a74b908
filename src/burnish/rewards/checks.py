"""The 25 checks of IFEval (Zhou et al., 2023), under the names and arguments that ROLL's and Tulu's data use."""

import contextlib
import json
import re
from collections.abc import Callable

from burnish.core.errors import need

_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "at least": lambda count, n: count >= n,
    "at most": lambda count, n: count <= n,
    "less than": lambda count, n: count < n,
    "more than": lambda count, n: count > n,
    "exactly": lambda count, n: count == n,
    "around": lambda count, n: abs(count - n) <= max(round(n / 10), 1),
}


def holds(count: int, n: int, quantifier: str) -> bool:
    return _RELATIONS[quantifier](count, int(n))


def _count(word: str, text: str) -> int:
    return len(re.findall(rf"(?<!\w){re.escape(word.strip())}(?!\w)", text, re.IGNORECASE))


def listed(words: list[str] | str) -> list[str]:
    return words.split(",") if isinstance(words, str) else list(map(str, words))


def parts(text: str, divider: str) -> list[str] | None:
    """Return the parts of a text between its dividers, or None if one in the middle is empty."""
    found = [part.strip() for part in re.split(divider, text)]
    return [part for part in found if part] if all(found[1:-1]) else None


def verify_keywords(text: str, keyword_list: list[str]) -> bool:
    return all(word.strip().lower() in text.lower() for word in listed(keyword_list))


def verify_keyword_frequency(text: str, word: str, N: int, quantifier: str = "exactly") -> bool:
    return holds(_count(word, text), N, quantifier)


def validate_forbidden_words(text: str, forbidden_words: list[str]) -> bool:
    return not any(_count(word, text) for word in listed(forbidden_words))


def verify_letter_frequency(text: str, letter: str, N: int, quantifier: str = "exactly") -> bool:
    return holds(text.lower().count(letter.lower()), N, quantifier)


def language_of(text: str) -> str | None:
    """Return the code of a text's language, or None if it has no letters."""
    langdetect = need("langdetect", "ifeval", "Checking a reply's language")
    langdetect.detector_factory.init_factory()
    detector = langdetect.detector_factory._factory.create()
    detector.seed = 0
    detector.append(text)
    with contextlib.suppress(langdetect.LangDetectException):
        return str(detector.detect()).partition("-")[0]
    return None


def validate_response_language(text: str, language: str) -> bool:
    return language_of(text) == language.lower().partition("-")[0]


def verify_paragraph_count(text: str, N: int) -> bool:
    return int(N) == len(parts(text, r"\* ?\* ?\*") or ())


def validate_word_constraint(text: str, N: int, quantifier: str = "exactly") -> bool:
    return holds(sum(any(map(str.isalnum, word)) for word in text.split()), N, quantifier)


def verify_sentence_constraint(text: str, N: int, quantifier: str = "exactly") -> bool:
    text = re.sub(r"\b(?:Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-Z]\.[A-Z])\.|(?m:^\d{1,2}\.)", "x", text)
    sentences = re.split(r"[.!?][\"')*]?\s|[。\uff01\uff1f]", text)
    return holds(sum(any(map(str.isalnum, sentence)) for sentence in sentences), N, quantifier)


def validate_paragraphs(text: str, N: int, first_word: str, i: int) -> bool:
    paragraphs = [part for part in re.split(r"\n[ \t]*\n", text) if part.strip()]
    opening = re.search(r"\w[\w'-]*", "".join(paragraphs[int(i) - 1 : int(i)]))
    return len(paragraphs) == int(N) and opening is not None and opening[0].lower() == str(first_word).lower()


def verify_postscript(text: str, postscript_marker: str) -> bool:
    marker = re.escape(postscript_marker.strip().rstrip(".")).replace(r"\.", r"\. ?")
    return re.search(rf"(?i)(?<![\w.]){marker}\b\W{{0,9}}\w", text) is not None


def validate_placeholders(text: str, N: int) -> bool:
    return len(re.findall(r"\[[^\[\]\n]+\]", text)) >= int(N)


def verify_bullet_points(text: str, N: int) -> bool:
    return len(re.findall(r"(?m)^[ \t]*[*-][ \t]+[^\s*-]|^[ \t]*[*-] \*\*\w", text)) == int(N)


def validate_title(text: str) -> bool:
    return any(title.strip() for title in re.findall(r"<<([^<>\n]+)>>", text))


def validate_choice(text: str, options: list[str]) -> bool:
    """Exactly one, so that listing them all earns nothing."""
    found = {option.strip().lower() for option in listed(options) if _count(option, text)}
    return sum(not any(option != other and option in other for other in found) for option in found) == 1


def validate_highlighted_sections(text: str, N: int) -> bool:
    return len(re.findall(r"\*[^\s*][^\n*]*\*", text)) >= int(N)


def validate_sections(text: str, N: int, section_splitter: str, quantifier: str = "exactly") -> bool:
    marker = re.escape(section_splitter.strip())
    return holds(len(re.findall(rf"(?m){marker} ?\d+|^[#* ]{{0,9}}{marker}(?![a-z])", text)), N, quantifier)


def validate_json_format(text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(re.sub(r"(?i)\A```(?:json)?|```\Z", "", text), parse_constant=int)
        return True
    return False


def validate_repeat_prompt(text: str, original_prompt: str) -> bool:
    return text.lower().startswith(original_prompt.strip().lower())


def validate_two_responses(text: str) -> bool:
    responses = parts(text, r"\*{6}") or []
    return len(responses) == len(set(responses)) == 2


def validate_uppercase(text: str) -> bool:
    return text.isupper()


def validate_lowercase(text: str) -> bool:
    return text.islower()


def validate_frequency_capital_words(text: str, N: int, quantifier: str = "exactly") -> bool:
    return holds(sum(word.isupper() for word in re.findall(r"\w[\w'-]*", text)), N, quantifier)


def validate_end(text: str, end_phrase: str) -> bool:
    return text.strip('"').lower().endswith(end_phrase.strip().strip('"').lower())


def validate_quotation(text: str) -> bool:
    return len(text) > 2 and text[0] == text[-1] == '"'


def validate_no_commas(text: str) -> bool:
    return "," not in text and "\uff0c" not in text


CHECKS: dict[str, Callable[..., bool]] = {
    name: check for name, check in list(globals().items()) if name.startswith(("verify_", "validate_"))
}
