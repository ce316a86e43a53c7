"""`shepherd settings`: reads and changes the `lanes` section of the config."""

from typing import Any

from msgspec import to_builtins

from shepherd_svc.commands.home import Home
from shepherd_svc.config.file import get, put
from shepherd_svc.config.lanes import LaneSettings, lane_settings
from shepherd_svc.config.values import fields_of, plain_key, read_value, storable
from shepherd_svc.lanes.agents.adapters import agent_named
from shepherd_svc.system.errors import SetupError, unknown


def shown(home: Home, key: str | None) -> dict[str, Any]:
    values: dict[str, Any] = to_builtins(lane_settings(home.config, home.config.read()))
    name = _field(key.partition(".")[0]) if key else None
    return {name: values[name]} if name else values


def change(home: Home, key: str, text: str | None) -> None:
    """`agents.NAME` is one entry of `agents`. None puts the default back."""
    name, _, entry = key.partition(".")
    name = _field(name)
    with home.config.editing() as document:
        section = get(document, "lanes") or {}
        if not isinstance(section, dict):
            raise SetupError(f"{home.config.where}: 'lanes' must be an object, in braces.")
        value: Any = text
        if entry:
            entries = (get(section, name) or {}) | {entry.strip(): text}
            value = {each: given for each, given in entries.items() if given is not None} or None
        if value is not None:
            value = storable(read_value(LaneSettings, name, value))
        put(section, name, value)
        put(document, "lanes", section or None)
        settings = lane_settings(home.config, document)
        agent_named(settings.agent, settings)


def _field(key: str) -> str:
    if plain_key(key) not in fields_of(LaneSettings):
        raise unknown("setting", key, fields_of(LaneSettings))
    return plain_key(key)
