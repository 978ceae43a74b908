"""The recipe of the demo."""

import re

import pytest

from burnish.config.layers import read_layer
from burnish.kinds import validate
from burnish.language.inputs import load_inputs
from burnish.recipes.arithmetic import correct


@pytest.mark.slow
def test_no_held_out_pair_is_trained_on_in_either_order():
    inputs = load_inputs(validate(read_layer("arithmetic")), training=True)

    def pairs(rows):
        asked = [tuple(map(int, re.findall(r"\d+", row.task["prompt"]))) for row in rows]
        assert [a + b for a, b in asked] == [row.task["answer"] for row in rows]
        return {*asked, *((b, a) for a, b in asked)}

    trained, held = pairs(inputs.train[0]), pairs(inputs.held_out[0])
    assert not trained & held
    assert trained | held == {(a, b) for a in range(10, 100) for b in range(10, 100)}
    assert len({tuple(sorted(pair)) for pair in held}) == len(inputs.held_out[0]) == 200


@pytest.mark.parametrize("reply", ["85", "40 + 45 = 85", "It is 85.", "**85**", "85.0", "$\\boxed{85}$", "40+45=85\n"])
def test_a_right_answer_survives_formatting(reply):
    assert correct(reply, {"answer": 85}) == correct(reply, {"answer": "85"}) == 1


@pytest.mark.parametrize("reply", ["", "no idea", "185", "850", "-85", "85.5", "0.85", "1,085", "85 or 86", "9" * 5000])
def test_a_wrong_or_half_read_number_earns_nothing(reply):
    assert correct(reply, {"answer": 85}) == 0
