"""What would silently spoil a run is said."""

import pytest

import burnish


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tasks": ["a", "b"], "eval": {"tasks": ["b", "c", "d"]}}, "1 of the 2 training tasks are also evaluated on"),
        ({"optim": {"decay_steps": 2}}, "The rate is 0 after step 2"),
        (
            {"advantage": {"overlong_filter": True}, "rollout": {"max_tokens": 1, "groups": 1, "group_size": 2}},
            "every episode was dropped",
        ),
        ({}, ""),
    ],
)
def test_warnings(settings, caplog, change, words):
    burnish.train(**settings | change, quiet=True)
    said = [record.getMessage() for record in caplog.records if record.name == "burnish"]
    (cut,) = (each for each in said if each.startswith("Replies are cut off."))  # A random model never stops.
    said.remove(cut)
    assert len(said) == bool(words) and words in "".join(said)
