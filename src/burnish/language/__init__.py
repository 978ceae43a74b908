"""Runs that train a language model: their settings, the `Trainer`, and the wiring of each method."""
