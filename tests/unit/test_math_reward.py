"""The math reward: what it accepts, what it refuses, and what a hang costs."""

import asyncio
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import burnish
from burnish import rewards

HANGS = r"\boxed{9^{9^{9^{9}}}}"
RIGHT = [
    *((reply, "18") for reply in (
        "18", "18.", "18.0", "$18", "**18**", r"\boxed{18}", r"$\boxed{\$18.00}$", r"\boxed{18 \text{ dollars}}",
        r"\boxed{\text{18}}", r"\boxed 18", "#### 18", "A: 18", "Answer: 18", "**Final Answer:**\n\n18", "x = 18",
        "<answer>18</answer> I used 3 steps.", "<answer>She makes $18 a day.</answer>", "She makes $18 every day.",
        "The answer is 18. I hope that helps with your 2 questions!", "The answer is 18, not 17.", "It is 18, not 17.",
        "She sells 9 eggs at $2 each, so 9 * 2 = $18.", "9 x 2 = 18\n18", "She makes **$18** from 9 eggs.",
        "She makes 18 dollars (from 9 eggs).", "The answer is 18 or 18.0", r"The answer is \(18\).", "It is 18cm.",
        "The area is 18 cm^2.", r"First \boxed{17}. Wait, that is wrong, so \boxed{18}", r"\boxed{18} \boxed{18}",
        r"<think>It is \boxed{17}</think>18", "1. 16 - 7 = 9\n2. 9 * 2 = 18", r"\frac{36}{2}", "Eighteen.",
        "#### 1. Count the eggs\nThere are 9, so she gets 18", "Answer: Selling 9 eggs gives $18.\nIt took 2 steps.",
        r"Put it in \boxed{}: 18", r"\[ 9 \times 2 = 18 \]", "答案是18。", r"\boxed{\sqrt{324}}", "After 3 days, 18 remain.",
        r"\boxed{18\text{ cm}^2}", r"\boxed{18 cm^2}", "18 m/s^2", "_18_", '{"answer": "18", "confidence": 0.9}',
        r"\begin{align*} x &= 9 \cdot 2 \\ &= 18 \end{align*}", "On day 3, 18 remain", "Eggs: 9\nPrice: 2\nTotal: 18",
        "The answer is 17.\nWait, I made a mistake: 9*2 = 18.", "Solution:\n16 - 7 = 9\n9 * 2 = 18", "9 eggs. 18 dollars.",
        "**Solution:** 9 eggs are left.\nShe makes 18.", "The result is 9. Multiply by 2 to get 18.",
        "Answer: 16 eggs are laid, so she makes $18.", r"\boxed{18} Check: the result is 9 eggs.", "It is 18 (9 * 2).",
        "The result is 18. It took 2 steps.", r"\boxed{18} Wait, let me check the 9 eggs. Yes.",
        "The answer is 18. 9 eggs were sold.", "The answer is 18 (9 eggs at $2).", "\\boxed{18}\n\n9 eggs were sold.",
    )),
    *(("So 18", answer) for answer in (
        18, 18.0, " 18 ", "$18", "018", "18 dollars", "9 * 2 = <<9*2=18>>18 in 1 day\n#### 18", r"So $\boxed{18}$ in 2 ways.",
        "She has 9 eggs.\nA: 18", "x = 18", "18cm", "We get 9 * 2 = 18.", ["17", "18"],
    )),
    ("It costs $1,250.", 1250), ("1 250", "1,250"), (r"\boxed{1{,}250}", "1250"), ("1250", "1,250.00"),
    ("It is \u22125.", -5), ("a loss, so -$5", "-5"), ("+5", 5), ("0", 0), (".5", "1/2"), (r"$\dfrac{1}{2}$", 0.5),
    ("It is 1 1/2 cups", "1.5"), ("50%", "0.5"), ("50%", 50), ("0.5", r"50\%"), ("0.333333", r"\frac13"),
    ("0.3", 0.1 + 0.2), ("1.8 million", 1800000), ("1e-9", 1e-9), (r"2 \times 10^{-9}", "0.000000002"),
    ("100000000000000000001", 10**20 + 1), ("10^20", 10**20), (r"\boxed{1,2,3}", "1, 2, 3"), ("3,1,2", "1, 2, 3"),
    ("The roots are 2 and 3.", "2, 3"), ("x = 2 or x = 3", "2,3"), (r"\boxed{2} and \boxed{3}", "2, 3"),
    ("The point is (1, 2).", "(1,2)"), (r"so $x \in [0, 1)$ holds. \boxed{[0,1)}", "[0, 1)"), ("2*sqrt(2)", r"\sqrt{8}"),
    ("The answer is x^2 + 2x + 1.", "(x+1)^2"), (r"The area is $\frac{\pi}{2}$.", r"\pi/2"), ("1.41421", r"\sqrt2"),
    (r"\boxed{y = 2x + 1}", "y=1+2x"), (r"\boxed{90^\circ}", 90), ("The answer is Monday.", "monday"), ("Yes.", "yes"),
    (r"\boxed{\text{east}}", r"\text{East}"), (r"\boxed{B}", "B"), ("The ratio is 3:4", "3:4"), ("xy + 1", "1 + xy"),
    (r"\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}", r"\begin{pmatrix}1\\2\end{pmatrix}"), ("It is 3 + 4i", "4i+3"),
    ("$18,000/year", 18000), ("twenty-five", 25), ("1.5 trillion", 1.5e12), ("1234567890123456", 1234567890123456.0),
    ("2/3", "⅔"), (r"\boxed{0.1\overline{6}}", "1/6"), ("5", "5 m/s"), ("0.666666", "2/3"), ("0.666667", "2/3"),
    ("2 and a half", 2.5), ("negative 5", -5), ("So the floor measures 12m²", 12), ("$D$", r"\text{D}"),
    ("The answer is (D).", "D"), ("The answer is 4 m^2 + 1.", "$4 m^{2}+1$"), (r"\boxed{\text{east}}, or 90°", "east"),
    (r"$x=\boxed{2}$ and $y=\boxed{3}$. The answer is \boxed{2, 3}", "2, 3"), ("It is $52_8$.", "52_8"),
    (r"So $\text{Evelyn}$ is our answer.", r"\text{Evelyn}"), (r"Answer: \text{east}", "East"), (r"\[ \text{Answer: } 18 \]", 18),
    (r"The area is $15\mbox{ cm}^2$.", 15), (r"Answer: \begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix}1\\2\end{pmatrix}"),
    (r"It is $\frac{1}{2}$ m$^2$.", "0.5"), ("The answer is 2ab.", "$2 a b$"), ("It is 0,25 or 0.25", "0,25"),
]  # fmt: skip
WRONG = [
    *((reply, "18") for reply in (
        "", "I do not know", "17", "180", "-18", "1.8", "18.01", "118", "18/5", "18x", "17 18", "17, 18", "17,18,19",
        "16 17 18", "17 or 18", "18 or 19", "17\n18", "- 17\n- 18", "1. 17\n2. 18", "between 17 and 18", "17-18",
        "It could be 17. It could be 18.", "17 apples or maybe 18 apples", "17 eggs, 18 eggs", "x = 17 or x = 18",
        "The answer is 18 or 19.", "The answer is 18, 19, 20", "The answer is 17. The answer is 18.",
        "The answer is 18. Or maybe 19.", r"\boxed{17} or \boxed{18}", r"\boxed{17}, \boxed{18}", r"\boxed{17, 18}",
        "\\boxed{17}\n\\boxed{18}", r"\boxed{17 \text{ or } 18}", "<answer>17</answer><answer>18</answer>", "#### 17, 18",
        "$17$ or $18$", "The answer is not 18.", r"It is 18? No: \boxed{17}", "<think>18</think>", r"<think>\boxed{18}",
        "9 + 9", r"\boxed{9 \times 2}", r"\boxed{\frac{1}{0}}", r"\boxed{18 \pm 1}", "seventeen or eighteen",
        "17\n\n18", "17. 18.", "17? 18?", "(17) (18)", "A) 17\nB) 18", "| 17 |\n| 18 |", "17 & 18", "17 to 18", "17、18",
        "'17', '18'", "Option 1: 17\nOption 2: 18", "It is 17. It is 18.", "- 17 eggs\n\n- 18 eggs", "x=17\nx=18",
        "The answer is 18. 19. 20.", "The answer is 18 (19, 20)", "The answer is 18 to 20", "<answer>18</answer> or 19",
        "Answer: 17 dollars\nAnswer: 18 dollars", r"\boxed{17} dollars \boxed{18} dollars", "x ≠ 18", "x >= 18",
        "more than 18", "It is not **18**", "It cannot be $18", "not eighteen", "negative 18", "±18", "∛18", "18⅓",
        "18 million", r"\boxed{18 \text{ million}}", "18 dozen", "18k", "18 and a half", r"\boxed{9\ 9}",
        r"\boxed{20-4/2}", r"\boxed{3^2+9}", "The answer is 18. Wait, no, it is 17.",
    )),
    ("0", 1e-9), ("1e-9", "2e-9"), ("0.0000001", "0.0000002"), (r"\boxed{2^{-100}}", "2^{-101}"), ("0", r"e^{-50}"),
    (r"\boxed{(10^{-9}, 1)}", "(0.000000002, 1)"), ("100000000000000000000", 10**20 + 1), ("1e20", 10**20 + 1),
    (r"\boxed{10^{100}}", "10^{100}+1"), ("1234567.9", "1234567.89"), ("0.33", "1/3"), ("3.14", r"\pi"), ("2", "2, 3"),
    ("1, 2, 3", "2, 3"), ("(2, 1)", "(1,2)"), ("[0, 1]", "[0,1)"), ("yes or no", "yes"), ("2 million", "2%"),
    ("2", "2 million"), ("333333.4", "1000000/3"), ("1234567890123460", 1234567890123456.0), ("3", "x >= 3"),
    ("at least 18", 18), ("The answer is at most 18.", 18), ("18 or more", 18), ("over $18", 18), ("It is 18+", 18),
    (r"$x = \boxed{17}$ or $x = \boxed{18}$", 18), (r"It could be \boxed{17}. It could be \boxed{18}.", 18),
    (r"The answer is \boxed{17}. The answer is \boxed{18}.", 18), (r"\boxed{\text{west}} or \boxed{\text{east}}", "east"),
    (r"\boxed{17 \text{ if even, } 18 \text{ if odd}}", 18), (r"\boxed{\text{not } 18}", 18), ("It is 2ab.", 2), ("It is 52_8.", 52),
    ("No one knows", 1), ("This one is hard.", 1), ("one third", 1),
]  # fmt: skip


