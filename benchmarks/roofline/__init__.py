"""Traces a full-size job on the strict CUDA device, and gives its counts and its floors on an H100."""
