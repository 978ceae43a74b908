"""The reward for boxes."""

import asyncio

import numpy as np
import pytest

import burnish
from burnish.rewards import iou
from tests.support.tasks import read
from tests.support.tiny_vision import picture

DOG, CAT = [10, 20, 30, 60], [50, 0, 90, 40]
BOTH = [{"bbox": DOG, "label": "dog"}, {"bbox": CAT, "label": "Tabby cat"}]


def score(reply, answer, **arguments):
    (task,) = read([{"prompt": "?", "image": picture(0, (100, 200)), "answer": answer}], reward=iou(**arguments))
    return asyncio.run(iou(reply, task, **arguments))


@pytest.mark.parametrize("seed", range(12))
def test_the_overlap_is_that_of_the_pixels(seed):
    edges = np.random.default_rng(seed).permuted(np.tile(np.arange(13), (2, 2, 1)), axis=2)[..., :2]
    first, second = np.sort(edges).transpose(0, 2, 1).reshape(2, 4).tolist()
    masks = np.zeros((2, 12, 12), bool)
    for mask, (left, top, right, bottom) in zip(masks, (first, second), strict=True):
        mask[top:bottom, left:right] = True
    wanted = masks.all(0).sum() / masks.any(0).sum()
    assert asyncio.run(iou(str(first), {"answer": second})) == pytest.approx(wanted)


@pytest.mark.parametrize(
    "reply",
    [
        '```json\n[{"bbox_2d": [10, 20, 30, 60], "label": "dog"},\n'
        '{"label": "tabby cat", "bbox_2d": [50, 0, 90, 40]}]\n```',
        "{'name': 'dog', 'x1': 10, 'y1': 20, 'x2': 30, 'y2': 60} "
        "{'xmin': 50, 'xmax': 90, 'ymin': 0, 'ymax': 40, 'class': 'tabby cat'}",
        "tabby cat(50,0),(90,40)dog(10,20),(30,60)",
        "<ref>dog</ref><box>[[10, 20, 30, 60]]</box><ref>tabby cat</ref><box>[[50, 0, 90, 40]]</box>",
        "I see two.\nDog: [10.0, 20, 30, 60]\nTabby cat: (50, 0, 90, 40)",
        "The dog is at [10, 20, 30, 60], and the tabby cat is at [50, 0, 90, 40].",
        '{"dog": [10, 20, 30, 60], "tabby cat": [50, 0, 90, 40]}',
        "dog<loc_10><loc_20><loc_30><loc_60>tabby cat<loc_50><loc_0><loc_90><loc_40>",
        "<loc0010><loc0020><loc0030><loc0060> dog ; <loc0050><loc0000><loc0090><loc0040> tabby cat",
        "<think>[1, 1, 2, 2]</think>Not [1, 1, 3, 3]. <answer>dog [10, 20, 30, 60] tabby cat [50, 0, 90, 40]</answer>",
    ],
)
def test_the_usual_ways_to_write_boxes(reply):
    assert score(reply, BOTH) == score(reply, [CAT, DOG]) == 1
    assert score(reply.replace("og", "uck"), BOTH) == 0.5 and score(reply.replace("og", "uck"), BOTH, labels=False) == 1


@pytest.mark.parametrize(
    ("reply", "answer", "arguments", "wanted"),
    [
        ("[10, 20, 30, 40]", DOG, {}, 0.5),
        ("[10, 20, 30, 40]", str(DOG), {"threshold": 0.5}, 1),
        ("[10, 20, 30, 39]", DOG, {"threshold": 0.5}, 0),
        (f"{DOG} {DOG} {CAT}", [DOG, CAT], {}, 2 / 3),  # more guesses cost
        (f"{DOG}", [DOG, DOG], {}, 0.5),
        (f"dog {[DOG, CAT]}", {"bbox": [DOG, CAT], "category": ["dog", "dog"], "id": [1, 2]}, {}, 1),
        (f"cat dog bird {DOG}", BOTH[:1], {}, 0),
        (f"{DOG}", BOTH[:1], {}, 0),
        *((reply, DOG, {}, 0) for reply in ("", "[30, 60, 10, 20]", "[10, 20, 30]", f"[0, 0, {'9' * 400}, 1e999]")),
        ("There is none.", [], {}, 1),
        (f"{DOG}", "[]", {}, 0),
        ("", [], {}, 0),
        ("[100, 100, 300, 300]", DOG, {"scale": 1000}, 1),
        (f"{DOG}", [0.1, 0.1, 0.3, 0.3], {"answer_scale": 1}, 1),
        (
            "[200, 100, 600, 300]",
            [10, 20, 20, 40],
            {"scale": 1000, "answer_scale": 100, "order": "yxyx", "answer_order": "xywh"},
            1,
        ),
    ],
)
def test_scores(reply, answer, arguments, wanted):
    assert score(reply, answer, **arguments) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("row", "arguments", "words"),
    [
        ({}, {}, "no answer"),
        ({"answer": "a dog"}, {}, "holds no box"),
        ({"answer": [50, 50, 10, 10]}, {}, "no area as xyxy"),
        ({"answer": DOG}, {"scale": 1000}, "no image"),
        ({"answer": DOG}, {"scale": 1, "answer_scale": 1}, "beyond"),
    ],
)
def test_a_row_that_cannot_be_scored_is_refused(row, arguments, words):
    with pytest.raises(burnish.BurnishError, match=rf"tasks\[0\]: .*{words}"):
        read([{"prompt": "?"} | row], reward=iou(**arguments))
