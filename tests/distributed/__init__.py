"""Tests on Ray: clusters, ranks and two nodes."""
