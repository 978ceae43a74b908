"""ifeval, choice, exact, the penalties, TRL's functions, and rewards put together."""

import asyncio
import json
import signal
import time

import numpy as np
import pytest

import burnish
from burnish import rewards
from burnish.cli.flags import parse_flags
from burnish.config.layers import merge
from burnish.rewards.ifeval_reward import CHECKS
from tests.support.runs import command
from tests.support.scripted import Scripted, ids, play

FOLLOWED = {  # its arguments, a reply that follows it, and one that nearly does
    "verify_keywords": ({"keyword_list": ["cat", "Dog"]}, "A dog, a cat.", "A cat."),
    "verify_keyword_frequency": ({"word": "cat", "N": 2}, "Cat, cat, catalogue", "cat cat cat"),
    "validate_forbidden_words": ({"forbidden_words": ["cat"]}, "A catalogue", "A Cat."),
    "verify_letter_frequency": ({"letter": "a", "N": 3}, "A bandit ran", "banana bar"),
    "validate_response_language": ({"language": "de"}, "Das ist ein sehr schöner Tag.", "This is a very fine day."),
    "verify_paragraph_count": ({"N": 2}, "One\n* * *\nTwo", "One\n***\n***\nTwo"),
    "validate_word_constraint": ({"N": 3, "quantifier": "at most"}, "It's well-made - yes", "one two three four"),
    "verify_sentence_constraint": ({"N": 2, "quantifier": "at least"}, "Go! Now", "Dr. Who paid 1.50 for it."),
    "validate_paragraphs": ({"N": 2, "first_word": "then", "i": 2}, "First.\n\nThen, go.", "Then.\n\nGo."),
    "verify_postscript": ({"postscript_marker": "P.S."}, "Hi\nP.S. Bye", "Hi\nP.S."),
    "validate_placeholders": ({"N": 2}, "[name] of [town]", "[name] of []"),
    "verify_bullet_points": ({"N": 2}, "* a\n- **b**\n---\n**c**", "* a\n* b\n* c"),
    "validate_title": ({}, "<<Rain>> falls", "<< >> falls"),
    "validate_choice": ({"options": ["yes", "no"]}, "Yes, I know.", "yes or no"),
    "validate_highlighted_sections": ({"N": 2}, "*a* and **b**", "*a* and * b"),
    "validate_sections": ({"N": 2, "section_splitter": "Section"}, "Section 1\na\nSection 2\nb", "Section 1\na"),
    "validate_json_format": ({}, '```json\n{"a": 1}\n```', "{'a': 1}"),
    "validate_repeat_prompt": ({"original_prompt": "Name one."}, "Name one. Rex", "Rex. Name one."),
    "validate_two_responses": ({}, "a\n******\nb", "a\n******\na"),
    "validate_uppercase": ({}, "GO 4 IT", "123"),
    "validate_lowercase": ({}, "go 4 it", "go For it"),
    "validate_frequency_capital_words": ({"N": 2, "quantifier": "at least"}, "GO for IT", "GO For it"),
    "validate_end": ({"end_phrase": "Any questions?"}, "Done. Any questions?\n", "Any questions? No."),
    "validate_quotation": ({}, '"Hi"', '"Hi" there'),
    "validate_no_commas": ({}, "<think>a, b</think>None here", "One, here"),
}


def score(reward, reply, **task):
    return asyncio.run(reward(reply, task))


@pytest.mark.parametrize("name", CHECKS)
def test_each_instruction_is_checked(name):
    arguments, good, bad = FOLLOWED[name]
    check = json.dumps({"func_name": name, "N": None, "options": None} | arguments)
    assert [score(rewards.ifeval, reply, ground_truth=check) for reply in (good, bad, " ")] == [1, 0, 0]
    assert len(CHECKS) == 25


def test_instructions_in_the_benchmarks_own_form():
    task = {
        "instruction_id_list": ["punctuation:no_comma", "length_constraints:number_words"],
        "kwargs": [{"num_words": None}, {"relation": "less than", "num_words": 3}],
    }
    assert [score(rewards.ifeval, reply, **task) for reply in ("a b", "a b c")] == [1, 0]
    assert score(rewards.ifeval(partial=True), "a b c", **task) == 0.5
    for as_pandas in (str, np.array):  # in a CSV file, and read from Parquet
        cells = {name: as_pandas(value) for name, value in task.items()}
        assert [score(rewards.ifeval, reply, **cells) for reply in ("a b", "a b c", "a, b")] == [1, 0, 0]
    with pytest.raises(burnish.BurnishError, match="one object for each"):
        score(rewards.ifeval, "a b c", **task | {"kwargs": [{}]})
    for check, words in [
        ({"func_name": "validate_titel"}, "validate_title?"),
        ({"func_name": "validate_end"}, "end_ph"),
    ]:
        with pytest.raises(burnish.BurnishError, match=words):
            score(rewards.ifeval, "a", ground_truth=check)


