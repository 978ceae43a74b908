"""Tests of one package's parts."""
