"""Which key made each object that a provider has stored, so that no other key can use it."""

import asyncio
import time
from collections.abc import Sequence

from msgspec import Struct

from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.store.database import Database, Format, Place, Row
from shepherd_svc.store.writer import BatchWriter
from shepherd_svc.system.errors import StoreError

MIGRATIONS = [
    """
    CREATE TABLE objects (
        id TEXT PRIMARY KEY, key TEXT NOT NULL, provider TEXT NOT NULL, expires REAL
    ) WITHOUT ROWID;
    CREATE INDEX objects_by_expiry ON objects (expires);
    """
]
OBJECTS = Format("objects", MIGRATIONS)
# Providers keep a response for 30 days, and a conversation until it is deleted.
_RESPONSE_LIFETIME = 31 * 86400
_RECENT = 10_000
# Between looks for an object that another process may be about to write down.
_PAUSES = (0.1, 0.1, 0.1, 0.3)


class Owner(Struct, frozen=True):
    key: str
    provider: str


_Row = tuple[str, str, str, float | None]


class Owners:
    def __init__(self, place: Place, *, is_shared: bool = False) -> None:
        self._writer: BatchWriter[_Row] = BatchWriter(place.open(OBJECTS), write_objects)
        self._is_shared = is_shared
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

    async def find(self, object_id: str, *, is_expected: bool) -> Owner | None:
        if owner := self._recent.get(object_id) or self._older.get(object_id):
            return owner
        for pause in _PAUSES if is_expected and self._is_shared else ():
            if owner := await self._stored(object_id):
                return owner
            await asyncio.sleep(pause)
        return await self._stored(object_id)

    async def close(self) -> None:
        await self._writer.close()

    async def _stored(self, object_id: str) -> Owner | None:
        query, name = (
            "SELECT key, provider FROM objects WHERE id = ?1",
            object_id.replace("\0", "?"),
        )
        try:
            rows = await self._writer.run(lambda db: db.execute(query, name))
        except StoreError:
            message = "The gateway can't look up stored objects now. Try again."
            raise ChatError(Fault.OUTAGE, message, status=503) from None
        return Owner(*rows[0]) if rows else None


def write_objects(rows: Sequence[Row], db: Database) -> None:
    with db.transaction():
        db.for_each("INSERT INTO objects VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING", rows)
        db.execute("DELETE FROM objects WHERE expires < ?1", time.time())
