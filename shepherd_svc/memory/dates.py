"""Finds the day, month or year that a query names."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from msgspec import Struct

_MONTHS = "january february march april may june july august september october november december"
_NAMES = _MONTHS.split()
_DAY = r"(\d{1,2})(?:st|nd|rd|th)?\b"
_SPELT = re.compile(
    rf"(?:\b{_DAY}(?: of)? )?\b({'|'.join(_NAMES)})\b(?: {_DAY})?(?:,? ?(\d{{4}})\b)?", re.I | re.A
)
_ISO = re.compile(r"(?<![\w.-])((?:19|20)\d\d)(?:-(\d\d)(?:-(\d\d))?)?\b")
# People speak of a thing for a while after it, and plan it a little before.
_AFTER, _BEFORE = timedelta(8), timedelta(4)


class Period(Struct, frozen=True):
    year: int | None
    month: int | None = None
    day: int | None = None

    def span(self, year: int) -> tuple[datetime, datetime] | None:
        """`year` stands in if it has none."""
        with suppress(ValueError, OverflowError):
            start = datetime(self.year or year, self.month or 1, self.day or 1)
            later = start + timedelta(1 if self.day else 32 if self.month else 370)
            if 1900 < start.year < 9000:
                return start, later if self.day else later.replace(day=1)
        return None

    def nearness(self, moment: datetime) -> float:
        """From 0 to 1."""
        if (span := self.span(moment.year)) is None:
            return 0
        start, end = span
        if moment < start:
            return 0.3 if moment >= start - _BEFORE else 0
        return 1 if moment < end else 0.6 if moment < end + _AFTER else 0


def period_in(query: str) -> tuple[Period | None, str]:
    """Also gives the words that named it."""
    for found in _SPELT.finditer(query):
        before, name, after, year = found.groups()
        # "may" and "march" are verbs too.
        if (
            before
            or after
            or year
            or name.lower() not in ("may", "march")
            or (name.istitle() and found.start())
        ):
            day = int(before or after or 0) or None
            return Period(
                int(year) if year else None, _NAMES.index(name.casefold()) + 1, day
            ), found[0]
    if iso := _ISO.search(query):
        return Period(*(int(part) if part else None for part in iso.groups())), iso[0]
    return None, ""
