"""A database connection on a thread of its own, so that the event loop never waits for a disk."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import apsw

from shepherd_svc.store.sqlite import explained

T = TypeVar("T")


class Worker:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        self._path = Path(db.filename)
        self._thread = ThreadPoolExecutor(1, "store")

    def run(self, job: Callable[[apsw.Connection], T]) -> asyncio.Future[T]:
        """Jobs run in the order in which they were given."""
        return asyncio.get_running_loop().run_in_executor(self._thread, self._explained, job)

    async def close(self) -> None:
        await self.run(apsw.Connection.close)
        self._thread.shutdown()

    def _explained(self, job: Callable[[apsw.Connection], T]) -> T:
        with explained(self._path):
            return job(self._db)
