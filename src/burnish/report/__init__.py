"""This package reports on a run to its user: the terminal display, trackers, and the judge of its health."""