BESIDE_A_BOX = [  # a reply, and the value in its box
    (r"The answer is $x = \boxed{9}$.", 9), (r"Answer: 7 * 8 = \boxed{56}", 56), (r"$3^{10} \equiv \boxed{4} \pmod{5}$", 4),
    (r"\[ 41 \cdot 52 \equiv \boxed{6} \mod 11 \]", 6), (r"Then $2y = 30$, or $y = \boxed{15}$.", 15),
    (r"It takes $\boxed{90}$ minutes, or 1.5 hours.", 90), (r"\boxed{12} m$^2$", 12), (r"\boxed{18} or 19", 18),
    (r"at least \boxed{18}", 18), ("\\boxed{18}\nThe answer is 19.", 18), (r"<answer>19</answer> \boxed{18}", 18),
    (r"There are \boxed{9} eggs, and so she makes \boxed{18} dollars.", 18), (r"<answer>19, so \boxed{18}</answer>", 18),
    ("Step 1 gives \\boxed{9}.\n\nDoubling it, we get \\boxed{18}.", 18), (r"\boxed{\text{The answer is } 18}", 18),
    (r"\boxed{x \equiv 4 \pmod{5}}", 4), (r"\boxed{\textbf{(C) } 18}", 18), (r"\fbox{18} of 19", 18),
    (r"\boxed{\text{18 dollars a day}}", 18), (r"\boxed{\boxed{18}}", 18), (r"\boxed{\text{Total} = 9 \times 2 = 18}", 18),
]  # fmt: skip
READ_WHOLE = [  # a key, boxes that are right, and boxes that are wrong
    (".25", ["0.25", ".25", r"\frac14"], ["25"]),
    ("$4 m^{2}+1$", ["1+4m^2"], ["1", "5", "4m^3+1"]),
    ("$12 m^{2} n$", ["12nm^2"], ["12 m^{3} n", "12", "12n"]),
    ("$4 m^{2}$", ["4m^2", "(2m)^2"], ["4", "4 m^{3}"]),
    ("2m", ["2 m", "m+m"], ["2", "2t"]),
    (r"\frac{1}{2} mg", [r"\frac{mg}{2}"], ["0.5"]),
    ("$-i$", ["-i", r"-\mathrm{i}"], ["i"]),
    ("3+4i", [r"3+4\mathrm{i}"], ["7"]),
    ("$g(t)=t$", ["g(t) = t", "t"], ["g(t)=2t"]),
    (r"f(x)=x+1 \text{ for all } x", ["f(x)=1+x"], ["f(x)=x"]),
    (r"y=1 \text{ or } y=6", ["1, 6", r"y=6 \text{ or } y=1", r"\{1,6\}"], ["6", "1", "1,6,7"]),
    ("x=1, y=2", ["1, 2", "y=2, x=1", "(1,2)"], ["2, 1", "x=2, y=1", "(2,1)", "2"]),
    (r"45,\! 678", ["45678", r"45,\! 678", "45{,}678"], ["678", "45"]),
    ("52_8", ["52_{8}", "52_8"], ["52", "52_9", "42"]),
    ("-1./3", ["-1/3"], ["-1"]),
    ("52", ["52.0", "52_{10}"], ["52_8", r"\text{at least } 52", r"52 \text{ or more}", r"x \ge 52", "52x", "52ab", "52!"]),
    ("1,1,2", ["2, 1, 1"], ["1,2,2", "1,2", r"\{1,2\}", "1,1,2,2"]),
    ("1, 2", ["2, 1", r"1 \text{ and } 2"], ["1,1,2", "12"]),
    ("$69$,$84$", ["84, 69"], ["84", "69.84"]),
    ("$1$,$250$", ["250, 1"], ["1250"]),
    ("$(1,8,19), (2,7,13)$", ["(2,7,13),(1,8,19)"], ["(2,7,13)", "(8,1,19),(2,7,13)"]),
    ("$k=1$", ["1", "k = 1"], ["k"]),
    ("$3 n$", ["3n"], ["3"]),
    ("x+y=5", ["y=5-x"], ["5"]),
    (r"1 \pm \sqrt{2}", [r"1-\sqrt2, 1+\sqrt2"], [r"1+\sqrt2"]),
    (r"x \in [-2,7]", ["[-2, 7]", r"-2 \le x \le 7"], ["(-2,7)", "7"]),
    (r"x<1 \text{ or } x>3", [r"(-\infty,1)\cup(3,\infty)", "x>3, x<1"], ["x>3", "(1,3)"]),
    (r"\frac{1}{3}", [r"\frac13 \approx 0.33", r"p = \dfrac{1}{3}"], ["0.33"]),
    (r"\frac{270}7\text{ degrees}", [r"\frac{270}{7}", r"\frac{270}{7}^\circ"], ["270"]),
    (r"864 \mbox{ inches}^2", ["864", r"864 \text{ square inches}"], ["2", "864^2"]),
    (r"3\sqrt{2}", [r"3\sqrt2 \text{ cm}", r"3\sqrt{2} cm"], [r"3\sqrt2 x"]),
    (r"20 \mathrm{~km} / \mathrm{h}", ["20", "20 km/h"], ["21"]),
    ("5 cm", ["5", r"5\,\text{cm}"], ["5 m", r"5 \text{ cm}^2"]),
    ("12 m²", ["12", "12 m^2"], ["12 m^3"]),
    ("4.5e33", [r"4.5 \times 10^{33}", r"4.5\times10^{33} \mathrm{erg}\,\mathrm{s}^{-1}"], ["4.5"]),
    (r"\text{(C)}", ["C", "(C)", r"\text{C}", r"\textbf{(C) } 18"], ["B", "B, C"]),
    (r"So $\boxed{\textbf{(C)}\ 18}$.", ["C", "18"], ["B", "17"]),
    (r"\text{4:30 p.m.}", [r"4:30 \text{ p.m.}", "4:30 PM"], [r"4:30 \text{ a.m.}", "30"]),
    ("All multiples of 3", [r"\text{all multiples of } 3"], ["3"]),
    ("at least 18", [r"\text{at least 18}"], ["18"]),
    ("3 hours 20 minutes", [r"3 \text{ hours } 20 \text{ minutes}"], ["20", "3"]),
    ("$n$ is even", [r"n \text{ is even}"], ["n"]),
    (r"\text{No solution}", ["no solution"], ["0"]),
    ("She has 18 eggs.", ["18"], ["17"]),
    ("eighteen", ["18"], ["8"]),
    ("['$2^{10}$']", ["1024"], ["2"]),
    (r"x \equiv 4 \pmod{5}", [r"x\equiv 4 \pmod{5}"], [r"x \equiv 4 \pmod{7}"]),
    (r"The least is $\boxed{1}$ and the greatest is $\boxed{5}$.", ["1, 5"], ["5"]),
    (r"It is $\boxed{1\frac{1}{2}},$ or $\boxed{\frac{3}{2}}$ inches.", ["1.5"], ["0.5"]),
    ("We add 2 and 3.\nThe answer is: 5", ["5"], ["3"]),
    ("x_{1}=1, x_{2}=2", ["2, 1", "x_1=2, x_2=1"], ["2"]),
    (r"x=\pm 2", ["2, -2", r"\pm 2"], ["2"]),
    (r"2\sqrt{3} cm", [r"\sqrt{12}"], ["2"]),
    (r"12^{\mathrm{th}} \text{ grade}", ["12"], ["11"]),
    ("Rs. 500", ["500"], ["0.5"]),
    ("x**2 + 1", ["1+x^2"], ["2x+1"]),
    (r"$(-\infty, 0) \cup\{1\}$", [r"\{1\} \cup (-\infty, 0)"], [r"(-\infty, 0)"]),
    (r"\frac{x}{2}", ["x/2", "0.5x"], ["1/2", "x"]),
]  # fmt: skip


