"""`shepherd memory`: searches, lists, forgets and moves what is remembered."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import apsw
from msgspec import structs

from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.auth.runtime import OWNER
from shepherd_svc.commands.apikeys import Keys
from shepherd_svc.commands.home import Home
from shepherd_svc.config.values import Size
from shepherd_svc.memory.cap import used_bytes
from shepherd_svc.memory.cpp import cpp_owner
from shepherd_svc.memory.memory import opened_with_cpp_rows, owners_for
from shepherd_svc.memory.search import Hit
from shepherd_svc.memory.shelves import Shelves
from shepherd_svc.store.sqlite import explained
from shepherd_svc.system.errors import SetupError


@contextmanager
def shelves_at(home: Home, file: str | None, key_name: str | None) -> Iterator[Shelves]:
    """A key's, or the local user's. These also get the C++ Shepherd's users that no key is."""
    settings = home.config.load().assistant
    path = home.memory_file(file or settings.memory_database)
    with closing(opened_with_cpp_rows(path)) as db, explained(path):
        keys = Keys(home, None)
        owners = owners_for(keys.find(key_name) if key_name else OWNER, settings.user_id)
        if not key_name and (others := [each for each in _cpp_owners(db) if each not in owners]):
            taken = {cpp_owner(key.name) for key in keys.all()}
            owners += [each for each in others if each not in taken]
        yield Shelves(db, owners, settings.max_db_size)


def described(hit: Hit) -> dict[str, Any]:
    return structs.asdict(hit.entry) | {"score": round(hit.score, 3)}


def facts(shelves: Shelves) -> list[dict[str, Any]]:
    entries = sorted((entry for _, entry in shelves.everything("facts")), key=lambda e: str(e.id))
    return [{"key": e.id, "value": e.text, "time": e.time, "source": e.source} for e in entries]


def chosen_to_forget(shelves: Shelves, names: Sequence[str], conversation: str | None) -> list[int]:
    if not names:
        numbers = shelves.in_conversation(conversation or "")
        if not numbers:
            raise SetupError(f"There is no conversation '{conversation}' in memory.")
        return numbers
    numbers = []
    for name in names:
        found = shelves.named(name, conversation)
        if not conversation:
            found = found or shelves.facts_named(name)
        if not found:
            raise SetupError(f"Memory has no message or fact '{name}'. Nothing was forgotten.")
        if len(conversations := {entry.conversation for entry in found.values()}) > 1:
            some = ", ".join(sorted(conversations)[:5])
            raise SetupError(f"'{name}' is in several conversations. Add --conversation: {some}")
        numbers += found
    return list(dict.fromkeys(numbers))


def stats(home: Home, shelves: Shelves) -> dict[str, Any]:
    keys: list[ClientKey] = Keys(home, None).all()
    names = {f"key:{key.id}": f"key {key.name}" for key in keys}
    others: Counter[str] = Counter()
    for owner, entries in shelves.db.execute("SELECT owner, entries FROM memory_shelves"):
        if entries and owner not in shelves.owners:
            others[names.get(owner, owner)] += entries
    return {
        "file": shelves.db.filename,
        "bytes": used_bytes(shelves.db),
        "max_db_size": str(Size(shelves.cap)),
        "messages": shelves.count("archive"),
        "facts": shelves.count("facts"),
        "other_owners": others,
    }


def _cpp_owners(db: apsw.Connection) -> list[str]:
    query = "SELECT DISTINCT owner FROM memory_shelves WHERE owner GLOB ?"
    return [owner for (owner,) in db.execute(query, (cpp_owner("*"),))]
