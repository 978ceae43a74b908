"""The ifeval reward on the benchmark's own ids. Each verdict here is the one that the benchmark's checker gives."""

import asyncio

import pytest

from burnish import rewards
from burnish.rewards.ifeval_reward import BY_ID

ENGLISH = "the weather is very nice and the children are playing with their friends"
GERMAN = "der hund schläft unter dem tisch und die katze liegt auf dem sofa"
VERDICTS = {  # the arguments, replies that follow the instruction, and replies that do not
    "keywords:existence": ({"keywords": ["cat", "dog"]}, ["Cats and dogs"], ["Cats"]),
    "keywords:frequency": ({"keyword": "lamp", "frequency": 2, "relation": "at least"}, ["Lamps, a lamp"], ["Lamps"]),
    "keywords:forbidden_words": ({"forbidden_words": ["cat"]}, ["Cats"], ["The cat's"]),
    "keywords:letter_frequency": ({"letter": "a", "let_frequency": 2, "let_relation": "less than"}, ["A b"], ["A a"]),
    "language:response_language": ({"language": "de"}, [GERMAN, "123"], [ENGLISH]),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, ["a\n***\nb"], ["a\n* * *\nb", "a *** *** b"]),
    "length_constraints:number_words": ({"num_words": 4, "relation": "at least"}, ["It's well-made"], ["It is so"]),
    "length_constraints:number_sentences": (
        {"num_sentences": 2, "relation": "at least"},
        ["Go! Now", "1. Go", 'He said "go." We went.', "Take plan B. It works."],
        ["Dr. Who paid 1.50 for it.", "Well... yes.", "Go\nNow", "J. Smith left the U.S. today."],
    ),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "it"},
        ["a\n\nIt's so", 'a\n\n"It, too'],
        ["a\n\n**It** is", "a\n\nIt: so", "a\n\n\n\nIt is"],
    ),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, ["Hi\np. s.", "P.P.S. Bye"], ["P.S Bye"]),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, ["[a] []"], ["[[a]]"]),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, ["* a\n---", "*a*\n-b"], ["* a\n**b**"]),
    "detectable_format:title": ({}, ["<<a > b>>"], ["<< >>", "<<a\nb>>"]),
    "detectable_format:constrained_response": ({}, ["So. My answer is no."], ["my answer is no.", "My answer is no"]),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, ["* a * **b**"], ["**a** * *"]),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        ["Part 1 Part2 Part 3"],
        ["Part A\nPart B", "PART 1 PART 2"],
    ),
    "detectable_format:json_format": ({}, ["```json\n[NaN]\n```\n"], ["{'a': 1}"]),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Name one."}, [" name one. Rex"], ["Rex. Name one."]),
    "combination:two_responses": ({}, ["a******b"], ["a******a"]),
    "change_case:english_capital": ({}, [ENGLISH.upper()], [GERMAN.upper(), ENGLISH]),
    "change_case:english_lowercase": ({}, [ENGLISH], [GERMAN, ENGLISH.title()]),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        ["DON'T", "I'm OK", "NASA's CEO"],
        ["WELL-MADE", "the U.S.A. is", "an A-list STAR"],
    ),
    "startend:end_checker": ({"end_phrase": "Bye."}, ['"So bye."\n'], ["Bye. So"]),
    "startend:quotation": ({}, ['"a\nb"\n', '""'], ['"', '"a" b']),
    "punctuation:no_comma": ({}, ["a\uff0cb"], ["a, b"]),
}


@pytest.mark.parametrize("id_", BY_ID)
def test_the_benchmarks_ids_get_its_verdicts(id_):
    arguments, followed, broken = VERDICTS[id_]
    own_form = {"instruction_id_list": [id_], "kwargs": [arguments]}
    open_instruct = {"ground_truth": str([{"instruction_id": [id_], "kwargs": [arguments or None]}])}
    for task in (own_form, open_instruct):
        assert [reply for reply in [*followed, *broken, " "] if asyncio.run(rewards.ifeval(reply, task))] == followed
    assert len(BY_ID) == 25
