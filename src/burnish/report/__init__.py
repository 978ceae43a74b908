"""What a run tells its user: the terminal display, trackers, and findings about its metrics."""
