"""Writes rows in batches on a thread of its own, so that no request waits for the disk."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import apsw

from shepherd_svc.store.sqlite import transaction

Row = TypeVar("Row")
T = TypeVar("T")

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.1
_RETRY_SECONDS = 2
_MOST_WAITING = 500_000


class BatchWriter(Generic[Row]):
    def __init__(
        self, db: apsw.Connection, write: Callable[[apsw.Connection, list[Row]], None]
    ) -> None:
        self._db = db
        self._write = write
        self._thread = ThreadPoolExecutor(1, "store")
        self._waiting: list[Row] = []
        self._writing: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    def add(self, row: Row) -> None:
        self._waiting.append(row)
        if self._writing is None:
            self._writing = asyncio.create_task(self._write_until_idle())

    async def run(self, job: Callable[[apsw.Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, job, self._db)

    async def close(self) -> None:
        self._closing.set()
        if self._writing:
            await self._writing
        await self.run(apsw.Connection.close)
        self._thread.shutdown()

    async def _write_until_idle(self) -> None:
        pause: float = _BATCH_SECONDS
        while self._waiting:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), pause)
            rows, self._waiting = self._waiting, []
            try:
                await self.run(partial(self._commit, rows))
                pause = _BATCH_SECONDS
            except apsw.Error as error:
                pause = _RETRY_SECONDS
                kept = [] if self._closing.is_set() else rows[-_MOST_WAITING:]
                self._waiting[:0] = kept
                log.error(
                    "Can't write to %s: %s. %d rows wait for the next try, and %d are lost.",
                    *(self._db.filename, error, len(kept), len(rows) - len(kept)),
                )
        self._writing = None

    def _commit(self, rows: list[Row], db: apsw.Connection) -> None:
        with transaction(db):
            self._write(db, rows)
