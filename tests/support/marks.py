"""Leaving most of a test's cases to `make test-slow`."""

import pytest


def slow_except(cases, *quick):
    """Return the cases for `parametrize`, with all but the `quick` ones marked as slow."""
    unknown = [case for case in quick if case not in cases]
    assert not unknown, f"{unknown} are not among the cases"
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
