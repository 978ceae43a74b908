"""The one training loop, in loop.py, and all that surrounds it for any kind of run. run.py is what calls it."""
