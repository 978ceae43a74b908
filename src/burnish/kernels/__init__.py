"""Tensor computations that know nothing of model families. Only this package asks which device it is on.

Each operation is written here in plain torch, and `cpu` and `cuda` hold the tuned forms that `seam` puts in its place.
"""
