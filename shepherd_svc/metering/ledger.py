"""A server's side of the ledger: what it has to enter, and what others have spent."""

import secrets
import time
from itertools import count
from pathlib import Path

from shepherd_svc.metering import tables
from shepherd_svc.metering.accounts import Spend
from shepherd_svc.metering.outbox import Batch, Outbox
from shepherd_svc.metering.records import AuditEvent, Entry
from shepherd_svc.store.database import Database, Place
from shepherd_svc.store.writer import BatchWriter

_ROLL_UP_SECONDS = 5
# SQLite sorts them in memory.
_ROLL_UP_CALLS = 10_000


class Ledger:
    def __init__(self, place: Place, unsent: Path, days_kept: int) -> None:
        """`unsent` is a folder for what a remote place can't take yet."""
        self.days_kept = days_kept
        self.run = secrets.randbits(47)
        self._numbers = count(1)
        self._rolled_up_at = time.monotonic()
        self._unrolled = 0
        self._seen: tuple[int, ...] | None = None
        self._outbox = Outbox(unsent, self._write) if place.is_remote else None
        self._writer: BatchWriter[Entry | AuditEvent] = BatchWriter(
            place.open(tables.LEDGER), self._send
        )
        self.add = self._writer.add

    @property
    def is_writable(self) -> bool:
        return not self._writer.failing

    async def others_spending(self, today: int) -> dict[str, Spend] | None:
        """By account, or None if no other process has written since the last time."""
        return await self._writer.run(lambda db: self._read_spending(db, today))

    async def send_backlog(self) -> None:
        if self._outbox and self._outbox.has_backlog:
            await self._writer.run(self._outbox.send)

    async def close(self) -> None:
        await self._writer.close()

    def _send(self, rows: list[Entry | AuditEvent], db: Database) -> None:
        calls = [row for row in rows if type(row) is Entry]
        events = [x for x in rows if isinstance(x, AuditEvent)] if len(calls) < len(rows) else []
        batch = Batch(self.run, next(self._numbers), calls, events)
        if self._outbox:
            return self._outbox.send(db, batch)
        with db.transaction():
            return self._write(db, batch)

    def _write(self, db: Database, batch: Batch) -> None:
        tables.write_calls(db, batch.run, batch.calls)
        tables.write_audit(db, batch.events)
        self._unrolled += len(batch.calls)
        now = time.monotonic()
        is_due = now - self._rolled_up_at > _ROLL_UP_SECONDS or self._unrolled > _ROLL_UP_CALLS
        if is_due or batch.run != self.run:
            self._rolled_up_at, self._unrolled = now, 0
            tables.roll_up(db)
            tables.forget_the_old(db, self.days_kept)

    def _read_spending(self, db: Database, today: int) -> dict[str, Spend] | None:
        if (mark := db.fingerprint("calls")) == self._seen:
            return None
        with db.transaction():
            tables.roll_up(db)
        self._seen = mark
        return tables.others_spending(db, self.run, today)
