"""This package has what a run needs from the operating system: threads, signals, child processes and HTTP requests."""
