"""This package writes and reads a run folder: its metrics, episodes, checkpoints, model and lock."""
