"""The windows of the providers that list none, from genai-prices' data."""

from functools import cache
from importlib.resources import files
from typing import Any

from msgspec import Struct, json

from shepherd_svc.backends.factory import Connected
from shepherd_svc.metering.prices import matches


class _Table(Struct):
    # For each vendor: which names a model has, and its window.
    windows: dict[str, list[tuple[Any, int | None]]]


def published_window(connected: Connected, model: str) -> int | None:
    if connected.provider.type == "azure":
        return _look_up("azure", model.lower())
    return _look_up("openai", model.lower()) if connected.host == "api.openai.com" else None


def _look_up(vendor: str, model: str) -> int | None:
    return next((size for names, size in _table().windows[vendor] if matches(names, model)), None)


@cache
def _table() -> _Table:
    """scripts/hatch_build.py writes this file."""
    table = files("shepherd_svc.metering").joinpath("prices.json")
    return json.decode(table.read_bytes(), type=_Table)