def score(reply, answer, **arguments):
    return asyncio.run(rewards.math(reply, {"answer": answer}, **arguments))


@pytest.mark.parametrize(("reply", "answer"), RIGHT)
def test_a_right_answer_survives_its_formatting(reply, answer):
    assert score(reply, answer) == 1


@pytest.mark.parametrize(("reply", "answer"), WRONG)
def test_a_wrong_answer_or_a_list_of_guesses_earns_nothing(reply, answer):
    assert score(reply, answer) == 0


@pytest.mark.parametrize(("reply", "boxed"), BESIDE_A_BOX)
def test_what_stands_beside_a_box_neither_spoils_it_nor_earns_anything(reply, boxed):
    numbers = {boxed, *map(int, re.findall(r"\d+", reply))}
    assert {number for number in numbers if score(reply, number)} == {boxed}


@pytest.mark.parametrize(("key", "right", "wrong"), READ_WHOLE)
def test_a_short_key_is_read_whole(key, right, wrong):
    rewards.math.check({"answer": key})
    assert [box for box in right + wrong if score(rf"So $\boxed{{{box}}}$.", key)] == right


def test_the_question_says_whether_a_letter_is_a_variable_or_a_unit():
    tasks = [{"prompt": prompt, "answer": "2 m"} for prompt in ("A rod is $4$ m long. Halve it.", "Double $m$.")]
    assert [asyncio.run(rewards.math(r"\boxed{2}", task)) for task in tasks] == [1, 0]
    tasks = [task | {"answer": "2"} for task in tasks]
    assert [asyncio.run(rewards.math(r"\boxed{2m}", task)) for task in tasks] == [1, 0]


