"""These functions generate small tasks for the math, code, ifeval and choice rewards, with no download."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

Rows = Iterator[dict[str, Any]]
_FUNCTIONS: dict[str, tuple[str, Callable[[list[int], int], Any]]] = {
    "add_to_each": ("a new list with {n} added to each number", lambda xs, n: [x + n for x in xs]),
    "scale": ("a new list with each number multiplied by {n}", lambda xs, n: [x * n for x in xs]),
    "keep_large": ("a list of the numbers that are greater than {n}", lambda xs, n: [x for x in xs if x > n]),
    "count_small": ("how many of the numbers are less than {n}", lambda xs, n: sum(x < n for x in xs)),
    "sum_multiples": (
        "the sum of the numbers that are divisible by {n}",
        lambda xs, n: sum(x for x in xs if x % n == 0),
    ),
    "remove": ("a list of the numbers that are not equal to {n}", lambda xs, n: [x for x in xs if x != n]),
    "total_plus": ("the sum of the numbers plus {n}", lambda xs, n: sum(xs) + n),
    "largest_minus": ("the largest number minus {n}", lambda xs, n: max(xs) - n),
    "remainders": ("a list of each number's remainder when divided by {n}", lambda xs, n: [x % n for x in xs]),
    "any_above": ("True if any number is greater than {n}, and else False", lambda xs, n: any(x > n for x in xs)),
}
_THINGS = {
    "an animal": ("dog", "horse", "tiger", "rabbit", "whale", "eagle"),
    "a fruit": ("apple", "banana", "cherry", "mango", "peach", "lemon"),
    "a tool": ("hammer", "wrench", "shovel", "drill", "chisel", "saw"),
    "a vehicle": ("truck", "bicycle", "train", "tractor", "boat", "bus"),
}
_RULES: dict[str, dict[str, Any]] = {
    "Use no commas.": {"func_name": "validate_no_commas"},
    "Use only lowercase letters.": {"func_name": "validate_lowercase"},
    "Use at most 15 words.": {"func_name": "validate_word_constraint", "N": 15, "quantifier": "at most"},
    "Write exactly one sentence.": {"func_name": "verify_sentence_constraint", "N": 1},
    'Do not use the word "the".': {"func_name": "validate_forbidden_words", "forbidden_words": ["the"]},
    'Include the word "often".': {"func_name": "verify_keywords", "keyword_list": ["often"]},
}


def sums() -> Rows:
    for a, b in itertools.combinations(range(10, 100), 2):
        yield {"question": f"What is {a} + {b}?", "answer": a + b}


def functions() -> Rows:
    for (name, (meaning, function)), n in itertools.product(_FUNCTIONS.items(), range(2, 62)):
        lists = [n], [n + 1, n - 1, 2 * n, n, 1], [3 * n, -n, 7, 90]
        yield {
            "prompt": f"Write a Python function `{name}(numbers)` that returns {meaning.format(n=n)}.",
            "entry_point": name,
            "tests": [{"args": [numbers], "expected": function(numbers, n)} for numbers in lists],
        }


def instructions() -> Rows:
    for thing, (rule, check) in itertools.product(itertools.chain(*_THINGS.values()), _RULES.items()):
        on_topic = {"func_name": "verify_keywords", "keyword_list": [thing]}
        yield {"prompt": f'Say something about the word "{thing}". {rule}', "ground_truth": [check, on_topic]}


def choices() -> Rows:
    for number, kinds in enumerate(itertools.permutations(_THINGS)):
        options = [_THINGS[kind][(number + place * (1 + number // 6)) % 6] for place, kind in enumerate(kinds)]
        listed = "\n".join(f"{letter}. {option}" for letter, option in zip("ABCD", options, strict=True))
        for letter, kind in zip("ABCD", kinds, strict=True):
            prompt = f"Which of these is {kind}?\n{listed}\nAnswer with its letter."
            yield {"prompt": prompt, "choices": options, "answer": letter}
