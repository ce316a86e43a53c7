"""Where client keys are kept: our database of hashes, and the C++ Shepherd's api_keys.json."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json, structs

from shepherd_svc.auth.keys import ClientKey, secret_of
from shepherd_svc.config.file import get
from shepherd_svc.store.sqlite import opened, transaction
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import locked, read_json_object, write_json_object

_MIGRATIONS = [
    "CREATE TABLE client_keys (id TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID",
]
_KEY = json.Decoder(ClientKey)


class KeyDatabase:
    """Not in WAL mode, so that every change shows in the one file's fingerprint."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[ClientKey]:
        if not self.path.exists():
            return []
        with opened(self.path, _MIGRATIONS, wal=False) as db:
            return self._decoded(db.execute("SELECT record FROM client_keys").fetchall())

    @contextmanager
    def editing(self) -> Iterator[dict[str, ClientKey]]:
        """All keys by id. What is added, replaced or removed there is saved as one change."""
        with opened(self.path, _MIGRATIONS, wal=False) as db, transaction(db):
            rows = db.execute("SELECT record FROM client_keys").fetchall()
            before = {key.id: key for key in self._decoded(rows)}
            after = dict(before)
            yield after
            gone = [(key_id,) for key_id in before.keys() - after.keys()]
            db.executemany("DELETE FROM client_keys WHERE id = ?", gone)
            changed = [key for key in after.values() if before.get(key.id) != key]
            records = [(key.id, _encoded(key)) for key in changed]
            db.executemany("INSERT OR REPLACE INTO client_keys VALUES (?, ?)", records)

    def _decoded(self, rows: list[Any]) -> list[ClientKey]:
        try:
            return [_KEY.decode(record) for (record,) in rows]
        except DecodeError as error:
            raise SetupError(f"{self.path} holds a damaged key: {error}. Restore it.") from None


class KeyFile:
    """The C++ format: an object whose names are the keys themselves, in clear."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[ClientKey]:
        entries = read_json_object(self.path)
        if not all(isinstance(entry, dict) for entry in entries.values()):
            raise SetupError(f'{self.path} must have the form {{"KEY": {{"name": "NAME"}}}}.')
        return [
            _from_entry(token.strip(), entry) for token, entry in entries.items() if token.strip()
        ]

    def remove(self, key: ClientKey) -> None:
        with locked(self.path):
            entries = read_json_object(self.path)
            digests = {secret.digest for secret in key.secrets}
            kept = {
                k: entry
                for k, entry in entries.items()
                if secret_of(k.strip()).digest not in digests
            }
            if len(kept) < len(entries):
                write_json_object(self.path, kept)


def _encoded(key: ClientKey) -> str:
    record = structs.asdict(key)
    if limits := record.pop("limits").given():
        record["limits"] = limits
    return json.encode(record).decode()


def _from_entry(token: str, entry: dict[str, Any]) -> ClientKey:
    secret = secret_of(token)
    created = None
    with suppress(ValueError):
        created = datetime.fromisoformat(str(get(entry, "created")).strip()).timestamp()
    return ClientKey(
        id=secret.digest[:16],
        name=str(get(entry, "name") or secret.digest[:8]).strip(),
        secrets=(secret,),
        notes=str(get(entry, "notes") or ""),
        created=created,
    )
