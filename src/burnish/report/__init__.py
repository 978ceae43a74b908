"""This package reports on a run to its user: the terminal display, trackers, and findings about its metrics."""
