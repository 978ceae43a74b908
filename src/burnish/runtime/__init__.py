"""Threads, signals, child processes and HTTP requests: what a run needs from the operating system."""
