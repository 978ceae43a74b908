"""This package reads settings in layers, validates them, and stores them with a run.

It knows no kind of run. To add a setting, add a field with a docstring to its section's class, which is in
the settings.py of the package that reads it. Flags, TOML, `--help` and the reference page all follow from that field.
"""