@pytest.mark.parametrize("answer", ["B", "(b)", 1, "Lyon", "B. Lyon"])
def test_choice(answer):
    right = [
        "B",
        "b",
        "(B)",
        "B. Lyon",
        "lyon",
        r"\boxed{\text{B}}",
        "A is wrong. The answer is B.",
        "I think B, not C.",
    ]
    right += ["A city like that is B", "Answer: B because C is a port", "<think>A</think><answer>B</answer>"]
    wrong = ["A", "A or B", "B, C", "The answer is B or C", r"\boxed{A} \boxed{B}", "Because", "A. Paris\nB. Lyon", ""]
    right += ["A is wrong, so I choose B.", "C is a port. The correct option is B.", "答案是B", "_B_", "B.Lyon"]
    right += ["The answer is B.\nThis answer is sure.", "The answer is A. Wait, no. The answer is B."]
    right += ["Answer: B\nParis: this is wrong.\nNice: this is wrong too."]
    wrong += ["The answer is B. C.", "Answer: B\nC", "Answer: B\nor C", "Answer: B. Lyon, C. Nice", r"\boxed{B} or C"]
    wrong += ["B is wrong.", "It isn't **B**", "B. Paris", "Answer: B or Paris", "B or a", "A maybe, B maybe"]
    wrong += [r"\boxed{B} Wait, no. The answer is C.", "The answer is B. Wait, no, it is C."]
    scores = [score(rewards.choice, reply, answer=answer, choices=["Paris", "Lyon", "Nice"]) for reply in right + wrong]
    assert dict(zip(right + wrong, scores, strict=True)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize("choices", [["E. coli", "A. thaliana"], ["f[x]", "f(x)"], ["AB", "O"]])
def test_a_choice_given_as_text_is_not_mistaken_for_another(choices):
    assert [score(rewards.choice, reply, answer=choices[1], choices=choices) for reply in "AB"] == [0, 1]


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("the Eiffel  tower.", "Eiffel Tower", 1),
        ("Hm. <answer>U.S.A.</answer>", ["America", "USA"], 1),
        ("The answer is Paris. It is large.", "Paris", 1),
        ("1,250", 1250, 1),
        ("A", "a", 1),
        ("Paris or Lyon", "Paris", 0),
        ("The answer is Paris. Or maybe Lyon.", "Paris", 0),
        ("<answer>Lyon</answer><answer>Paris</answer>", "Paris", 0),
        ("-5", "5", 0),
        ("1.5", "15", 0),
        ("7", "007", 0),
        ("C", "C++", 0),
        ("", "?", 0),
        ("# «Paris»", "Paris", 1),
        ('{"answer": "Paris"}', "Paris", 1),
        ("The answer is Paris, because it is the capital.", "Paris", 1),
        ("The answer is St. Louis. It is big.", "St. Louis", 1),
        ("Answer: Paris\nor Lyon", "Paris", 0),
        ("Answer: Paris. Lyon. Nice.", "Paris", 0),
        (r"\boxed{Paris} or Lyon", "Paris", 0),
        ("The answer is Paris. No wait, it is Lyon.", "Paris", 0),
        ("(0,1]", "[0,1)", 0),
        ("2 3", "2*3", 0),
        ("x 1", "x-1", 0),
        ("COVID 19", "COVID-19", 1),
        ("Vitamin", "Vitamin A", 0),
        ("12345", "1,2345", 0),
    ],
)
def test_exact(reply, answer, expected):
    assert score(rewards.exact, reply, answer=answer) == expected
    assert score(rewards.exact(strict=True), "paris", answer="Paris") == 0


def test_the_penalties():
    replies = (
        "x",
        "<think>a</think>x",
        "a</think>x",
        "<think>a",
        "<think>a</think>",
        "x<think>a</think>",
        "<think></think></think>x",
    )
    assert [score(rewards.format, reply) for reply in replies] == [0, 0, 0, -1, -1, -1, -1]
    assert [score(rewards.format(think=True), reply) for reply in replies[:2]] == [-1, 0]
    assert [score(rewards.format(pattern=r"^\d+$"), reply) for reply in ("<think>a</think>12", "12a")] == [0, -1]
    assert [score(rewards.length(start=2, limit=6), "<think>a b</think>" + "x " * n) for n in (2, 3, 9)] == [
        0,
        -0.25,
        -1,
    ]
    assert [score(rewards.repetition, reply) for reply in ("a b", "a b c d", "a b a b a b")] == [0, 0, -0.5]
    assert play(Scripted("abc"), reward=rewards.length(limit=8, unit="tokens"))[0].reward == -0.5


