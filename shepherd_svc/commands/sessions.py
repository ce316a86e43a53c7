"""`shepherd session`: lists, prints and removes stored sessions."""

import os
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from typing import Any

import apsw

from shepherd_svc.agent import log
from shepherd_svc.agent.claims import Claim
from shepherd_svc.chat.messages import Message
from shepherd_svc.commands.home import Home
from shepherd_svc.system.errors import unknown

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
        yield from log.transcript(db, _find(db, name))


def remove(home: Home, name: str) -> None:
    with log.sessions_at(home.sessions) as db:
        session = _find(db, name)
        with closing(Claim(home.sessions, session, name)):
            log.remove(db, session)


def _find(db: apsw.Connection, name: str) -> int:
    if (session := log.id_of(db, name.strip())) is None:
        names = [each.name for each in log.listed(db)]
        raise unknown("session", name, names, otherwise="`shepherd session list` names them.")
    return session
