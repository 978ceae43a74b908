"""Tests of whole runs, the command line, servers and the manual."""
