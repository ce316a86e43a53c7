"""Removes entries so that nothing of them is left in the file, its index or its journal."""

from collections.abc import Callable, Sequence

import apsw

from shepherd_svc.memory.entries import delete
from shepherd_svc.store.sqlite import transaction

# Few enough that no other writer waits long.
_AT_ONCE, _IN_BULK_AT_ONCE, _PAGES_AT_ONCE = 200, 2000, 500
_BULK = 5000
_INDEX_COMMAND = "INSERT INTO memory_index (memory_index, rank) VALUES (?, ?)"


def erase(db: apsw.Connection, ids: Sequence[int], progress: Callable[[int], object] = int) -> None:
    """For many, it is quicker to note them in the index and then write that anew."""
    in_bulk = len(ids) > _BULK
    step = _IN_BULK_AT_ONCE if in_bulk else _AT_ONCE
    for start in range(0, len(ids), step):
        with transaction(db):
            db.execute(_INDEX_COMMAND, ("secure-delete", int(not in_bulk)))
            delete(db, ids[start : start + step])
            db.execute(_INDEX_COMMAND, ("secure-delete", 1))
        progress(start)
    while in_bulk:
        before = db.total_changes()
        with transaction(db):
            db.execute(_INDEX_COMMAND, ("merge", -_PAGES_AT_ONCE))
        in_bulk = db.total_changes() - before > 1
    while db.pragma("auto_vacuum") and db.pragma("freelist_count"):
        db.execute(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})").fetchall()


def empty_journal(db: apsw.Connection) -> None:
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