def test_leaving_out_spaces_escapes_no_penalty():
    assert score(rewards.length, "ab" * 10_000) == score(rewards.length, "字" * 500) == -1
    assert score(rewards.repetition, "1," * 10_000) < -0.99


def test_a_number_among_the_words_of_a_check_fails_for_no_reply():
    check = {"func_name": "verify_keywords", "keyword_list": ["cat", 2020]}
    assert [score(rewards.ifeval, reply, ground_truth=check) for reply in ("cat", "cat 2020")] == [0, 1]


@pytest.mark.parametrize("piece", ["(", "{", " ", "1", "1,", "1\n", "B ", "\\boxed{", "answer is 1 wait no "])
def test_a_long_reply_does_not_hold_up_the_event_loop(piece):
    for reward in (rewards.math(timeout=0.2), rewards.choice, rewards.exact, rewards.repetition):
        began = time.thread_time()
        score(reward, piece * (100_000 // len(piece)) + "x", answer="C" if reward is rewards.choice else 7)
        assert time.thread_time() - began < 2


def test_rewards_are_added_up_by_name():
    def mine(reply, task, bonus):
        return {"bonus": bonus}

    parts = ["exact", {"name": "length", "limit": 4, "label": "short"}, {"name": mine, "bonus": 3}]
    (episode,) = play(tasks=[{"prompt": "a", "answer": "ok"}], reward=parts, reward_weights={"short": 2})
    assert (episode.rewards, episode.reward) == ({"exact": 1, "short": -0.25, "bonus": 3}, 3.5)


def test_flags_name_rewards_and_give_them_arguments():
    def reward(flags, below=None):
        return merge({"reward": below}, parse_flags(flags.split())[1])["reward"]

    assert reward("--reward math,format") == ["math", "format"]
    assert reward("--reward code --reward.memory-mb 99 --reward.unprotected --reward length") == [
        {"name": "code", "memory_mb": 99, "unprotected": True},
        "length",
    ]
    assert reward("--reward.timeout 2", below="math") == {"name": "math", "timeout": 2}
    assert reward("--reward exact", below={"name": "math", "timeout": 2}) == "exact"


def test_a_run_with_built_in_rewards_resumes_from_the_shell(settings, capsys):
    run = burnish.train(**settings | {"reward": [rewards.math, rewards.length(limit=9, unit="characters")], "steps": 1})
    assert run.config.reward == ["math", {"name": "length", "limit": 9, "unit": "characters"}]
    assert command("resume", run.folder, "--steps", 2) == 0
    assert "reward/length" in run.metrics()[1] and "changed at step" not in capsys.readouterr().out


def test_a_function_for_trl_gets_what_trl_would_give_it(settings, monkeypatch):
    def accuracy(completions, solution, log_metric, **others):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
        seen.append({"completions": completions, **others})
        log_metric("mine", 2)
        return [float(each[0]["content"].endswith(right)) for each, right in zip(completions, solution, strict=True)]

    async def elsewhere(completions, **_):
        return [None] * len(completions)

    seen, prompt = [], [{"role": "user", "content": "q"}]
    Scripted("<think>hm</think>4", "5").install(monkeypatch)
    settings |= {"tasks": [{"prompt": prompt, "solution": "4"}], "steps": 2, "rollout": {"groups": 1, "group_size": 2}}
    metrics = burnish.train(**settings | {"reward": [accuracy, elsewhere]}).metrics()[0]
    assert (metrics["reward"], metrics["reward/accuracy"], metrics["log/mine"], metrics["failed"]) == (0.5, 0.5, 2, 0)
    assert seen[0]["completions"] == [[{"role": "assistant", "content": "<think>hm</think>4"}]]
    assert (seen[0]["prompts"], seen[1]["completion_ids"][0][:-1]) == ([prompt], ids("5"))
    assert [each["trainer_state"].global_step for each in seen] == [0, 0, 1, 1]


def test_a_function_for_trl_on_plain_text_and_on_a_group():
    def share(prompts, completions):
        return [len(each) / len("".join(completions)) for each in completions]

    assert score(rewards.trl(share), "abc", prompt="q") == 1
    episodes = play(Scripted("a", "bbb"), group_reward=share, rollout={"group_size": 2})
    assert [episode.reward for episode in episodes] == [0.25, 0.75]
