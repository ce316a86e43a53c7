"""Keeps the database within `max_db_size`."""

import logging

import apsw

from shepherd_svc.config.values import Size
from shepherd_svc.memory.entries import delete, mark
from shepherd_svc.store.sqlite import transaction

log = logging.getLogger(__name__)

_MOST_HEADROOM = 2 * 1024 * 1024
_MOST_AT_ONCE = 200
# One key that fills the database must not cost the others their archives.
_LARGEST_OWNERS_ARCHIVE = """
    SELECT id, entries FROM memory_shelves own WHERE kind = 'archive' AND entries
    ORDER BY (SELECT sum(bytes + entries * 200) FROM memory_shelves WHERE owner = own.owner) DESC
    LIMIT 1
"""


def used_bytes(db: apsw.Connection) -> int:
    pages: int = db.pragma("page_count") - db.pragma("freelist_count")
    return max(pages * int(db.pragma("page_size")) - (mark(db, "foreign bytes") or 0), 0)


def keep_within(db: apsw.Connection, cap: Size) -> None:
    if used_bytes(db) <= cap:
        return
    removed, goal = 0, cap - min(cap // 10, _MOST_HEADROOM)
    while used_bytes(db) > goal and (largest := db.execute(_LARGEST_OWNERS_ARCHIVE).get):
        shelf, entries = largest
        oldest = "SELECT id FROM memory_entries WHERE shelf = ? ORDER BY at, id LIMIT ?"
        with transaction(db):
            count = min(entries // 20 + 1, _MOST_AT_ONCE)
            removed += delete(db, [entry for (entry,) in db.execute(oldest, (shelf, count))])
    db.execute("PRAGMA incremental_vacuum").fetchall()
    if removed:
        log.warning(
            "Memory is at max_db_size (%s). Its %d oldest messages were removed.", cap, removed
        )
