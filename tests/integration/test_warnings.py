"""What would silently spoil a run is said."""

import pytest

import burnish
from burnish.report.findings import StepWarnings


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
    burnish.train(**settings | change)
    said = [record.getMessage() for record in caplog.records if record.name == "burnish"]
    assert len(said) == bool(words) and words in "".join(said)


def test_drift_is_named_once_and_only_on_fresh_samples(caplog):
    watch = StepWarnings(100, most_drift=1e-3)
    for drift, lag in ((1e-5, 0), (0.5, 1), (0.02, 0), (0.03, 0)):
        watch({"drift": drift, "lag": lag})
    assert ["differ by 0.02" in record.getMessage() for record in caplog.records] == [True]
