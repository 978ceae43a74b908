"""These tasks ask how many shapes a generated picture has. The question never changes, so the model has to look."""

import io
import random
import re
from typing import Any

from burnish.core.errors import need

TRAINED, HELD_OUT = 1000, 100
SIDE, GRID, MOST = 256, 3, 5
QUESTION = "How many shapes are there? Answer with a number."
COLOURS = ("crimson", "forestgreen", "royalblue", "darkorange", "purple", "black")
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def train_tasks() -> list[dict[str, Any]]:
    return [_task(number) for number in range(HELD_OUT, HELD_OUT + TRAINED)]


def test_tasks() -> list[dict[str, Any]]:
    return [_task(number) for number in range(HELD_OUT)]


def correct(reply: str, task: dict[str, Any]) -> float:
    """Return 1 if the reply names the count, in digits or as a word, and no other number."""
    named = re.findall(rf"\d{{1,9}}|\b(?:{'|'.join(WORDS)})\b", reply.lower())
    return float({WORDS.index(each) if each in WORDS else int(each) for each in named} == {task["answer"]})


def _task(number: int) -> dict[str, Any]:
    """Draw one task. All counts are equally common, and sizes vary so that the amount of ink gives no hint."""
    images, drawing = (need(f"PIL.{name}", "vision", "The recipe shapes") for name in ("Image", "ImageDraw"))
    chance, count, cell = random.Random(number), number % MOST + 1, SIDE / GRID
    image, file = images.new("RGB", (SIDE, SIDE), "white"), io.BytesIO()
    for place in chance.sample(range(GRID**2), count):
        radius = cell * chance.uniform(0.25, 0.42)
        x, y = (cell * at + chance.uniform(radius + 3, cell - radius - 3) for at in divmod(place, GRID))
        pen, sides, colour = drawing.Draw(image), chance.choice([3, 4, 60]), chance.choice(COLOURS)
        pen.regular_polygon((x, y, radius), sides, fill=colour)
    image.save(file, "PNG")
    return {"prompt": QUESTION, "image": file.getvalue(), "answer": count}
