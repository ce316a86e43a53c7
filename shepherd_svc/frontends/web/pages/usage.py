"""Spend, tokens, latency and errors, against budgets, and how each provider is doing."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from math import inf
from operator import attrgetter
from typing import Any

from msgspec import Struct

from shepherd_svc.commands.apikeys import Keys
from shepherd_svc.commands.usage import usage
from shepherd_svc.config.limits import Limits
from shepherd_svc.frontends.web.rendering import count, duration, money
from shepherd_svc.frontends.web.visit import View, Visit
from shepherd_svc.metering.records import UNFAILED

Row = dict[str, Any]

SPANS = (7, 30, 90)
_MOST_ROWS = 12


class Chart(Struct):
    title: str
    total: str
    top: str
    # For each day: its date, its height out of 100, and its value in words.
    bars: list[tuple[str, float, str]]
    # The height of a daily budget.
    budget: float | None = None


class Budget(Struct):
    owner: str
    words: str
    share: float


def page(visit: Visit) -> View:
    home, key = visit.parts.home, visit.text("key") or None
    span = days if (days := visit.number("days")) in SPANS else SPANS[1]

    def rows(by: str) -> list[Row]:
        return sorted(usage(home, [by], f"{span}d", None, key)[0], key=_weight, reverse=True)

    by_day, total = usage(home, ["day"], f"{span}d", None, key)
    limits = {x.name: x.limits for x in Keys(home, visit.parts.config.settings.apikey_store).all()}
    today = datetime.now(UTC).date()
    dates = [(today - timedelta(back)).isoformat() for back in reversed(range(span))]
    charts = _charts(dates, {row["day"]: row for row in by_day}, total, limits.get(key or ""))
    shown = {"key": rows("key"), "model": rows("model")}
    values = {"days": span, "spans": SPANS, "key": key, "total": total, "charts": charts}
    tables = {by: (found[:_MOST_ROWS], len(found)) for by, found in shown.items()}
    budgets = _budgets(visit, "key", {x: limits[x] for x in limits if key in (None, x)})
    if not key:
        providers = visit.parts.gateway.router.providers
        budgets += _budgets(visit, "provider", {x: each.limits for x, each in providers.items()})
    budgets = sorted(budgets, key=lambda each: each.share, reverse=True)[:_MOST_ROWS]
    return View("usage", values | {"tables": tables, "budgets": budgets, "health": _health(visit)})


def _spend(row: Row) -> float:
    return float(row["known_cost_usd"] or 0)


def _tokens(row: Row) -> float:
    return float(row["input_tokens"] + row["output_tokens"])


def _weight(row: Row) -> tuple[float, float]:
    return _spend(row), _tokens(row)


def _charts(
    dates: list[str], rows: dict[str, Row], total: Row, limits: Limits | None
) -> list[Chart]:
    def chart(
        title: str, figure: Callable[[Row], float], words: Callable[[float], str], most: float = inf
    ) -> Chart:
        figures = [figure(rows[date]) if date in rows else 0 for date in dates]
        top = max(*figures, 0 if most == inf else most)
        bars = [(x, 100 * y / (top or 1), words(y)) for x, y in zip(dates, figures, strict=True)]
        budget = None if most == inf else 100 * most / (top or 1)
        return Chart(title, words(figure(total)), words(top), bars, budget)

    limits = limits or Limits()
    return [
        chart("Spend", _spend, money, limits.usd_per_day),
        chart("Tokens", _tokens, count, limits.tokens_per_day),
        chart("Mean latency", lambda row: row["mean_latency_ms"] / 1000, duration),
        chart("Errors", lambda row: row["failed_calls"], count),
    ]


def _budgets(visit: Visit, by: str, limits: dict[str, Limits]) -> list[Budget]:
    found = []
    for period, since in (("day", "today"), ("month", f"{datetime.now(UTC):%Y-%m}")):
        kinds = attrgetter(f"usd_per_{period}", f"tokens_per_{period}")
        if all(min(kinds(own)) == inf for own in limits.values()):
            continue
        spent = {row[by]: row for row in usage(visit.parts.home, [by], since, None, None)[0]}
        for name, own in limits.items():
            for unit, figure, words in (("usd", _spend, money), ("tokens", _tokens, count)):
                if (most := getattr(own, f"{unit}_per_{period}")) < inf:
                    used = figure(spent[name]) if name in spent else 0
                    said = (
                        f"{words(used)} of {words(most)}{' tokens' * (unit == 'tokens')} a {period}"
                    )
                    found.append(Budget(name, said, used / most if most else 1))
    return found


def _health(visit: Visit) -> list[Row]:
    gateway, rows = visit.parts.gateway, []
    today = {
        row["provider"]: row
        for row in usage(visit.parts.home, ["provider"], "today", None, None)[0]
    }
    for name, connected in gateway.router.providers.items():
        last = gateway.meter.metrics.latest.get(name)
        state = "not called yet" if last is None else "answering"
        if not connected.backend.is_ready:
            state = "not ready"
        elif last and last.outcome not in UNFAILED:
            state = f"failed: {last.outcome.replace('_', ' ')}"
        rows.append(
            {"name": name, "state": state, "last": last and last.time, "today": today.get(name)}
        )
    return rows
