"""This module reads numbers as people write them, and gives each mathematical sign, value and unit one spelling."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

ENOUGH_DIGITS = 6
NUMBER = (
    r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+(?!/\d))(?!,?\d)(?:\.\d+)?"
    r"|\d+ \d+/\d+|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,4}(?!\d))?"
)
SCALES: dict[str, Fraction | int] = {"%": Fraction(1, 100), "percent": Fraction(1, 100), "dozen": 12, "hundred": 100}
SCALES |= {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_WRITTEN = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<whole>\d*) ?\\[dt]?frac ?\{{(?P<top>-?\d+)\}}\{{(?P<bottom>\d+)\}}"
    rf"|(?P<head>\d*\.\d*)\\overline\{{(?P<period>\d+)\}}|(?P<number>{NUMBER})"
    rf"(?: ?/ ?(?P<over>\d+)| ?(?:\\times|\\cdot|[*x]) ?10\^[{{(]?(?P<power>[-+]?\d{{1,4}})[}})]?)?)"
    rf"\.? ?(?P<scale>{'|'.join(SCALES)})?"
)
SCALE = "|".join(name for name in SCALES if name.isalpha())
SYMBOL = r"[kcm]?[mgl]|[km]?[LJWV]|[shNKCF]|ms|Hz|Pa|hrs?|ft|in|yd|mi|lbs?|oz|sq|cu|mph|kph|min|sec|st|nd|rd|th"
TEXT = re.compile(r"\\text\{([^{}]*)\}")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SIGNS = {"\u2212": "-", "\u2013": "-", "\xd7": r" \times ", "·": r" \cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
_SIGNS |= {"≈": "=", "≤": r" \le ", "≥": r" \ge ", "°": "", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\r": ""}
_SIGNS |= {"≠": r" \ne ", "±": r" \pm ", "\uff1a": ":", "\uff0c": ",", "、": ",", "。": ". ", "或": " or "}
_SIGNS |= {part: " " + unicodedata.normalize("NFKC", part).replace("\u2044", "/") for part in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"}
_SIGNS |= {"<=": r" \le ", ">=": r" \ge ", " != ": r" \ne ", " and a half": " 1/2", r"\%": "%", r"\approx": "="}
_SIGNS |= {r"\dfrac": r"\frac", r"\tfrac": r"\frac"}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]{0,200}>>", ""),  # These are GSM8K's calculator notes.
        (r"(\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", r"\1,"),
        (r"\{,\}(?=\d)", "."),
        (r"\\(?:left|right|displaystyle)(?![a-z])|\\[!$]|\^ ?\\circ|\^ ?\{\\circ\}|\\degree|[€£¥₹]", ""),
        (r"(?:Rs\.?|USD|EUR|GBP|INR|CHF) ?(?=\d)", ""),
        (r"\\(?<!\\\\)[,;: ]|\\q?quad|\\(?:begin|end)\{(?:align|equation|gather)[a-z]*\*?\}|\t|~", " "),
        (r"\\(?:text[a-z]{0,6}|mbox|mathrm) ?\{", r"\\text{"),
        (r"\\text\{([ie%]|[^{}a-zA-Z]{1,99})\}|\\mathbf\{([^{}]{1,99})\}", r"\1\2"),
        (r"_\{\\text\{ ?(\w+) ?\}\}|_\\text\{(\w+)\}", r"_{\1\2}"),
        (rf"\\text\{{ ?({SCALE})\b", r" \1 \\text{"),
        (r"\\\\\s{0,9}& ?=|& ?=", "="),
        (r"\^\{\\text\{(?:st|nd|rd|th)\}\}|\^\\text\{(?:st|nd|rd|th)\}", ""),
        (r"  +", " "),
        (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}"),
        (r"\*\*(?:(?<=[\d)]..)|(?<=\b[a-z]..))(?=[\d(])", "^"),
        (r"(?:√|sqrt(?<![\\\w]sqrt)) ?(?:\(([^()]{1,99})\)|(\d+))", lambda root: rf"\sqrt{{{root[1] or root[2]}}}"),
        (r"∛ ?(\d+)", r"\\sqrt[3]{\1}"),
        (r"\^\(([^()]{1,99})\)|\^(-?\d+)", r"^{\1\2}"),
        (r"_(?<=\d_)(\d+)", r"_{\1}"),
        (r"_(?<=\d\d_)\{10\}|\.(?<=\d\.)(?=/)", ""),  # Drop a base of ten, and the point of 1./3.
        (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|log|ln|exp)\b", r"\\\1"),
    )
]
_DELIMITER = re.compile(r"\$|(?<!\\)\\[()\[\]]")
_CONJUNCTION = re.compile(r"\$,\$|,? ?(?:\\text\{ ?(?:,|,? ?or|,? ?and) ?\}|(?<![\\\w])(?:or|and)\b)")
_PUNCTUATION = re.compile(rf"(?P<open>[(\[{{]|\\langle)|(?P<close>[)\]}}]|\\rangle)|{NUMBER}|(?P<comma>[,;])")
_WITH_UNIT = re.compile(
    rf"(?P<value>.*?(?:[\d}})%]|\\pi)(?: ?(?:{SCALE}))?+) ?"
    rf"(?P<unit>(?:(?:\\text\{{[^{{}}\d]*\}}|(?:{SYMBOL})\b|(?<=[ /])[^\W\d_]{{3,20}}+|[^\x00-\u2fff]++)"
    r"(?:\^\{-?\d\})?+[ /.]{0,3}+(?:\\cdot ?)?+){1,5}+)"
)
_NOT_A_UNIT = re.compile(
    r"(?i)\b(?:or|not|least|most|than|max\w*|mini\w*|plus|minus|factorial|[ap]\.?m|abc|xyz|half|halves|thirds?)\b"
    r"|^(?:squared|cubed)$|,"
)
_PROSE = re.compile(
    r"(?:^|[\s(*])(?:[a-zA-Z]{4,}+|(?i:no|yes|not|all|any|for|if|is|of|to|at|in|or|and|the|odd|so|it|be|[ap]\.?m))"
    r"(?:$|[\s.,:;!?)*'])|[^\x00-\x7f]{2}|(?:^|\s)[a-zA-Z]{2,3} [a-z]{2}"
)


@dataclass(frozen=True)
class Number:
    """A Number is an exact value, with the precision and the scale (such as % or million) it was written with."""

    value: Fraction
    last_place: Fraction | None = None  # This is the place value of a decimal's last digit, which may be rounded.
    endless: bool = False  # `value` is only the first digits of an irrational number.
    scale: Fraction | int = 1  # The scale is kept apart, since 50% may mean 50 or 0.5.

    def matches(self, other: "Number", implied: Collection[Fraction | int] = ()) -> bool:
        """Return whether two numbers agree. Either may omit a percent sign, or a scale `implied` by the question."""
        if self.scale != other.scale:
            scaled = [Number(n.value * n.scale, n.last_place and n.last_place * n.scale) for n in (self, other)]
            if scaled[0].matches(scaled[1]):
                return True
            if 1 not in (self.scale, other.scale) or self.scale * other.scale not in (SCALES["%"], *implied):
                return False
        return self.value == other.value or self._rounds(other) or other._rounds(self)

    def _rounds(self, exact: "Number") -> bool:
        """Return whether this decimal is a rounded or truncated form of `exact`."""
        # Only a value whose decimals never end may be rounded, and only to ENOUGH_DIGITS significant digits or more.
        denominator = exact.value.denominator
        endless = exact.endless or pow(10, denominator.bit_length(), denominator) != 0
        if not endless or self.last_place is None or abs(self.value) < self.last_place * 10 ** (ENOUGH_DIGITS - 1):
            return False
        error = abs(self.value - exact.value)
        cut = abs(self.value) < abs(exact.value) and error < self.last_place
        return cut or error <= max(self.last_place / 2, abs(exact.value) / 10**14)


def as_text(answer: object) -> str:
    """Return an answer as text. A float loses its rounding noise, but no digit of a whole number that it holds."""
    if isinstance(answer, float):
        return f"{answer:.{16 if answer.is_integer() and abs(answer) <= 2**53 else 15}g}"
    return f"{Decimal(answer):f}" if type(answer) is int else str(answer)  # str refuses a very long int.


def read_number(text: str) -> Number | None:
    """Return the number that the whole text writes, or None if it is anything else."""
    if len(text) > 2000 or not (written := _WRITTEN.fullmatch(text.strip())):
        return None
    sign, scale, digits = -1 if written["sign"] == "-" else 1, SCALES.get(written["scale"], 1), written["number"]
    try:
        if period := written["period"]:
            place = Fraction(1, 10 ** len(written["head"].partition(".")[2]))
            value = Fraction(f"0{written['head']}") + place * Fraction(int(period), 10 ** len(period) - 1)
        elif digits is None:
            value = int(written["whole"] or 0) + Fraction(int(written["top"]), int(written["bottom"]))
        elif "/" in digits:
            value = sum(map(Fraction, digits.split()), Fraction(0))
        else:
            digits, power = re.sub("[ ,]", "", digits).lower(), Fraction(10) ** int(written["power"] or 0)
            value, (mantissa, _, exponent) = Fraction(digits) * power / int(written["over"] or 1), digits.partition("e")
            if "." in mantissa and not written["over"]:
                place = power * Fraction(10) ** (int(exponent or 0) - len(mantissa.partition(".")[2]))
                return Number(sign * value, place, scale=scale)
    except (ZeroDivisionError, ValueError):
        return None
    return Number(sign * value, scale=scale)


def tidy(text: str) -> str:
    """Return the text with LaTeX for its signs, and without spacing commands, currencies and degree signs."""
    for sign, latex in _SIGNS.items():
        text = text.replace(sign, latex)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def split(formula: str) -> list[str]:
    """Return the values that a tidy formula lists with commas, "and" or "or", outside any brackets."""
    if whole := TEXT.fullmatch(formula.strip()):
        formula = whole[1]
    if "=" in formula:
        formula = re.split(r"(?:\\text\{ ?)?(?:for all|\\forall)\b", formula)[0]
    formula = _DELIMITER.sub("", _CONJUNCTION.sub(", ", formula))
    values, start, depth = [], 0, 0
    for mark in _PUNCTUATION.finditer(formula):
        depth += (mark.lastgroup == "open") - (mark.lastgroup == "close")
        if mark.lastgroup == "comma" and not depth:
            values.append(formula[start : mark.start()])
            start = mark.end()
    values = [value.strip().strip("*`").removesuffix(".").strip() for value in [*values, formula[start:]]]
    return [re.sub(r"^[a-zA-Z] ?\\in\b ?", "", value) for value in values if value]


def without_unit(value: str, variables: Collection[str] | None) -> tuple[str, str]:
    """Return a value and its unit apart. What is set as text is a unit.

    So are bare letters such as "cm", unless all are among the `variables`. None says that any letter may be a variable.
    """
    if not (found := _WITH_UNIT.fullmatch(value)):
        return value, ""
    unit = TEXT.sub(r"\1", found["unit"]).strip()
    bare = set(re.findall("[a-zA-Z]", TEXT.sub("", found["unit"]).replace(r"\cdot", "")))
    is_variable = bare and (variables is None or bare <= set(variables))
    return (value, "") if is_variable or _NOT_A_UNIT.search(unit) else (found["value"], unit)


def variables_of(text: str) -> set[str]:
    """Return the letters of a formula that are neither in a command, in text nor in a number's exponent."""
    return set(re.findall("[a-zA-Z]", re.sub(rf"\\(?:text|begin|end)\{{[^{{}}]*\}}|\\[a-zA-Z]+|{NUMBER}", "", text)))


def has_prose(text: str) -> bool:
    """Return whether a tidy text has words outside its \\text commands. Letters beside an operator are a product."""
    return _PROSE.search(re.sub(r" ?([+/^=_<>]| - | \* ) ?", "+", TEXT.sub("1", text))) is not None


def unwrapped(text: str) -> str:
    """Return a tidy text with the words of its \\text commands in their place."""
    return re.sub(" +", " ", TEXT.sub(r" \1 ", text)).strip()


def squeezed(formula: str) -> str:
    """Return a formula without the spaces and the text commands that do not change its meaning."""
    return re.sub(r"\s(?!\d)|(?<!\d)\s", "", TEXT.sub(r"\1", formula))
