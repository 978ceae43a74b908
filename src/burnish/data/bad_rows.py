"""This module collects unusable rows. They stop a run before it starts, unless data.skip_bad_rows leaves them out."""

import logging
import re
from collections import Counter

from burnish.core.errors import BadTask, BurnishError, UnwantedRow

log = logging.getLogger("burnish")
MOST_COUNTED = 1000  # Counting stops here if the run will be refused anyway.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'?|"[^"]*"?|\[.*|\{.*|\s*\(.*|\d+""")


class Doubtful(BadTask):
    """A Doubtful line of a table may or may not be a task. `row` is what runs of format 1 took it for, if anything."""

    def __init__(self, message: str, row: object = None) -> None:
        super().__init__(message)
        self.row = row


class BadRows:
    """A BadRows counts one source's unusable rows by cause, and then refuses them or warns that they are left out."""

    def __init__(self, source: str, skip: bool | None = None, can_skip: bool = True) -> None:
        self._source, self._skip, self._can_skip = source, bool(skip), can_skip
        self.causes: Counter[str] = Counter()
        self._places: dict[str, str] = {}  # This maps each cause to its first row.
        self._first, self._faults = "", 0  # Rows that the data itself marks as unwanted are not faults.

    def add(self, place: str, error: BurnishError, usable: int) -> None:
        """Count an unusable row. `usable` is the number of good rows before it."""
        cause = _PARTICULARS.sub("", re.split(r"\.(?: |$)|; ", str(error))[0]).strip(" ,:")
        cause = " ".join(cause.split())[:100]
        self.causes[cause] += 1
        self._places.setdefault(cause, place)
        if not isinstance(error, UnwantedRow):
            self._first, self._faults = self._first or f"{place}: {error}", self._faults + 1
            if self._faults == MOST_COUNTED and not self._skip:
                self._refuse(f"At least {MOST_COUNTED:,} rows", usable)

    def settle(self, usable: int) -> None:
        """Raise an error or warn of the rows that were left out, once every row has been seen."""
        total = usable + self.causes.total()
        if self._faults and not (self._skip and usable):
            self._refuse(f"{self._faults:,} of {total:,} rows", usable)
        if self.causes:
            commonest = self.causes.most_common(8)
            counts = "; ".join(f"{count:,} as {cause} (first {self._places[cause]})" for cause, count in commonest)
            if not usable:
                raise BurnishError(f"Every row of {self._source} is left out: {counts}. Give it others.")
            log.warning("%d of the %d rows of %s are left out: %s.", total - usable, total, self._source, counts)

    def _refuse(self, how_many: str, usable: int) -> None:
        """Raise the first fault. If no row is usable, the settings are at fault, and skipping is not suggested."""
        offer = " To leave them out, set data.skip_bad_rows = true." if self._can_skip else ""
        raise BurnishError(self._first + (f" {how_many} cannot be used.{offer}" if usable else "")) from None