def test_a_bound_answers_a_question_that_asks_for_it():
    task = {"prompt": "What is the smallest number of buses that will do?", "answer": 18}
    assert [asyncio.run(rewards.math(f"It takes {bound} 18.", task)) for bound in ("at least", "at most")] == [1, 0]


def test_a_base_may_be_named_where_the_question_asks_for_it():
    task = {"prompt": "Write 42 in base $8$.", "answer": "52"}
    assert [asyncio.run(rewards.math(rf"\boxed{{52_{base}}}", task)) for base in (8, 9)] == [1, 0]


@pytest.mark.parametrize(("question", "answer"), [("84/2", "42"), ("(x+1)^2", "x^2+2x+1"), (r"\sqrt{49}", "7")])
def test_repeating_the_question_does_not_answer_it(question, answer):
    task = {"prompt": f"Work out ${question}$.", "answer": answer}
    assert [asyncio.run(rewards.math(rf"\boxed{{{said}}}", task)) for said in (question, answer)] == [0, 1]


def test_a_scale_may_be_left_out_where_the_question_gives_it():
    task = {"prompt": "How many millions of people live there?", "answer": 18}
    assert [asyncio.run(rewards.math(said, task)) for said in ("18 million", "18 billion")] == [1, 0]


def test_the_end_of_a_very_long_number_is_not_a_number():
    assert score("1" + "0" * 30_000 + "18", 18) == 0


