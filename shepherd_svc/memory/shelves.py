"""One owner's memory, on an open database. These calls block; see memory.py."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import get_args

import apsw
from msgspec import Struct

from shepherd_svc.config.values import Size
from shepherd_svc.memory import facts
from shepherd_svc.memory.cap import keep_within
from shepherd_svc.memory.entries import (
    COLUMNS,
    VISIBLE,
    Entry,
    Kind,
    add,
    delete,
    marks,
    rows_of,
    shelf_of,
    shelves_of,
)
from shepherd_svc.memory.erasing import empty_journal, erase
from shepherd_svc.memory.search import Hit, search
from shepherd_svc.store.sqlite import transaction
from shepherd_svc.system.errors import SetupError

_MOST_FACTS = 10_000


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


class Shelves(Struct, frozen=True):
    db: apsw.Connection
    # The first is written to. The others are the same owner's names in the C++ Shepherd.
    owners: Sequence[str]
    cap: Size

    def archive(self, entries: Sequence[Entry], *, dormant: bool = False) -> None:
        """A dormant entry is found by a search, but never recalled unasked."""
        rows = rows_of(entries, "archive")
        with transaction(self.db):
            add(self.db, shelf_of(self.db, self.owners[0], "archive"), rows, dormant=dormant)
        keep_within(self.db, self.cap)

    def wake(self, conversation: str, ids: Sequence[str]) -> None:
        chosen = f"{self._on('archive')} AND name = ? AND conversation = ?"
        with transaction(self.db):
            statement = f"UPDATE memory_entries SET dormant = 0 WHERE {chosen}"
            self.db.executemany(statement, [(name, conversation) for name in ids])

    def search(self, kind: Kind, text: str, limit: int, without_dormant: bool = False) -> list[Hit]:
        return search(self.db, self.owners, kind, text, limit, without_dormant)

    def named(self, name: str, conversation: str | None = None) -> dict[int, Entry]:
        """By entry number. An imported id can recur in several conversations."""
        number = int(name) if name.isascii() and name.isdigit() and len(name) < 19 else name
        where = "name IN (?, ?) AND conversation = ifnull(?, conversation)"
        return self._select("archive", where, (name, number, conversation))

    def text_of(self, kind: Kind, entry: Entry) -> str | None:
        """What is stored under its id, even by an import that has not finished."""
        text: str | None = self.db.execute(
            "SELECT text FROM memory_shelves s CROSS JOIN memory_entries ON shelf = s.id"
            f" WHERE owner IN ({marks(self.owners)}) AND kind = ? AND name = ? AND conversation = ?"
            " LIMIT 1",
            (*self.owners, kind, entry.id, entry.conversation),
        ).get
        return text

    def around(self, number: int, reach: int) -> list[Entry]:
        place = "SELECT shelf, conversation, position FROM memory_entries WHERE id = ?"
        shelf, conversation, position = self.db.execute(place, (number,)).get
        where = "shelf = ? AND conversation = ? AND position BETWEEN ? AND ?"
        values = (shelf, conversation, position - reach, position + reach)
        return list(self._select("archive", f"{where} ORDER BY position", values).values())

    def in_conversation(self, conversation: str, *, imported_too: bool = True) -> list[int]:
        query = f"SELECT id FROM memory_entries WHERE {self._on('archive')} AND conversation = ?"
        query += "" if imported_too else " AND NOT imported"
        return [number for (number,) in self.db.execute(query, (conversation,))]

    def numbers(self) -> list[int]:
        return [number for kind in get_args(Kind) for number, _ in self.everything(kind)]

    def everything(self, kind: Kind) -> Iterator[tuple[int, Entry]]:
        """In the order in which it came, which keeps that of each conversation."""
        query = f"SELECT id, {COLUMNS} FROM memory_entries WHERE +{self._on(kind)} ORDER BY id"
        return ((number, Entry(*columns)) for number, *columns in self.db.execute(query))

    def facts_named(self, key: str) -> dict[int, Entry]:
        return facts.find(self.db, self.owners, key)

    def set_fact(self, key: str, value: str, source: str) -> Entry | None:
        """Returns the fact that it replaces."""
        with transaction(self.db):
            before = self.facts_named(key)
            if not before and self.count("facts") >= _MOST_FACTS:
                raise SetupError(
                    f"There are {_MOST_FACTS:,} facts, which is the limit. Clear some."
                )
            delete(self.db, list(before))
            facts.put(self.db, self.owners[0], facts.fact(key, value, now(), source))
        keep_within(self.db, self.cap)
        return next(iter(before.values()), None)

    def forget(self, numbers: Sequence[int], progress: Callable[[int], object] = int) -> int:
        erase(self.db, numbers, progress)
        empty_journal(self.db)
        return len(numbers)

    def count(self, kind: Kind) -> int:
        return int(
            self.db.execute(f"SELECT count(*) FROM memory_entries WHERE {self._on(kind)}").get
        )

    def _select(
        self, kind: Kind, where: str, values: tuple[str | int | None, ...]
    ) -> dict[int, Entry]:
        query = f"SELECT id, {COLUMNS} FROM memory_entries WHERE {self._on(kind)} AND {where}"
        return {number: Entry(*columns) for number, *columns in self.db.execute(query, values)}

    def _on(self, kind: Kind) -> str:
        shelves = ", ".join(map(str, shelves_of(self.db, self.owners, kind)))
        return f"shelf IN ({shelves}) AND {VISIBLE}"
