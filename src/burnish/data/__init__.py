"""This package reads rows from files and data sets, turns them into tasks, and orders the tasks for training."""
