"""The ledger's SQL: calls, their totals by day and month, and the audit log.

Calls are only appended as they come. Every few seconds, and before any reading, those past a mark
are added to the totals. So a report never scans calls, and old calls can be deleted.
"""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import apsw
from msgspec import structs

from shepherd_svc.metering.accounts import Spend
from shepherd_svc.metering.days import DAY, first_day_of_month, first_day_of_next_month
from shepherd_svc.metering.records import CHAINED, REFUSED, TOOL_RUN, UNFAILED, AuditEvent, Entry
from shepherd_svc.store.sqlite import connect, insert_many, opened, transaction
from shepherd_svc.store.writer import BatchWriter

FIGURES = (
    *("calls", "failed", "estimated", "unpriced"),
    *("input", "cached", "reasoning", "output", "cost", "seconds"),
)
MIGRATIONS = [
    """
    CREATE TABLE calls (
        id INTEGER PRIMARY KEY, run INTEGER NOT NULL, time REAL NOT NULL, request_id TEXT,
        key_id TEXT, key TEXT, provider TEXT, model TEXT, outcome TEXT,
        input INTEGER, cached INTEGER, reasoning INTEGER, output INTEGER,
        estimated INTEGER, cost INTEGER, seconds REAL
    );
    CREATE TABLE mark (rolled_up INTEGER NOT NULL);
    INSERT INTO mark VALUES (0);
    -- `day` counts from 1970 in UTC. The grain is a day, a month (under its first day),
    -- or a day of all keys together.
    CREATE TABLE totals (
        grain TEXT, day INTEGER, key TEXT, provider TEXT, model TEXT,
        calls INTEGER, failed INTEGER, estimated INTEGER, unpriced INTEGER,
        input INTEGER, cached INTEGER, reasoning INTEGER, output INTEGER,
        cost INTEGER, seconds REAL,
        PRIMARY KEY (grain, day, key, provider, model)
    ) WITHOUT ROWID;
    -- What budgets are checked against, by the run of a server that spent it.
    CREATE TABLE spending (
        day INTEGER, account TEXT, run INTEGER, cost INTEGER, tokens INTEGER,
        PRIMARY KEY (day, account, run)
    ) WITHOUT ROWID;
    CREATE TABLE audit (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, event TEXT, key TEXT, actor TEXT,
        detail TEXT, request_id TEXT, times INTEGER
    );
    CREATE INDEX audit_by_event ON audit (event, id);
    """
]
_SUMS = ", ".join(f"sum({name})" for name in FIGURES)
_ADD = "ON CONFLICT DO UPDATE SET " + ", ".join(f"{n} = {n} + excluded.{n}" for n in FIGURES)
_MONTH = f"unixepoch(day * {DAY}, 'unixepoch', 'start of month') / {DAY}"
_ROLL_UP = f"""
    CREATE TEMP TABLE fresh AS
        SELECT CAST(time / {DAY} AS INTEGER) AS day, run, key_id, key, provider, model,
            count(*) AS calls, sum(outcome NOT IN {UNFAILED}) AS failed,
            sum(estimated) AS estimated, sum(cost IS NULL) AS unpriced,
            sum(input) AS input, sum(cached) AS cached, sum(reasoning) AS reasoning,
            sum(output) AS output, ifnull(sum(cost), 0) AS cost, sum(seconds) AS seconds
        FROM calls WHERE id > (SELECT rolled_up FROM mark)
        GROUP BY key_id, model, provider, key, run, day;
    INSERT INTO totals SELECT 'day', day, key, provider, model, {", ".join(FIGURES)}
        FROM fresh WHERE true {_ADD};
    INSERT INTO totals SELECT 'month', {_MONTH}, key, provider, model, {", ".join(FIGURES)}
        FROM fresh WHERE true {_ADD};
    INSERT INTO totals SELECT 'all keys', day, '', provider, model, {_SUMS}
        FROM fresh WHERE key != '{CHAINED}' GROUP BY day, provider, model {_ADD};
    INSERT INTO spending SELECT * FROM (
            SELECT day, 'key ' || key_id, run, cost, input + output FROM fresh UNION ALL
            SELECT day, 'provider ' || provider, run, sum(cost), sum(input + output)
            FROM fresh GROUP BY day, provider, run
        ) WHERE true
        ON CONFLICT DO UPDATE SET cost = cost + excluded.cost, tokens = tokens + excluded.tokens;
    DROP TABLE fresh;
    UPDATE mark SET rolled_up = (SELECT max(id) FROM calls);
"""
_ROLL_UP_SECONDS = 5
# They are sorted in memory.
_ROLL_UP_CALLS = 10_000
_DELETED_AT_ONCE = 200_000
_EVENTS_KEPT = 1_000_000


