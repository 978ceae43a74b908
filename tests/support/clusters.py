"""A private Ray instance, which the runs of a test module find already started."""

import pytest

from burnish.cluster.ray import Cluster
from burnish.core.settings import ClusterSettings


@pytest.fixture(scope="module")
def cluster():
    with Cluster(ClusterSettings()) as started:
        yield started
