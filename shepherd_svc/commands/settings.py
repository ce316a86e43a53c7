"""`shepherd config`: reads and changes the top-level settings."""

import re
from typing import Any

from msgspec import Struct, structs

from shepherd_svc.commands.home import Home
from shepherd_svc.commands.providers import find_provider
from shepherd_svc.config.file import put
from shepherd_svc.config.settings import KEPT_KEYS, Settings, SharedSettings
from shepherd_svc.config.values import fields_of, plain_key, read_value, storable
from shepherd_svc.system.errors import SetupError, unknown

_PASSWORD = re.compile(r"(://[^:/@]*:)[^/]*(?=@)|(password=)[^&]*")


def all_settings(home: Home) -> dict[str, Any]:
    config = home.config.load()
    values = structs.asdict(config.settings) | structs.asdict(config.shared)
    return {key: _without_password(storable(value)) for key, value in values.items()}


def one_setting(home: Home, key: str) -> Any:
    _owner(plain_key(key))
    return all_settings(home)[plain_key(key)]


def change_setting(home: Home, key: str, text: str | None) -> Any:
    """None puts the default back. Returns the value now in force."""
    key = plain_key(key)
    owner = _owner(key)
    value = None if text is None else storable(read_value(owner, key, text))
    if key == "apikey_store":
        home.key_file(value or "")
    if key == "default_provider" and value:
        find_provider(home.config.load().providers, value)
    with home.config.editing() as document:
        put(document, key, value)
    return one_setting(home, key)


def is_used(key: str) -> bool:
    return _owner(plain_key(key)) is Settings


def _without_password(value: Any) -> Any:
    return _PASSWORD.sub(r"\1\2(hidden)", value) if isinstance(value, str) else value


def _owner(key: str) -> type[Struct]:
    for owner in (Settings, SharedSettings):
        if key in fields_of(owner):
            return owner
    if key in KEPT_KEYS or key == "system_prompt":
        raise SetupError(f"'{key}' is the C++ Shepherd's. It stays in config.json and is not used.")
    known = [*fields_of(Settings), *fields_of(SharedSettings)]
    raise unknown("setting", key, known, otherwise="`shepherd config show` lists them.")
