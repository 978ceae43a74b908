"""The workloads."""

import importlib.util
from pathlib import Path

from benchmarks import prompts, rewards
from benchmarks.records import BenchmarkError, Job, Task

HASHED = f"{rewards.__file__}:hashed"
TURNS, OBSERVATION_TOKENS = 8, 24


def math_step(model: str, steps: int, questions: Path | None, groups: int = 8) -> Job:
    # Exactly as many tasks as the run draws, so both sides see the same prompts however they shuffle.
    count = groups * steps
    texts = prompts.read_questions(questions, count) if questions else map(prompts.word_problem, range(count))
    return Job(model, [{"prompt": text} for text in texts], HASHED, steps, groups, max_tokens=128)


def long_prompt(model: str, steps: int, groups: int = 4) -> Job:
    tasks = [{"prompt": prompts.ledger_question(index)} for index in range(groups * steps)]
    return Job(model, tasks, HASHED, steps, groups, max_tokens=64)


def sft(model: str, steps: int, questions: Path, groups: int = 16) -> Job:
    def example(row: Task) -> Task:
        return {"prompt": row["question"], "completion": row["answer"]}

    rows = prompts.read_rows(questions, groups * steps, 'a "question" and an "answer"', example)
    return Job(model, rows, "", steps, groups, max_tokens=0, group_size=1, lr=2e-5, method="sft")


def dpo(model: str, steps: int, questions: Path, groups: int = 8) -> Job:
    def pair(row: Task) -> Task | None:
        wrong = [each["solution"] for each in row.values() if isinstance(each, dict) and not each["is_correct"]]
        example = {"prompt": row["question"], "chosen": row["ground_truth"]}
        return example | {"rejected": wrong[0]} if wrong else None

    rows = prompts.read_rows(questions, groups * steps, 'a "question", its "ground_truth" and models\' solutions', pair)
    return Job(model, rows, "", steps, groups, max_tokens=0, group_size=2, method="dpo")


def turns(model: str, groups: int = 2) -> Job:
    tasks = [{"prompt": prompts.word_problem(index)} for index in range(groups)]
    return Job(model, tasks, HASHED, 1, groups, max_tokens=16, group_size=4)


def arithmetic(model: str, steps: int, groups: int = 4) -> Job:
    package = importlib.util.find_spec("burnish")
    if package is None or package.origin is None:
        raise BenchmarkError("arithmetic takes its tasks from burnish: install it with `pip install -e .`")
    recipe = Path(package.origin).parent / "recipes" / "arithmetic.py"
    tasks, held_out = (rewards.load_function(f"{recipe}:{name}")() for name in ("train_tasks", "test_tasks"))
    return Job(model, tasks, f"{recipe}:correct", steps, groups, max_tokens=24, lr=2e-5, held_out=held_out)
