"""Which key made each object that a provider has stored, so that no other key can use it."""

import time
from pathlib import Path

import apsw
from msgspec import Struct

from shepherd_svc.store.sqlite import connect
from shepherd_svc.store.writer import BatchWriter

MIGRATIONS = [
    """
    CREATE TABLE objects (
        id TEXT PRIMARY KEY, key TEXT NOT NULL, provider TEXT NOT NULL, expires REAL
    ) WITHOUT ROWID;
    CREATE INDEX objects_by_expiry ON objects (expires);
    """
]
# Providers keep a response for 30 days, and a conversation until it is deleted.
_RESPONSE_LIFETIME = 31 * 86400
_RECENT = 10_000


class Owner(Struct, frozen=True):
    key: str
    provider: str


_Row = tuple[str, str, str, float | None]


class Owners:
    def __init__(self, path: Path) -> None:
        self._writer: BatchWriter[_Row] = BatchWriter(
            lambda: connect(path, MIGRATIONS, wal=True), _write
        )
        # Answers for what has not reached the disk yet.
        self._recent: dict[str, Owner] = {}
        self._older: dict[str, Owner] = {}

    def record(self, object_id: str, owner: Owner, *, lasting: bool = False) -> None:
        if object_id in self._recent:
            return
        if len(self._recent) >= _RECENT:
            self._older, self._recent = self._recent, {}
        self._recent[object_id] = owner
        expires = None if lasting else time.time() + _RESPONSE_LIFETIME
        self._writer.add((object_id, owner.key, owner.provider, expires))

    async def find(self, object_id: str) -> Owner | None:
        if owner := self._recent.get(object_id) or self._older.get(object_id):
            return owner
        query = "SELECT key, provider FROM objects WHERE id = ?"
        row = await self._writer.run(lambda db: db.execute(query, (object_id,)).fetchone())
        return Owner(*row) if row else None

    async def close(self) -> None:
        await self._writer.close()


def _write(db: apsw.Connection, rows: list[_Row]) -> None:
    db.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?)", rows)
    db.execute("DELETE FROM objects WHERE expires < ?", (time.time(),))
