"""The `ifeval` reward applies those of IFEval's 25 checks (Zhou et al., 2023) that a task names, in two versions.

CHECKS has them under the names and arguments of ROLL's and Tulu's data. BY_ID has them under the benchmark's own ids
and arguments, and gives the benchmark's verdicts. Those are looser, and are kept so, to make scores comparable with
published ones. The benchmark finds sentences and words with NLTK, whose model of English is a download, so BY_ID uses
plain rules in its place.
"""

import contextlib
import inspect
import json
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from burnish.chat.messages import Reply
from burnish.core.errors import BadTask, first_line, need, suggestion
from burnish.core.plain import as_json
from burnish.core.records import Task
from burnish.data.names import ANSWERS, as_data, column
from burnish.rewards.base import Reward, question_of

_ARGUMENTS = {"keywords": "keyword_list", "keyword": "word", "nth_paragraph": "i"}
_ARGUMENTS |= {"prompt_to_repeat": "original_prompt", "section_spliter": "section_splitter"}
_FORM = 'Give it a "ground_truth" such as {"func_name": "validate_no_commas"}, or a list of those.'
_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "at least": lambda count, n: count >= n,
    "at most": lambda count, n: count <= n,
    "less than": lambda count, n: count < n,
    "more than": lambda count, n: count > n,
    "exactly": lambda count, n: count == n,
    "around": lambda count, n: abs(count - n) <= max(round(n / 10), 1),
}
_ABBREVIATION = re.compile(r"(?i)(?:mrs?|ms|dr|prof|st|vs|jr|sr|inc|corp|co|ltd|u\.[sk]|[ap]\.m|ph\.d|[a-z])\.")
_ENDS_SENTENCE = re.compile(r"[.!?]++(?=[\"')\]}*:;({\[]|\s+\S)[\"')\]}]*+")
_OPENS_SENTENCE = re.compile(r"(?:The|This|These|It|He|She|They|In|If|But|How|However|What|When)\b")
_CONTRACTION = re.compile(r"(?i)(?<=\w)(?=n't\b|'(?:s|m|d|ll|re|ve)\b)")


def _holds(count: int, n: int, quantifier: str) -> bool:
    return _RELATIONS[quantifier](count, int(n))


def _count(word: str, text: str) -> int:
    return len(re.findall(rf"(?<!\w){re.escape(word.strip())}(?!\w)", text, re.IGNORECASE))


def _as_list(words: list[str] | str) -> list[str]:
    return words.split(",") if isinstance(words, str) else list(map(str, words))


def _split_at(text: str, divider: str) -> list[str] | None:
    """Return the parts of a text between its dividers, or None if one in the middle is empty."""
    found = [part.strip() for part in re.split(divider, text)]
    return [part for part in found if part] if all(found[1:-1]) else None


def _is_json(text: str, parse_constant: Callable[[str], float] = float) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=parse_constant)
        return True
    return False


def validate_forbidden_words(text: str, forbidden_words: list[str]) -> bool:
    return not any(_count(word, text) for word in _as_list(forbidden_words))


def verify_letter_frequency(text: str, letter: str, N: int, quantifier: str) -> bool:
    return _holds(text.lower().count(letter.lower()), N, quantifier)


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


def verify_sentence_constraint(text: str, N: int, quantifier: str) -> bool:
    text = re.sub(r"\b(?:Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-Z]\.[A-Z])\.|(?m:^\d{1,2}\.)", "x", text)
    sentences = re.split(r"[.!?][\"')*]?\s|[。\uff01\uff1f]", text)
    return _holds(sum(any(map(str.isalnum, sentence)) for sentence in sentences), N, quantifier)


def validate_paragraphs(text: str, N: int, first_word: str, i: int) -> bool:
    paragraphs = [part for part in re.split(r"\n[ \t]*\n", text) if part.strip()]
    opening = re.search(r"\w[\w'-]*", "".join(paragraphs[int(i) - 1 : int(i)]))
    return len(paragraphs) == int(N) and opening is not None and opening[0].lower() == str(first_word).lower()


def verify_postscript(text: str, postscript_marker: str) -> bool:
    marker = re.escape(postscript_marker.strip().rstrip(".")).replace(r"\.", r"\. ?")
    return re.search(rf"(?i)(?<![\w.]){marker}\b\W{{0,9}}\w", text) is not None


def validate_choice(text: str, options: list[str]) -> bool:
    """Return whether the text names exactly one of the options, so that listing them all earns nothing."""
    found = {option.strip().lower() for option in _as_list(options) if _count(option, text)}
    return sum(not any(option != other and option in other for other in found) for option in found) == 1


