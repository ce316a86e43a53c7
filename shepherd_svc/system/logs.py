"""The log: one line an event on standard error, as text or as JSON.

A record's `fields`, given as `extra={"fields": {...}}`, are written with it.
"""

import json
import logging
import traceback
from datetime import UTC, datetime

from shepherd_svc.system.systemd import logs_to_journal
from shepherd_svc.system.terminal import printable

_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self.journal = logs_to_journal()

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        # The journal reads a line's priority from its start, and shows that by colour.
        level = f"<{_PRIORITIES[record.levelname]}>" if self.journal else f"{record.levelname}: "
        return f"{level}{printable(record.getMessage())}{pairs}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": moment, "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(head | getattr(record, "fields", {}) | head)


def log_fault(log: logging.Logger, message: str, error: Exception, **fields: str) -> None:
    """For a fault of ours. The error's own text is left out: it could quote a prompt or a key."""
    trace = "".join(traceback.format_tb(error.__traceback__))
    log.error(message, extra={"fields": fields | {"error": type(error).__name__, "trace": trace}})


def configure(form: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    # Libraries stay at warnings: their debug output could hold a request.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("shepherd_svc").setLevel(level.upper())
