"""sessions.db: each session's messages, written as they happen."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import apsw
from msgspec import Struct, json

from shepherd_svc.agent.claims import Claim
from shepherd_svc.agent.history import History
from shepherd_svc.chat.messages import (
    Content,
    Message,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)
from shepherd_svc.store.sqlite import connect, explained, opened, transaction
from shepherd_svc.store.worker import Worker
from shepherd_svc.system.errors import SetupError

_MIGRATIONS = [
    """
    CREATE TABLE sessions (
        id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE COLLATE NOCASE,
        folder BLOB NOT NULL, model TEXT NOT NULL DEFAULT '',
        -- The model is shown the messages after this one.
        context_after INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, session INTEGER NOT NULL, time REAL NOT NULL,
        body BLOB NOT NULL
    );
    CREATE INDEX messages_by_session ON messages (session, id);
    """
]
_LONGEST_NAME = 100


class _StoredResult(Struct, tag="tool_result"):
    call_id: str
    content: list[Content]
    is_error: bool = False


class _Stored(Struct):
    role: Role
    parts: list[Content | Reasoning | ToolCall | _StoredResult]


def decoded(body: bytes) -> Message:
    stored = json.decode(body, type=_Stored)
    parts = [
        ToolResult(part.call_id, part.content, part.is_error)
        if isinstance(part, _StoredResult)
        else part
        for part in stored.parts
    ]
    return Message(stored.role, parts)


class SessionLog(History):
    """One open session. No other process can open it meanwhile."""

    def __init__(self, path: Path, name: str | None, folder: Path) -> None:
        name = (
            _checked(name)
            if name is not None
            else f"{time.strftime('%m%d')}-{secrets.token_hex(3)}"
        )
        db = connect(path, _MIGRATIONS, wal=True)
        with explained(path), transaction(db):
            self._id, self.name, self.model, after = db.execute(
                "INSERT INTO sessions (name, folder) VALUES (?, ?) ON CONFLICT DO UPDATE"
                " SET folder = excluded.folder RETURNING id, name, model, context_after",
                (name, bytes(folder)),
            ).get
            self._claim = Claim(path, self._id, self.name)
            query = "SELECT body FROM messages WHERE session = ? AND id > ? ORDER BY id"
            super().__init__(decoded(body) for (body,) in db.execute(query, (self._id, after)))
        self._worker = Worker(db)

    async def add(self, message: Message) -> None:
        row = (self._id, time.time(), json.encode(message))
        statement = "INSERT INTO messages VALUES (NULL, ?, ?, ?)"
        await self._write(statement, row, lambda: self._append(message))

    async def retract(self) -> None:
        newest = "SELECT max(id) FROM messages WHERE session = ?"
        await self._write(f"DELETE FROM messages WHERE id = ({newest})", (self._id,), self._pop)

    async def clear(self) -> None:
        newest = "SELECT ifnull(max(id), 0) FROM messages WHERE session = ?1"
        statement = f"UPDATE sessions SET context_after = ({newest}) WHERE id = ?1"
        await self._write(statement, (self._id,), lambda: History.__init__(self))

    async def note_model(self, model: str) -> None:
        if model != self.model:
            statement = "UPDATE sessions SET model = ? WHERE id = ?"
            await self._write(statement, (model, self._id), lambda: setattr(self, "model", model))

    async def close(self) -> None:
        unused = "NOT EXISTS (SELECT * FROM messages WHERE session = ?1)"
        try:
            await self._write(f"DELETE FROM sessions WHERE id = ?1 AND {unused}", (self._id,), bool)
        finally:
            await self._worker.close()
            self._claim.close()

    async def _write(
        self, statement: str, values: tuple[Any, ...], then: Callable[[], object]
    ) -> None:
        """What is in memory follows what is on disk, even if the turn is cancelled meanwhile."""
        writing = self._worker.run(lambda db: db.execute(statement, values).fetchall())
        try:
            await asyncio.shield(writing)
        except asyncio.CancelledError:
            await writing
            then()
            raise
        then()


def sessions_at(path: Path) -> AbstractContextManager[apsw.Connection]:
    return opened(path, _MIGRATIONS, wal=True)


def id_of(db: apsw.Connection, name: str) -> int | None:
    session: int | None = db.execute("SELECT id FROM sessions WHERE name = ?", (name,)).get
    return session


class Listed(Struct):
    id: int
    name: str
    folder: bytes
    model: str
    messages: int
    updated: float
    opening: bytes

    @property
    def first_words(self) -> str:
        return " ".join(part.text for part in decoded(self.opening).parts if type(part) is Text)


def listed(db: apsw.Connection) -> list[Listed]:
    """The one that was used last comes first."""
    rows = db.execute(
        """
        SELECT sessions.id, name, folder, model, count, last.time, first.body
        FROM (SELECT session, count(*) count, min(id) low, max(id) high FROM messages GROUP BY 1) s
        JOIN sessions ON sessions.id = s.session
        JOIN messages first ON first.id = low JOIN messages last ON last.id = high
        ORDER BY high DESC
        """
    )
    return [Listed(*row) for row in rows]


def latest_in(db: apsw.Connection, folder: Path) -> str | None:
    name: str | None = db.execute(
        "SELECT name FROM (SELECT name, (SELECT max(id) FROM messages WHERE session = sessions.id)"
        " AS last FROM sessions WHERE folder = ?) WHERE last ORDER BY last DESC LIMIT 1",
        (bytes(folder),),
    ).get
    return name


def transcript(db: apsw.Connection, session: int) -> Iterator[Message]:
    query = "SELECT body FROM messages WHERE session = ? ORDER BY id"
    return (decoded(body) for (body,) in db.execute(query, (session,)))


def remove(db: apsw.Connection, session: int) -> None:
    db.pragma("secure_delete", True)
    with transaction(db):
        db.execute("DELETE FROM messages WHERE session = ?", (session,))
        db.execute("DELETE FROM sessions WHERE id = ?", (session,))


def _checked(name: str) -> str:
    name = name.strip()
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or name.startswith("-"):
        raise SetupError(
            f"A session's name is 1 to {_LONGEST_NAME} characters, not starting with -."
        )
    return name