def validate_sections(text: str, N: int, section_splitter: str, quantifier: str) -> bool:
    marker = re.escape(section_splitter.strip())
    return _holds(len(re.findall(rf"(?m){marker} ?\d+|^[#* ]{{0,9}}{marker}(?![a-z])", text)), N, quantifier)


def validate_two_responses(text: str) -> bool:
    responses = _split_at(text, r"\*{6}") or []
    return len(responses) == len(set(responses)) == 2


CHECKS: dict[str, Callable[..., bool]] = {
    "verify_keywords": lambda text, keyword_list: all(
        word.strip().lower() in text.lower() for word in _as_list(keyword_list)
    ),
    "verify_keyword_frequency": lambda text, word, N, quantifier: _holds(_count(word, text), N, quantifier),
    "validate_forbidden_words": validate_forbidden_words,
    "verify_letter_frequency": verify_letter_frequency,
    "validate_response_language": lambda text, language: language_of(text) == language.lower().partition("-")[0],
    "verify_paragraph_count": lambda text, N: int(N) == len(_split_at(text, r"\* ?\* ?\*") or ()),
    "validate_word_constraint": lambda text, N, quantifier: _holds(
        sum(any(map(str.isalnum, word)) for word in text.split()), N, quantifier
    ),
    "verify_sentence_constraint": verify_sentence_constraint,
    "validate_paragraphs": validate_paragraphs,
    "verify_postscript": verify_postscript,
    "validate_placeholders": lambda text, N: len(re.findall(r"\[[^\[\]\n]+\]", text)) >= int(N),
    "verify_bullet_points": lambda text, N: (
        len(re.findall(r"(?m)^[ \t]*[*-][ \t]+[^\s*-]|^[ \t]*[*-] \*\*\w", text)) == int(N)
    ),
    "validate_title": lambda text: any(title.strip() for title in re.findall(r"<<([^<>\n]+)>>", text)),
    "validate_choice": validate_choice,
    "validate_highlighted_sections": lambda text, N: len(re.findall(r"\*[^\s*][^\n*]*\*", text)) >= int(N),
    "validate_sections": validate_sections,
    # As the parser of constants, int refuses NaN and Infinity.
    "validate_json_format": lambda text: _is_json(re.sub(r"(?i)\A```(?:json)?|```\Z", "", text), parse_constant=int),
    "validate_repeat_prompt": lambda text, original_prompt: text.lower().startswith(original_prompt.strip().lower()),
    "validate_two_responses": validate_two_responses,
    "validate_uppercase": lambda text: text.isupper(),
    "validate_lowercase": lambda text: text.islower(),
    "validate_frequency_capital_words": lambda text, N, quantifier: _holds(
        sum(word.isupper() for word in re.findall(r"\w[\w'-]*", text)), N, quantifier
    ),
    "validate_end": lambda text, end_phrase: text.strip('"').lower().endswith(end_phrase.strip().strip('"').lower()),
    "validate_quotation": lambda text: len(text) > 2 and text[0] == text[-1] == '"',
    "validate_no_commas": lambda text: "," not in text and "\uff0c" not in text,
}


def _occurrences(keyword: str, text: str) -> int:
    """Count a keyword within other words too, so that its plural counts."""
    return len(re.findall(re.escape(keyword), text, re.IGNORECASE))


def _is_in_language(text: str, language: str) -> bool:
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
    """Check the number of lines that begin with one asterisk or a hyphen, italics and horizontal rules included."""
    counts = [len(re.findall(rf"(?m)^[^\S\n]*+{bullet}.*", text)) for bullet in (r"\*[^*]", "-")]
    return sum(counts) == int(num_bullets)