PIECES = [
    *[
        r"\boxed{",
        r"}",
        r"{",
        r"(",
        r")",
        r"$",
        r"\[",
        r"\]",
        r"<answer>",
        r"</answer>",
        r"####",
        r",",
        r".",
        r"=",
        r"-",
        r"/",
        r"^",
        r"1",
        r"0",
        r"e",
        r"x",
        r"or",
        r"\text{",
        r"\frac",
        r"%",
        r"**",
    ],
    " ",
    "\n",
]


@given(st.lists(st.sampled_from([*PIECES, "answer is ", "\ud83d", "\0"]), max_size=25), st.sampled_from(["7", "7y"]))
def test_no_reply_makes_the_grader_fail(pieces, answer):
    assert score("".join(pieces), answer, timeout=1) == 0


def test_a_hang_costs_its_time_limit_and_no_worker():
    async def many():
        hung = [rewards.math(HANGS, {"answer": 2}, timeout=0.2) for _ in range(os.cpu_count() + 2)]
        return await asyncio.gather(*hung, rewards.math(r"\boxed{\sqrt{4}}", {"answer": 2}))

    *hung, easy = asyncio.run(asyncio.wait_for(many(), 120))
    assert (set(hung), easy) == ({0}, 1)


def test_a_task_whose_own_answer_is_missing_is_not_the_policys_fault():
    with pytest.raises(burnish.BurnishError, match="has no answer"):
        score("1", " ")


