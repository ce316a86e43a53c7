"""A lock on a name, which the kernel lets go of when its process ends, however it ends."""

import fcntl
import os
from pathlib import Path

from msgspec import Struct

from shepherd_svc.system.files import private_dir


class Claim(Struct):
    path: Path
    descriptor: int

    @classmethod
    def take(cls, path: Path) -> "Claim | None":
        """None if it is held already."""
        private_dir(path.parent)
        while True:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return None
            if os.fstat(descriptor).st_nlink:
                return cls(path, descriptor)
            os.close(descriptor)  # its last holder has just removed this file

    def close(self) -> None:
        if self.descriptor >= 0:
            self.path.unlink(missing_ok=True)
            os.close(self.descriptor)
            self.descriptor = -1
