"""The 25 checks of IFEval (Zhou et al., 2023) under the benchmark's own ids and arguments, with its verdicts.

They are looser than the checks of the same purpose in `checks.py`, and are kept so: a score on the benchmark's rows
is then comparable with published ones. The benchmark finds sentences and words with NLTK, whose model of English is
a download; plain rules stand in for it here.
"""

import contextlib
import json
import re
from collections.abc import Callable

from burnish.rewards import checks
from burnish.rewards.checks import holds, language_of

_ABBREVIATION = re.compile(r"(?i)(?:mrs?|ms|dr|prof|st|vs|jr|sr|inc|corp|co|ltd|u\.[sk]|[ap]\.m|ph\.d|[a-z])\.")
_ENDS_SENTENCE = re.compile(r"[.!?]++(?=[\"')\]}*:;({\[]|\s+\S)[\"')\]}]*+")
_OPENS_SENTENCE = re.compile(r"(?:The|This|These|It|He|She|They|In|If|But|How|However|What|When)\b")
_CONTRACTION = re.compile(r"(?i)(?<=\w)(?=n't\b|'(?:s|m|d|ll|re|ve)\b)")


def _occurrences(keyword: str, text: str) -> int:
    """Count a keyword within other words too, so that its plural counts."""
    return len(re.findall(re.escape(keyword), text, re.IGNORECASE))


def _is_in(language: str, text: str) -> bool:
    return language_of(text) in (language.lower().partition("-")[0], None)


def _count_sentences(text: str) -> int:
    count, text = 1, text.strip()
    for end in _ENDS_SENTENCE.finditer(text):
        word = re.split(r"[\s\"(\[*]", text[max(end.start() - 20, 0) : end.start()])[-1]
        following = text[end.end() : end.end() + 20].lstrip()
        goes_on = end[0].startswith("..") or (end[0][0] == "." and _ABBREVIATION.fullmatch(f"{word}."))
        is_ordinal = end[0] == "." and re.fullmatch(r"[\d.,-]+", word) and following[:1].islower()
        count += bool(_OPENS_SENTENCE.match(following) or (following and not goes_on and not is_ordinal))
    return count


def _keywords(text: str, keywords: list[str]) -> bool:
    return all(_occurrences(keyword, text) for keyword in checks.listed(keywords))


def _keyword_frequency(text: str, keyword: str, frequency: int, relation: str) -> bool:
    return holds(_occurrences(keyword.strip(), text), frequency, relation)


def _letter_frequency(text: str, letter: str, let_frequency: int, let_relation: str) -> bool:
    return checks.verify_letter_frequency(text, letter, let_frequency, let_relation)


def _paragraphs(text: str, num_paragraphs: int) -> bool:
    return int(num_paragraphs) == len(checks.parts(text, r"\*\*\*") or ())


def _words(text: str, num_words: int, relation: str) -> bool:
    return holds(len(re.findall(r"\w+", text)), num_words, relation)


def _first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs, wanted = text.split("\n\n"), first_word.lower()
    words = "".join(paragraphs[int(nth_paragraph) - 1 : int(nth_paragraph)]).split()
    if sum(bool(paragraph.strip()) for paragraph in paragraphs) != int(num_paragraphs) or not words:
        return False
    return re.split(r"[.,?!'\"]", words[0].lstrip("'").lstrip('"'))[0].lower() == wanted


def _postscript(text: str, postscript_marker: str) -> bool:
    marker = postscript_marker.strip()
    pattern = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}.get(marker, re.escape(marker.lower()))
    return re.search(pattern, text.lower()) is not None


def _bullets(text: str, num_bullets: int) -> bool:
    """Count the lines that begin with one asterisk or with a hyphen, as a line in italics and a rule also do."""
    counts = [len(re.findall(rf"(?m)^[^\S\n]*+{bullet}.*", text)) for bullet in (r"\*[^*]", "-")]
    return sum(counts) == int(num_bullets)


def _title(text: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _highlights(text: str, num_highlights: int) -> bool:
    spans = [span for stars in (r"\*", r"\*\*") for span in re.findall(rf"{stars}([^\n*]*+){stars}", text)]
    return sum(bool(span.strip()) for span in spans) >= int(num_highlights)


def _sections(text: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", text)) >= int(num_sections)


def _json(text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(re.sub(r"\A```(?:json|Json|JSON)?|```\Z", "", text.strip()).strip())
        return True
    return False


def _capital_words(text: str, capital_frequency: int, capital_relation: str) -> bool:
    """Count words in capitals. A hyphen joins two words into one, and a contraction such as I'm is two."""
    words = re.split(r"[\s;@#$%&?!*()\[\]{}<>\"`«»\u2018\u2019\u201c\u201d]|[,:](?!\d)|--|\.\.", text)
    count = sum(part.isupper() for word in words for part in _CONTRACTION.split(word))
    return holds(count, capital_frequency, capital_relation)


def _end(text: str, end_phrase: str) -> bool:
    return text.strip().strip('"').lower().endswith(end_phrase.strip().lower())


BY_ID: dict[str, Callable[..., bool]] = {
    "keywords:existence": _keywords,
    "keywords:frequency": _keyword_frequency,
    "keywords:forbidden_words": checks.validate_forbidden_words,
    "keywords:letter_frequency": _letter_frequency,
    "language:response_language": lambda text, language: _is_in(language, text),
    "length_constraints:number_paragraphs": _paragraphs,
    "length_constraints:number_words": _words,
    "length_constraints:number_sentences": lambda text, num_sentences, relation: holds(
        _count_sentences(text), num_sentences, relation
    ),
    "length_constraints:nth_paragraph_first_word": _first_word,
    "detectable_content:postscript": _postscript,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        len(re.findall(r"\[[^\[\]\n]*+\]", text)) >= int(num_placeholders)
    ),
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:title": _title,
    "detectable_format:constrained_response": lambda text: bool(re.search(r"My answer is (?:yes|no|maybe)\.", text)),
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:multiple_sections": _sections,
    "detectable_format:json_format": _json,
    "combination:repeat_prompt": lambda text, prompt_to_repeat: checks.validate_repeat_prompt(
        text.strip(), prompt_to_repeat
    ),
    "combination:two_responses": checks.validate_two_responses,
    "change_case:english_capital": lambda text: _is_in("en", text) and text.isupper(),
    "change_case:english_lowercase": lambda text: _is_in("en", text) and text.islower(),
    "change_case:capital_word_frequency": _capital_words,
    "startend:end_checker": _end,
    "startend:quotation": lambda text: re.fullmatch(r'(?s)".*"', text.strip()) is not None,
    "punctuation:no_comma": lambda text: "," not in text,
}
