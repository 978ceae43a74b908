"""The groups of a mesh's axes, with more axes than a run has today."""

from burnish.parallel.mesh import axis_groups


def test_each_axis_groups_the_ranks_that_differ_only_along_it():
    shape = {"pipeline": 2, "data": 3, "tensor": 2}
    assert axis_groups(shape, "tensor") == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10, 11]]
    assert axis_groups(shape, "data") == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
    assert axis_groups(shape, "pipeline") == [[0, 6], [1, 7], [2, 8], [3, 9], [4, 10], [5, 11]]
