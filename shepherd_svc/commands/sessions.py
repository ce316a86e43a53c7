"""`shepherd session`: lists, prints and removes stored sessions."""

import os
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from typing import Any

import apsw

from shepherd_svc.agent import log
from shepherd_svc.chat.messages import Message
from shepherd_svc.commands.home import Home
from shepherd_svc.commands.memory import shelves_at
from shepherd_svc.system.errors import SetupError, unknown

_WORDS_SHOWN = 50


def sessions(home: Home) -> list[dict[str, Any]]:
    with log.sessions_at(home.sessions) as db:
        return [
            {
                "name": each.name,
                "updated": datetime.fromtimestamp(each.updated).strftime("%Y-%m-%d %H:%M"),
                "messages": each.messages,
                "model": each.model,
                "folder": os.fsdecode(each.folder),
                "begins": " ".join(each.first_words[: _WORDS_SHOWN * 2].split())[:_WORDS_SHOWN],
            }
            for each in log.listed(db)
        ]


def transcript(home: Home, name: str) -> Iterator[Message]:
    with log.sessions_at(home.sessions) as db:
        yield from log.transcript(db, _find(db, name)[0])


def remove(home: Home, name: str, memory_file: str | None) -> None:
    """From memory too."""
    with log.sessions_at(home.sessions) as db:
        session, name = _find(db, name)
        with closing(log.claim(home.sessions, session, name)):
            if _has_memory(home, memory_file):
                with shelves_at(home, memory_file, None) as shelves:
                    shelves.forget(shelves.of_session(name))
            log.remove(db, session)


def _has_memory(home: Home, memory_file: str | None) -> bool:
    """Even if it is off now, since it may have been on."""
    settings = home.config.load().assistant
    try:
        return home.memory_file(memory_file or settings.memory_database).exists()
    except SetupError:
        if settings.memory:
            raise
        return False


def _find(db: apsw.Connection, name: str) -> tuple[int, str]:
    if (session := log.find(db, name.strip())) is None:
        names = [each.name for each in log.listed(db)]
        raise unknown("session", name, names, otherwise="`shepherd session list` names them.")
    return session