@pytest.mark.slow
def test_a_script_needs_no_guard_and_leaves_no_process(tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('the worker imported from the working folder')")
    (script := tmp_path / "sub" / "script.py").parent.mkdir()
    script.write_text(
        "import asyncio, psutil, burnish\n"
        "print(asyncio.run(burnish.rewards.math(r'\\sqrt{4}', {'answer': 2})))\n"
        "print(*(child.pid for child in psutil.Process().children(recursive=True)))"
    )
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    verdict, *children = done.stdout.split()
    assert (verdict, len(children), done.stderr) == ("1.0", 2, "")
    left = [child for child in psutil.process_iter() if str(child.pid) in children]
    assert not [child for child in psutil.wait_procs(left, 5)[1] if child.status() != psutil.STATUS_ZOMBIE]
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, r"\sqrt{4}", 2).result() == score(r"\sqrt{4}", 2) == 1


@pytest.mark.skipif("BURNISH_GSM8K" not in os.environ, reason="set BURNISH_GSM8K to GSM8K's file of model solutions")
def test_it_agrees_with_the_labels_of_gsm8k():
    rows = map(json.loads, Path(os.environ["BURNISH_GSM8K"]).read_text().splitlines())
    cases = [(row["ground_truth"], each) for row in rows for each in row.values() if isinstance(each, dict)]
    assert sum(score(each["solution"], answer) == each["is_correct"] for answer, each in cases) >= 0.999 * len(cases)
