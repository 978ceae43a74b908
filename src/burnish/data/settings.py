"""This module holds the `data` section of the settings."""

from pydantic import Field

from burnish.core.settings import Settings


class DataSettings(Settings):
    """These settings say how a row becomes a task."""

    columns: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    """The column that holds each field, such as prompt or answer. A dot reaches into an object, and "" means none."""
    system: str | None = Field(default=None, min_length=1)
    """A system prompt, for the rows that have none of their own."""
    template: str | None = Field(default=None, min_length=1)
    """The user's message, with {prompt} or {COLUMN} wherever a row's text goes."""
    skip_bad_rows: bool | None = None
    """Leave out the rows that cannot be used, and count them by cause. Otherwise they stop the run before it starts."""
