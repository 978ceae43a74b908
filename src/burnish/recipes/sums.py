"""These rows give the arithmetic recipe's sums a right reply for SFT, and also a likely slip for preference pairs."""

from typing import Any

from burnish.recipes import arithmetic

SLIPS = (-10, 10, -1, 1)


def train_rows() -> list[dict[str, Any]]:
    return _answered(arithmetic.train_tasks())


def test_rows() -> list[dict[str, Any]]:
    return _answered(arithmetic.test_tasks())


def labelled_rows() -> list[dict[str, Any]]:
    """Return the training sums for KTO. Every other one has its right reply, and the rest have their slip."""
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if number % 2 else "chosen"], "label": not number % 2}
        for number, row in enumerate(train_rows())
    ]


def mismatched_rows() -> list[dict[str, Any]]:
    """Return the training sums as pairs whose rejected reply is the right one to another sum."""
    rows = train_rows()
    others = rows[len(rows) // 3 :] + rows[: len(rows) // 3]
    return [
        {"prompt": row["prompt"], "chosen": row["chosen"], "rejected": other["chosen"]}
        for row, other in zip(rows, others, strict=True)
    ]


def text_rows() -> list[dict[str, Any]]:
    """Return the training sums as plain text."""
    return [{"text": f"{row['prompt']} {row['completion']}"} for row in train_rows()]


def _answered(tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for number, task in enumerate(tasks):
        asked = task["prompt"].removeprefix("What is ").removesuffix("?")
        right, wrong = (f"{asked} = {task['answer'] + slip}" for slip in (0, SLIPS[number % len(SLIPS)]))
        rows.append({"prompt": task["prompt"], "completion": right, "chosen": right, "rejected": wrong})
    return rows
