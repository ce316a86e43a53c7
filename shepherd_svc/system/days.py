"""Days as the ledger and the budgets number them: in UTC, from 1970."""

from datetime import date, timedelta

DAY = 86400
_EPOCH = date(1970, 1, 1)


def date_of(day: int) -> date:
    return _EPOCH + timedelta(day)


def day_of(when: date) -> int:
    return (when - _EPOCH).days


def first_day_of_month(day: int) -> int:
    return day - date_of(day).day + 1


def first_day_of_next_month(day: int) -> int:
    return first_day_of_month(first_day_of_month(day) + 31)
