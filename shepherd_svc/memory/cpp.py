"""Copies in the rows of the C++ Shepherd's tables, which are only ever read."""

from datetime import datetime
from itertools import groupby

import apsw

from shepherd_svc.memory import facts
from shepherd_svc.memory.entries import Entry, add, mark, rows_of, set_mark, shelf_of
from shepherd_svc.store.sqlite import transaction

SOURCE = "C++ Shepherd"
_BATCH = 2000


def cpp_owner(user: str) -> str:
    return f"cpp:{user}"


def copy_new_rows(db: apsw.Connection) -> None:
    """Each is copied once, so what has been forgotten here does not come back."""
    for table in ("conversations", "context"):  # the earlier layout's name, and the later's
        if columns := _columns(db, table):
            _copy_exchanges(db, table, _user(columns))
    if columns := _columns(db, "facts"):
        _copy_facts(db, _user(columns))


def _copy_exchanges(db: apsw.Connection, table: str, user: str) -> None:
    # As bytes: it cut texts in the middle of characters.
    query = (
        f"SELECT {user}, id, CAST(user_message AS BLOB), CAST(assistant_response AS BLOB),"
        f" timestamp FROM {table} WHERE id > ? ORDER BY id LIMIT {_BATCH}"
    )
    while rows := list(db.execute(query, (mark(db, table) or 0,))):
        with transaction(db):
            for name, own in groupby(rows, lambda row: row[0]):
                entries = [
                    Entry(
                        f"{table}-{number}{letter}",
                        f"{table}-{number}",
                        speaker,
                        _text(text),
                        _time(at),
                        SOURCE,
                    )
                    for _, number, question, answer, at in own
                    for letter, speaker, text in (
                        ("q", "user", question),
                        ("a", "assistant", answer),
                    )
                ]
                add(db, shelf_of(db, cpp_owner(name), "archive"), rows_of(entries, "archive"))
            set_mark(db, table, rows[-1][1])


def _copy_facts(db: apsw.Connection, user: str) -> None:
    columns = f"{user}, CAST(key AS BLOB), CAST(value AS BLOB), updated_at"
    query = f"SELECT {columns} FROM facts WHERE updated_at > ? ORDER BY updated_at"
    newest = mark(db, "facts")
    if rows := list(db.execute(query, (-1 if newest is None else newest,))):
        with transaction(db):
            for name, key, value, at in rows:
                facts.put(
                    db, cpp_owner(name), facts.fact(_text(key), _text(value), _time(at), SOURCE)
                )
            set_mark(db, "facts", rows[-1][3])


def _columns(db: apsw.Connection, table: str) -> list[str]:
    return [name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", (table,))]


def _user(columns: list[str]) -> str:
    return "user_id" if "user_id" in columns else "'local'"


def _text(content: bytes | None) -> str:
    return (content or b"").decode(errors="replace")


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
