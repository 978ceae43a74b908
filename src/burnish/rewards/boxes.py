"""Boxes in a picture, scored by how far they overlap the true ones."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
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
MOST_BOXES = 1000  # of a reply that are matched. The others only count against it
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
    """Boxes are paired, the greatest overlap first. One that is left over on either side counts as 0 in the mean."""

    name = "iou"
    scale: float | None = Field(default=None, gt=0)
    """What a reply's coordinates run to across the picture, such as 1 or 1000. Unset, they are pixels."""
    answer_scale: float | None = Field(default=None, gt=0)
    """The same for the task's answer."""
    order: Order = "xyxy"
    """What a reply's four numbers are."""
    answer_order: Order = "xyxy"
    """The same for the task's answer. COCO's are xywh."""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """A pair earns 1 from this overlap on, and otherwise 0. Unset, it earns its overlap."""
    labels: bool = True
    """Whether a box must have its true box's label, where that has one."""

    def check(self, task: Task) -> None:
        self._truth(task)

    async def score(self, reply: Reply, task: Task) -> float:
        truth, text = self._truth(task), reply.rpartition("<answer>")[2].partition("</answer>")[0]
        given = [_box(numbers, label, self.order) for numbers, label in _read(text)]
        if not truth:
            return float(not given and bool(text.strip()))
        pairs = [
            (box.iou(true), mine, theirs)
            for (mine, box), (theirs, true) in product(enumerate(given[:MOST_BOXES]), enumerate(truth))
            if not (self.labels and true.label) or box.label == true.label
        ]
        total, used, found = 0.0, set(), set()
        for overlap, mine, theirs in sorted(pairs, reverse=True):
            if mine not in used and theirs not in found:
                used.add(mine)
                found.add(theirs)
                total += overlap if self.threshold is None else overlap >= self.threshold
        return total / max(len(given), len(truth))

    def _truth(self, task: Task) -> list[Box]:
        """On the reply's scale."""
        if column(task, *ANSWERS) is None and any(task.get(name) == [] for name in ANSWERS):
            return []
        answer = as_json(answer_of(task, self.name))
        text = answer if isinstance(answer, str) else json.dumps(_by_box(answer), ensure_ascii=False)
        found = list(_read(text))
        if not found and text.strip() != "[]":
            raise BadTask(f"the answer is {text:.60}, which holds no box. Write [x1, y1, x2, y2], or [] for none.")
        across, down = self._stretch(task)
        boxes = [_box(numbers, label, self.answer_order, across, down) for numbers, label in found]
        for (numbers, _), box in zip(found, boxes, strict=True):
            if not box.area:
                raise BadTask(
                    f"the answer's box {numbers} has no area as {self.answer_order}. Mend it, or set iou.answer_order."
                )
            if max(numbers) > 1.05 * (self.answer_scale or max(numbers)):
                raise BadTask(f"the answer's box {numbers} lies beyond iou.answer_scale. Unset that for pixels.")
        return boxes

    def _stretch(self, task: Task) -> tuple[float, float]:
        """From the answer's scale to the reply's. Only between pixels and a scale does the picture's size matter."""
        if (self.scale is None) == (self.answer_scale is None):
            return (ratio := (self.scale or 1) / (self.answer_scale or 1)), ratio
        if not (pictures := pictures_in(messages_of(task))):
            raise BadTask(
                "this row has no image, whose size iou needs. Give it one, or set both scale and answer_scale."
            )
        width, height = pictures[0].image().size
        return (self.scale or width) / (self.answer_scale or width), (self.scale or height) / (
            self.answer_scale or height
        )


def _box(numbers: list[float], label: str, order: Order, across: float = 1, down: float = 1) -> Box:
    a, b, c, d = numbers
    left, top, right, bottom = {"xyxy": (a, b, c, d), "xywh": (a, b, a + c, b + d), "yxyx": (b, a, d, c)}[order]
    return Box(left * across, top * down, right * across, bottom * down, normalised(label))


def _by_box(answer: Any) -> Any:
    """Data sets of the hub keep a list of boxes beside a list of labels."""
    lists = {key: each for key, each in answer.items() if isinstance(each, list)} if isinstance(answer, Mapping) else {}
    if not any("box" in key and all(isinstance(box, list) for box in each) for key, each in lists.items()):
        return answer
    names = [key.replace("labels", "label") for key in lists]
    return [dict(zip(names, values, strict=True)) for values in zip(*lists.values(), strict=False)]


def _read(text: str) -> Iterator[tuple[list[float], str]]:
    """Each box's numbers and label."""
    for piece in re.split(r"(\{[^{}]*\})", text):
        is_object, named = piece.startswith("{"), _LABEL.search(piece)
        label, end = "".join(named.groups("")) if named else "", 0
        if is_object and all(corners := [field.search(piece) for field in _FIELDS]):
            yield [float(corner[1]) for corner in corners if corner], label
        for match in _BOX.finditer(piece):
            if not named:  # the words before it; or, as PaliGemma writes, after it; or else those of the last box
                after = (
                    re.match(r"[^;<]*", piece[match.end() :][:100])
                    if "<loc" in match[0] and "_" not in match[0]
                    else None
                )
                label = _words(after[0] if after else piece[end : match.start()], is_object) or label
            end = match.end()
            yield [float(number) for number in match.groups() if number], label


def _words(text: str, is_object: bool) -> str:
    line = next(filter(None, map(normalised, reversed(re.sub(r"<[^<>]*>", " ", text).split("\n")))), "")
    return "" if is_object and "box" in line else _FILLER.sub("", line).strip()
