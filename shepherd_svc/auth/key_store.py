"""Where client keys are kept: our database of hashes, and the C++ Shepherd's two stores."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json, structs

from shepherd_svc.auth.keys import ClientKey, secret_of
from shepherd_svc.config.file import get
from shepherd_svc.config.values import read_value
from shepherd_svc.config.vault import Vaults
from shepherd_svc.store.sqlite import opened, transaction
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import (
    fingerprint,
    json_object,
    locked,
    read_json_object,
    write_json_object,
)

MIGRATIONS = [
    "CREATE TABLE client_keys (id TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID",
]
_KEY = json.Decoder(ClientKey)


class KeyDatabase:
    """Not in WAL mode, so that every change shows in the one file's fingerprint."""

    def __init__(self, path: Path) -> None:
        self.path = self.where = path

    def mark(self) -> tuple[int, ...]:
        return fingerprint(self.path)

    def read(self) -> list[ClientKey]:
        if not self.path.exists():
            return []
        with opened(self.path, MIGRATIONS, wal=False) as db:
            return self._decoded(db.execute("SELECT record FROM client_keys").fetchall())

    @contextmanager
    def editing(self) -> Iterator[dict[str, ClientKey]]:
        """All keys by id. What is added, replaced or removed there is saved as one change."""
        with opened(self.path, MIGRATIONS, wal=False) as db, transaction(db):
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
        self.path = self.where = path

    def mark(self) -> tuple[int, ...]:
        return fingerprint(self.path)

    def read(self) -> list[ClientKey]:
        return _keys_in(read_json_object(self.path), self.where)

    def check_changeable(self, key: ClientKey) -> None:
        """Any can be."""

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


class VaultKeys:
    """The C++ format, as the text of a Key Vault secret."""

    def __init__(self, vaults: Vaults, vault: str) -> None:
        self._vaults = vaults
        self.where = vaults.place(f"{vault}/shepherd-keys")

    def mark(self) -> tuple[int, ...]:
        return (0, self._vaults.version)

    def read(self) -> list[ClientKey]:
        return self._parsed(self._vaults.read(self.where, self._parsed))

    def check_changeable(self, key: ClientKey) -> None:
        if key.id in (each.id for each in self.read()):
            raise SetupError(f"{self.where} has this key, and is read-only. Change it in Azure.")

    def remove(self, key: ClientKey) -> None:
        self.check_changeable(key)

    def _parsed(self, text: str) -> list[ClientKey]:
        return _keys_in(json_object(text.encode(errors="replace"), self.where), self.where)


def _keys_in(entries: dict[str, Any], where: object) -> list[ClientKey]:
    if not all(isinstance(entry, dict) for entry in entries.values()):
        raise SetupError(f'{where} must have the form {{"KEY": {{"name": "NAME"}}}}.')
    try:
        return [_from_entry(key.strip(), entry) for key, entry in entries.items() if key.strip()]
    except SetupError as error:
        raise SetupError(f"{where}: {error}") from None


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
        grants=read_value(ClientKey, "grants", get(entry, "grants") or ()),
        notes=str(get(entry, "notes") or ""),
        created=created,
    )
