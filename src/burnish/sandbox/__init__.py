"""This package runs untrusted Python, for the `code` reward and the `python` tool."""
