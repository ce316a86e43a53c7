"""The log: one line an event on standard error, as text or as JSON.

A record's `fields`, given as `extra={"fields": {...}}`, are written with it.
"""

import json
import logging
from datetime import UTC, datetime

from shepherd_svc.system.terminal import printable


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        return f"{record.levelname}: {printable(record.getMessage())}{pairs}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": moment, "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(head | getattr(record, "fields", {}) | head)


def configure(form: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    # Libraries stay at warnings: their debug output could hold a request.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("shepherd_svc").setLevel(level.upper())