class Ledger:
    """A server's side of the ledger."""

    def __init__(self, path: Path, days_kept: int) -> None:
        self.days_kept = days_kept
        self._run = secrets.randbits(31)
        self._rolled_up_at = time.monotonic()
        self._unrolled = 0
        self._seen_version = None
        self._writer: BatchWriter[Entry | AuditEvent] = BatchWriter(
            lambda: connect(path, MIGRATIONS, wal=True), self._write
        )
        self.add = self._writer.add

    @property
    def is_writable(self) -> bool:
        return not self._writer.failing

    async def others_spending(self, today: int) -> dict[str, Spend] | None:
        """By account, or None if no other process has written since the last time."""
        return await self._writer.run(lambda db: self._read_spending(db, today))

    async def close(self) -> None:
        await self._writer.close()

    def _write(self, db: apsw.Connection, rows: list[Entry | AuditEvent]) -> None:
        calls = [structs.astuple(row) for row in rows if type(row) is Entry]
        insert_many(
            db, "calls", f"(NULL, {self._run}{', ?' * len(Entry.__struct_fields__)})", calls
        )
        if len(calls) < len(rows):
            write_audit(db, [row for row in rows if isinstance(row, AuditEvent)])
        self._unrolled += len(calls)
        now = time.monotonic()
        if now - self._rolled_up_at > _ROLL_UP_SECONDS or self._unrolled > _ROLL_UP_CALLS:
            self._rolled_up_at, self._unrolled = now, 0
            _roll_up(db)
            self._forget_the_old(db)

    def _forget_the_old(self, db: apsw.Connection) -> None:
        cutoff = time.time() - self.days_kept * DAY
        if db.execute("SELECT time < ? FROM calls ORDER BY id LIMIT 1", (cutoff,)).get:
            # The newest call stays, so that ids never start again below the mark.
            db.execute(
                "DELETE FROM calls WHERE time < ? AND id < (SELECT rolled_up FROM mark)"
                " AND id < (SELECT min(id) FROM calls) + ?",
                (cutoff, _DELETED_AT_ONCE),
            )
        db.execute("DELETE FROM spending WHERE day < ?", (time.time() // DAY - 62,))
        db.execute(
            "DELETE FROM audit WHERE event IN (?, ?) AND id < (SELECT max(id) FROM audit) - ?",
            (REFUSED, TOOL_RUN, _EVENTS_KEPT),
        )

    def _read_spending(self, db: apsw.Connection, today: int) -> dict[str, Spend] | None:
        version = db.pragma("data_version")
        if version == self._seen_version:
            return None
        with transaction(db):
            _roll_up(db)
        self._seen_version = version
        rows = db.execute(
            "SELECT account, sum(cost * (day = ?1)), sum(cost), sum(tokens * (day = ?1)),"
            " sum(tokens) FROM spending WHERE day >= ?2 AND run != ?3 GROUP BY account",
            (today, first_day_of_month(today), self._run),
        )
        return {account: Spend(*figures) for account, *figures in rows}


def ledger_at(path: Path) -> AbstractContextManager[apsw.Connection]:
    return opened(path, MIGRATIONS, wal=True)


def write_audit(db: apsw.Connection, events: Sequence[AuditEvent]) -> None:
    """Like events of one batch become one row, so that a flood of refusals can't fill the disk."""
    times = Counter(event.kind for event in events)
    firsts = {event.kind: event for event in reversed(events)}
    rows = [(*firsts[kind], count) for kind, count in times.items()]
    db.executemany("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", rows)


def read_audit(db: apsw.Connection, key: str | None, most: int) -> list[dict[str, Any]]:
    columns = (*AuditEvent._fields, "times")
    query = f"SELECT {', '.join(columns)} FROM audit"
    query += " WHERE key = ifnull(?, key) COLLATE NOCASE ORDER BY id DESC LIMIT ?"
    return [dict(zip(columns, row, strict=True)) for row in db.execute(query, (key, most))][::-1]


def read_totals(
    db: apsw.Connection, by: Sequence[str], first: int, last: int, key: str | None
) -> list[dict[str, Any]]:
    """`by` holds names of columns, never a user's text. Both days are included."""
    with transaction(db):
        _roll_up(db)
    # Each day is read from the coarsest totals that can answer.
    if key is None and "key" not in by:
        spans = [("all keys", first, last)]
    elif "day" in by:
        spans = [("day", first, last)]
    else:
        start = first_day_of_next_month(first - 1)
        end = max(first_day_of_month(last + 1), start)
        spans = [
            ("day", first, min(start - 1, last)),
            ("month", start, end - 1),
            ("day", end, last),
        ]
    whose = f"key != '{CHAINED}'" if key is None else "key = ? COLLATE NOCASE"
    span = f"SELECT * FROM totals WHERE grain = ? AND day BETWEEN ? AND ? AND {whose}"
    groups = ", ".join([_MONTH if name == "month" else name for name in by])
    rows = db.execute(
        f"SELECT {groups}, {_SUMS} FROM ({' UNION ALL '.join([span] * len(spans))})"
        f" GROUP BY {groups} ORDER BY {groups}",
        [value for each in spans for value in (each if key is None else (*each, key))],
    )
    return [dict(zip((*by, *FIGURES), row, strict=True)) for row in rows]


def _roll_up(db: apsw.Connection) -> None:
    if db.execute("SELECT (SELECT max(id) FROM calls) > rolled_up FROM mark").get:
        db.execute(_ROLL_UP)
