"""`shepherd apikey`: makes, changes and withdraws client keys."""

import re
import secrets
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, get_args

from msgspec import Struct, structs

from shepherd_svc.auth.key_store import KeyFile
from shepherd_svc.auth.keys import ClientKey, Grant, new_token, secret_of
from shepherd_svc.commands.home import Home
from shepherd_svc.system.errors import SetupError, unknown

ACTIONS = ("list", "add", "create", "show", "set", "remove", "help")
_NAME = re.compile(r"\w[\w .@+-]{0,63}")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class KeyChange(Struct, kw_only=True):
    """Options as they were typed. None leaves a rule as it is."""

    notes: str | None = None
    grant: list[str] | None = None
    revoke: list[str] | None = None
    models: list[str] | None = None
    expires: str | None = None

    def applied_to(self, key: ClientKey) -> ClientKey:
        grants = (set(key.grants) | _grants(self.grant)) - _grants(self.revoke)
        changes: dict[str, Any] = {"grants": tuple(sorted(grants))}
        if self.notes is not None:
            changes["notes"] = self.notes
        if self.models is not None:
            models = _words(self.models)
            if not models:
                raise SetupError("--models is empty. Name some models, or say `--models all`.")
            changes["models"] = () if models == ["all"] else tuple(models)
        if self.expires is not None:
            changes["expires"] = _expiry(self.expires)
        return structs.replace(key, **changes)


class Keys:
    def __init__(self, home: Home, apikey_store: str) -> None:
        self._database = home.key_database
        self.file: KeyFile = home.key_file(apikey_store)

    def all(self) -> list[ClientKey]:
        by_id = {key.id: key for key in (*self.file.read(), *self._database.read())}
        return sorted(by_id.values(), key=lambda key: key.name.casefold())

    def find(self, name: str) -> ClientKey:
        return _named(self.all(), name)[0]

    def add(self, name: str, change: KeyChange) -> tuple[ClientKey, str]:
        """Also returns the key's text, which is kept nowhere."""
        name = name.strip()
        if not _NAME.fullmatch(name) or name in ACTIONS:
            raise SetupError(
                "A key's name is up to 64 letters, digits, spaces and ._@+- and is not one of "
                "the command's own words."
            )
        token = new_token()
        key = ClientKey(
            id=secrets.token_hex(8), name=name, secrets=(secret_of(token),), created=time.time()
        )
        key = change.applied_to(key)
        with self._database.editing() as keys:
            if any(
                each.name.casefold() == name.casefold()
                for each in (*keys.values(), *self.file.read())
            ):
                raise SetupError(f"A key named '{name}' exists. Remove it, or choose another name.")
            keys[key.id] = key
        return key, token

    def change(self, name: str, change: KeyChange) -> ClientKey:
        """A key from the C++ file moves to the database, since that file can't hold its rules."""
        if change == KeyChange():
            raise SetupError("Say what to change. `shepherd apikey set --help` lists the options.")
        with self._database.editing() as keys:
            known = {key.id: key for key in self.file.read()} | keys
            changed = [change.applied_to(key) for key in _named(known.values(), name)]
            keys |= {key.id: key for key in changed}
        for key in changed:
            self.file.remove(key)
        return changed[0]

    def remove(self, name: str) -> None:
        named = _named(self.all(), name)
        for key in named:
            self.file.remove(key)
        with self._database.editing() as keys:
            for key in named:
                keys.pop(key.id, None)


def described(key: ClientKey) -> dict[str, Any]:
    return {
        "name": key.name,
        "key": key.secrets[-1].hint,
        "grants": list(key.grants),
        "models": list(key.models),
        "created": _moment(key.created),
        "expires": _moment(key.expires),
        "expired": bool(key.expires and key.expires <= time.time()),
        "notes": key.notes,
    }


def _named(keys: Iterable[ClientKey], name: str) -> list[ClientKey]:
    """More than one only if a hand-edited key file repeats a name."""
    keys = list(keys)
    found = [key for key in keys if key.name == name]
    found = found or [key for key in keys if key.name.casefold() == name.strip().casefold()]
    if not found:
        names = [key.name for key in keys]
        raise unknown("key", name, names, otherwise="`shepherd apikey list` lists them.")
    return found


def _words(options: list[str] | None) -> list[str]:
    return [word.strip() for option in options or () for word in option.split(",") if word.strip()]


def _grants(options: list[str] | None) -> set[Any]:
    words = {word.lower() for word in _words(options)}
    for word in words.difference(get_args(Grant)):
        raise unknown("grant", word, get_args(Grant))
    return words


def _expiry(text: str) -> float | None:
    text = text.strip()
    if text.lower() == "never":
        return None
    try:
        if span := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([smhdw])", text.lower()):
            moment = time.time() + float(span[1]) * _SECONDS_IN[span[2]]
        else:
            moment = datetime.fromisoformat(text).timestamp()
        _moment(moment)
    except (ValueError, OverflowError):
        raise SetupError(
            f"--expires takes a span such as 12h or 30d, a date such as 2030-01-31, "
            f"or `never`, not '{text}'."
        ) from None
    if moment <= time.time():
        raise SetupError(f"'{text}' has passed. To stop a key now, use `shepherd apikey remove`.")
    return moment


def _moment(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
