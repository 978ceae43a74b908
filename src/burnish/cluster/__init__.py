"""This package runs learners, samplers and environment workers as processes on Ray. No lower package knows of it."""
