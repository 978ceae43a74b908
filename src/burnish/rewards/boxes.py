"""The `iou` reward scores the bounding boxes in a reply by how far they overlap the true ones."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from burnish.chat.messages import Reply
from burnish.core.errors import BadTask
from burnish.core.messages import pictures_in
from burnish.core.plain import as_json
from burnish.core.records import Task
from burnish.data.names import ANSWERS, column
from burnish.rewards.base import Reward, answer_of, messages_of
from burnish.rewards.text import normalised

Order = Literal["xyxy", "xywh", "yxyx"]
MOST_BOXES = 1000  # Only this many of a reply's boxes are matched. Any others only count against it.
_N = r"\s*(-?(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})(?:[eE]-?\d\d?)?)\s*"
_CORNERS = rf"(?:[\[(]|<box>){_N},{_N}(?:[\])]\s*,\s*[\[(]|,){_N},{_N}(?:[\])]|</box>)"
_BOX = re.compile(_CORNERS + "|" + r"<loc_?(\d{1,4})>" * 4)
_FIELDS = [
    re.compile(rf"""["']{axis}(?:{end}|_?{name})["']\s*:{_N}""")
    for end, name in [("1", "min"), ("2", "max")]
    for axis in "xy"
]
_LABEL = re.compile(r"""["'](?:label|category|name|class)["']\s*:\s*(?:"([^"]*)"|'([^']*)'|(\w+))""")
_FILLER = re.compile(r"^(?:and|json)\b|\b(?:(?:is |are )?(?:located )?at|is|are|b?box(?:es)?)$")


@dataclass(frozen=True)
class Box:
    """A Box is a rectangle in an image, with an optional label."""

    left: float
    top: float
    right: float
    bottom: float
    label: str = ""

    @property
    def area(self) -> float:
        return max(self.right - self.left, 0) * max(self.bottom - self.top, 0)

    def iou(self, other: "Box") -> float:
        corners = max(self.left, other.left), max(self.top, other.top)
        shared = Box(*corners, min(self.right, other.right), min(self.bottom, other.bottom)).area
        return shared / (self.area + other.area - shared) if shared else 0.0


