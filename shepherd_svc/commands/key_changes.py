"""A restore must not give back a key, or a right, that has been taken away since the backup."""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from shepherd_svc.auth.key_store import KeyDatabase
from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.commands.apikeys import Keys
from shepherd_svc.commands.home import Home
from shepherd_svc.commands.usage import note_key_change
from shepherd_svc.metering.tables import LEDGER, last_key_changes, ledger_at
from shepherd_svc.store.folder import Folder
from shepherd_svc.system.errors import SetupError


class KeyChanges(Struct, frozen=True):
    # By a key's name, when it was last removed, rotated or changed.
    times: dict[str, float] = {}
    keys: list[ClientKey] = []

    @classmethod
    def so_far(cls, home: Home) -> "KeyChanges":
        """None can be told from data that is damaged."""
        with suppress(SetupError):
            return cls(_times(home), KeyDatabase(Folder(home.data)).read())
        return cls()

    def make_again(self, key_file: Path | None) -> list[str]:
        """In the restored data. Returns the names of the keys."""
        restored = Home(store="sqlite")
        before, keys = (
            _times(restored),
            Keys(restored, key_file.absolute().as_uri() if key_file else "file://"),
        )
        names = {name for name, when in self.times.items() if when > before.get(name, 0)}
        stale = sorted(names & {key.name for key in keys.all()}) if names else []
        for name in stale:
            keys.remove(name)
            for key in (each for each in self.keys if each.name == name):
                with restored.key_database.editing() as stored:
                    stored[key.id] = key
                note_key_change(restored, "key added", name, "as it was before a restore")
        return stale


def _times(home: Home) -> dict[str, float]:
    if not Folder(home.data).file_of(LEDGER).exists():
        return {}
    with ledger_at(Folder(home.data)) as db:
        return last_key_changes(db)