def _title(text: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _highlights(text: str, num_highlights: int) -> bool:
    spans = [span for stars in (r"\*", r"\*\*") for span in re.findall(rf"{stars}([^\n*]*+){stars}", text)]
    return sum(bool(span.strip()) for span in spans) >= int(num_highlights)


def _capital_words(text: str, capital_frequency: int, capital_relation: str) -> bool:
    """Check the number of words in capitals. A hyphenated word is one, and a contraction such as I'm is two."""
    words = re.split(r"[\s;@#$%&?!*()\[\]{}<>\"`«»\u2018\u2019\u201c\u201d]|[,:](?!\d)|--|\.\.", text)
    count = sum(part.isupper() for word in words for part in _CONTRACTION.split(word))
    return _holds(count, capital_frequency, capital_relation)


BY_ID: dict[str, Callable[..., bool]] = {
    "keywords:existence": lambda text, keywords: all(_occurrences(keyword, text) for keyword in _as_list(keywords)),
    "keywords:frequency": lambda text, keyword, frequency, relation: _holds(
        _occurrences(keyword.strip(), text), frequency, relation
    ),
    "keywords:forbidden_words": validate_forbidden_words,
    "keywords:letter_frequency": lambda text, letter, let_frequency, let_relation: verify_letter_frequency(
        text, letter, let_frequency, let_relation
    ),
    "language:response_language": _is_in_language,
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        int(num_paragraphs) == len(_split_at(text, r"\*\*\*") or ())
    ),
    "length_constraints:number_words": lambda text, num_words, relation: _holds(
        len(re.findall(r"\w+", text)), num_words, relation
    ),
    "length_constraints:number_sentences": lambda text, num_sentences, relation: _holds(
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
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", text)) >= int(num_sections)
    ),
    "detectable_format:json_format": lambda text: _is_json(
        re.sub(r"\A```(?:json|Json|JSON)?|```\Z", "", text.strip()).strip()
    ),
    "combination:repeat_prompt": lambda text, prompt_to_repeat: (
        text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "combination:two_responses": validate_two_responses,
    "change_case:english_capital": lambda text: _is_in_language(text, "en") and text.isupper(),
    "change_case:english_lowercase": lambda text: _is_in_language(text, "en") and text.islower(),
    "change_case:capital_word_frequency": _capital_words,
    "startend:end_checker": lambda text, end_phrase: (
        text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: re.fullmatch(r'(?s)".*"', text.strip()) is not None,
    "punctuation:no_comma": lambda text: "," not in text,
}
_CHECKS = CHECKS | BY_ID


class IFEval(Reward):
    """Give 1 if the reply follows all of the task's instructions, or with `partial`, the fraction that it follows."""

    name = "ifeval"
    partial: bool = False

    def check(self, task: Task) -> None:
        _checks_of(task)

    async def score(self, reply: Reply, task: Task) -> float:
        followed = [bool(reply.strip()) and check(reply) for check in _checks_of(task)]
        return sum(followed) / len(followed) if self.partial else float(all(followed))


def _checks_of(task: Task) -> list[Callable[[str], bool]]:
    if isinstance(ids := _cell(task, "instruction_id_list"), list):
        given = _paired(ids, _cell(task, "kwargs"))
    else:
        given = _cell(task, "ground_truth", *ANSWERS, "checks")
        given = given if isinstance(given, list) else [given]
        if len(given) == 1 and isinstance(given[0], dict) and isinstance(given[0].get("instruction_id"), list):
            given = _paired(given[0]["instruction_id"], given[0].get("kwargs"))  # This is open-instruct's format.
    if not given or not all(isinstance(each, dict) and isinstance(each.get("func_name"), str) for each in given):
        raise BadTask(f"this row names no check. {_FORM}")
    return [_bind_check(each, task) for each in given]


def _paired(ids: list[Any], arguments: Any) -> list[dict[str, Any]]:
    """Return each of the benchmark's ids with its arguments."""
    arguments = arguments or [{}] * len(ids)
    paired = isinstance(arguments, list) and len(arguments) >= len(ids)
    if not (paired and all(isinstance(each or {}, dict) for each in arguments)):
        raise BadTask(f"its kwargs are {arguments!r:.60}. Give one object for each in instruction_id_list.")
    return [{"func_name": id_, **(each or {})} for id_, each in zip(ids, arguments, strict=False)]


def _bind_check(given: dict[str, Any], task: Task) -> Callable[[str], bool]:
    if (name := given["func_name"]) not in _CHECKS:
        raise BadTask(f"there is no check called {name}.{suggestion(name, _CHECKS) or ' The manual lists them.'}")
    arguments = {_common_name(key): value for key, value in given.items() if value is not None}
    arguments.setdefault("original_prompt", question_of(task))
    arguments.setdefault("quantifier", "exactly")
    arguments |= {key: value for key, value in given.items() if value is not None}
    taken = {key: arguments.get(key, arguments.get(_common_name(key))) for key in _parameters(name)}
    check = partial(_CHECKS[name], **{key: value for key, value in taken.items() if value is not None})
    try:
        check("1")
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        reason = first_line(error).replace("<lambda>", name)
        raise BadTask(f"the check {name} cannot use its arguments ({reason}). It takes {', '.join(taken)}.") from None
    return check if name in BY_ID else lambda text: check(text.strip())


def _common_name(key: str) -> str:
    """Return the one name for an argument that the benchmark and Tulu's data spell differently."""
    if key.startswith("num_") or key.endswith("frequency"):
        return "N"
    return "quantifier" if key.endswith("relation") else _ARGUMENTS.get(key, key)


@cache
def _parameters(name: str) -> list[str]:
    return list(inspect.signature(_CHECKS[name]).parameters)[1:]


def _cell(task: Task, *names: str) -> Any:
    """Return a column as plain data. pandas gives a list as an array, and writes it to CSV in Python's notation."""
    return as_json(as_data(column(task, *names), scalars=True))
