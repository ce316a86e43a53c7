"""Keeps a session to one user at a time. The kernel lets go when that process ends."""

import fcntl
import os
from pathlib import Path

from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import private_dir


class Claim:
    def __init__(self, database: Path, session: int, name: str) -> None:
        self._path = private_dir(database.with_suffix(".open")) / str(session)
        while True:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(self._descriptor)
                message = f"Session '{name}' is open in a terminal. Leave it first."
                raise SetupError(message) from None
            if os.fstat(self._descriptor).st_nlink:
                return
            os.close(self._descriptor)  # its last holder has just removed this file

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)