class IoU(Reward):
    """Give the mean intersection over union. Boxes are paired by greatest overlap, and an unpaired box counts as 0."""

    name = "iou"
    scale: float | None = Field(default=None, gt=0)
    """The largest value of a reply's coordinates, such as 1 or 1000. If it is unset, they are pixels."""
    answer_scale: float | None = Field(default=None, gt=0)
    """The largest value of the coordinates in the task's answer. If it is unset, they are pixels."""
    order: Order = "xyxy"
    """The order of the four numbers of a box in a reply."""
    answer_order: Order = "xyxy"
    """The order of the four numbers of a box in the task's answer. COCO uses xywh."""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """A pair of boxes earns 1 if its overlap is at least this, and else 0. If it is unset, a pair earns its overlap."""
    labels: bool = True
    """Pair a true box that has a label only with a box of the same label."""

    def check(self, task: Task) -> None:
        self._truth(task)

    async def score(self, reply: Reply, task: Task) -> float:
        truth, text = self._truth(task), reply.rpartition("<answer>")[2].partition("</answer>")[0]
        given = [_box(numbers, label, self.order) for numbers, label in _find_boxes(text)]
        if not truth:
            return float(not given and bool(text.strip()))
        pairs = [
            (box.iou(true), given_index, true_index)
            for given_index, box in enumerate(given[:MOST_BOXES])
            for true_index, true in enumerate(truth)
            if not (self.labels and true.label) or box.label == true.label
        ]
        total, given_used, true_used = 0.0, set(), set()
        for overlap, given_index, true_index in sorted(pairs, reverse=True):
            if given_index not in given_used and true_index not in true_used:
                given_used.add(given_index)
                true_used.add(true_index)
                total += overlap if self.threshold is None else overlap >= self.threshold
        return total / max(len(given), len(truth))

    def _truth(self, task: Task) -> list[Box]:
        """Return the task's true boxes, converted to the scale of the reply's coordinates."""
        if column(task, *ANSWERS) is None and any(task.get(name) == [] for name in ANSWERS):
            return []
        answer = as_json(answer_of(task, self.name))
        text = answer if isinstance(answer, str) else json.dumps(_one_dict_per_box(answer), ensure_ascii=False)
        found = list(_find_boxes(text))
        if not found and text.strip() != "[]":
            raise BadTask(f"the answer is {text:.60}, which holds no box. Write [x1, y1, x2, y2], or [] for none.")
        across, down = self._scale_factors(task)
        boxes = [_box(numbers, label, self.answer_order, across, down) for numbers, label in found]
        for (numbers, _), box in zip(found, boxes, strict=True):
            if not box.area:
                order = self.answer_order
                raise BadTask(f"the answer's box {numbers} has no area as {order}. Mend it, or set iou.answer_order.")
            if max(numbers) > 1.05 * (self.answer_scale or max(numbers)):
                raise BadTask(f"the answer's box {numbers} lies beyond iou.answer_scale. Unset that for pixels.")
        return boxes

    def _scale_factors(self, task: Task) -> tuple[float, float]:
        """Return the factors in x and y from the answer's scale to the reply's. Only pixels need the image's size."""
        if (self.scale is None) == (self.answer_scale is None):
            ratio = (self.scale or 1) / (self.answer_scale or 1)
            return ratio, ratio
        if not (pictures := pictures_in(messages_of(task))):
            raise BadTask("this row has no image, whose size iou needs. Add one, or set both scale and answer_scale.")
        width, height = pictures[0].image().size
        across = (self.scale or width) / (self.answer_scale or width)
        return across, (self.scale or height) / (self.answer_scale or height)


def _box(numbers: list[float], label: str, order: Order, across: float = 1, down: float = 1) -> Box:
    left, top, right, bottom = numbers
    if order == "xywh":
        right, bottom = left + right, top + bottom
    elif order == "yxyx":
        top, left, bottom, right = numbers
    return Box(left * across, top * down, right * across, bottom * down, normalised(label))


def _one_dict_per_box(answer: Any) -> Any:
    """Turn parallel lists of boxes and labels, as data sets on the hub have them, into a list of dicts."""
    lists = {key: each for key, each in answer.items() if isinstance(each, list)} if isinstance(answer, Mapping) else {}
    if not any("box" in key and all(isinstance(box, list) for box in each) for key, each in lists.items()):
        return answer
    names = [key.replace("labels", "label") for key in lists]
    return [dict(zip(names, values, strict=True)) for values in zip(*lists.values(), strict=False)]


def _find_boxes(text: str) -> Iterator[tuple[list[float], str]]:
    """Yield the four numbers and the label of each box that a text holds."""
    for piece in re.split(r"(\{[^{}]*\})", text):
        is_object, named = piece.startswith("{"), _LABEL.search(piece)
        label, end = "".join(named.groups("")) if named else "", 0
        if is_object and all(corners := [field.search(piece) for field in _FIELDS]):
            yield [float(corner[1]) for corner in corners if corner], label
        for match in _BOX.finditer(piece):
            if not named:  # The label is the words beside the box, or else the label of the previous box.
                beside = piece[end : match.start()]
                if "<loc" in match[0] and "_" not in match[0]:  # PaliGemma writes the label after the box.
                    beside = re.split("[;<]", piece[match.end() :][:100])[0]
                label = _label_in(beside, is_object) or label
            end = match.end()
            yield [float(number) for number in match.groups() if number], label


def _label_in(text: str, is_object: bool) -> str:
    line = next(filter(None, map(normalised, reversed(re.sub(r"<[^<>]*>", " ", text).split("\n")))), "")
    return "" if is_object and "box" in line else _FILLER.sub("", line).strip()
