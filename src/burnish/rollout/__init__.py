"""This package turns tasks into groups of scored episodes, for training and for evaluation."""
