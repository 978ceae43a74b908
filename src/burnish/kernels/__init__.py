"""This package holds tensor computations that know nothing of model families. Only it asks which device is in use.

Each operation is written here in plain torch, and `cpu` and `cuda` hold the tuned forms that `seam` puts in its place.
"""
