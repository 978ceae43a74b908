"""Processes on Ray. Nothing below this package knows that it exists."""
