"""Reading tasks as a run does."""

from burnish.config.layers import keyword_layer
from burnish.kinds import validate
from burnish.language.inputs import load_inputs
from tests.support.scripted import in_turn


def inputs(source, **settings):
    layer = keyword_layer({"model": "unused", "tasks": source, "reward": in_turn(1)} | settings)
    return load_inputs(validate(layer), training=True)


def read(source, **settings):
    return [row.task for row in inputs(source, **settings).train[0]]


class Noted(dict):
    notes: dict


def surveyed(reward, rows):
    """Return the rows as the tasks of one source, with the notes that the reward takes on them."""
    tasks, notes = list(map(Noted, rows)), reward.survey(iter(rows))
    for task in tasks:
        task.notes = notes
    return tasks
