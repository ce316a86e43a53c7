"""A running server's own two keys, published where only its user can read them.

The server holds a lock on its file. A file whose lock is free belongs to a dead process, and
its keys are sent nowhere: someone else may have taken the port.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json, structs

from shepherd_svc.auth.keys import ClientKey, new_token, secret_of
from shepherd_svc.system.files import write_private

# Who is calling when a loopback server runs with `--auth-mode none`.
ANYONE = ClientKey(id="(anyone)", name="(anyone)", grants=("session",))
# The user who runs Shepherd, at a terminal or through a server's owner key.
OWNER = ClientKey(id="(owner)", name="(owner)", grants=("admin",))
# The id and name of the models-only key.
LOCAL = "(local)"


class RunningServer(Struct, frozen=True):
    address: str
    port: int
    pid: int
    owner_key: str
    models_key: str

    def __repr__(self) -> str:
        return f"<server at {self.address}:{self.port}>"  # never its keys

    @classmethod
    def new(cls, address: str, port: int) -> "RunningServer":
        return cls(address, port, os.getpid(), new_token(), new_token())

    def record_in(self, folder: Path) -> Path:
        return folder / f"{self.address}-{self.port}.json".replace(":", "_")

    def keys(self) -> list[ClientKey]:
        owner, chain = (secret_of(self.owner_key),), (secret_of(self.models_key),)
        return [
            structs.replace(OWNER, secrets=owner),
            ClientKey(id=LOCAL, name=LOCAL, secrets=chain),
        ]


@contextmanager
def published(server: RunningServer, folder: Path) -> Iterator[Path]:
    """Yields a second file, of one header for `curl -H @FILE`, which keeps the key out of `ps`."""
    record = server.record_in(folder)
    header = record.with_suffix(".header")
    write_private(header, f"Authorization: Bearer {server.models_key}\n".encode())
    write_private(record, json.encode(server))
    # Never closed: the lock ends with the process, which is what `ctl shutdown` waits for.
    fcntl.flock(os.open(record, os.O_RDONLY), fcntl.LOCK_EX)
    try:
        yield header
    finally:
        record.unlink(missing_ok=True)
        header.unlink(missing_ok=True)


def running_servers(folder: Path, port: int | None) -> Iterator[RunningServer]:
    for path in sorted(folder.glob(f"*-{'*' if port is None else port}.json")):
        with suppress(OSError, DecodeError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield json.decode(file.read(), type=RunningServer)
