"""Opens SQLite databases and brings them to the current format."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import apsw

from shepherd_svc.system.errors import SetupError, StoreError
from shepherd_svc.system.files import locked

_BUSY_TIMEOUT_MS = 10_000


def connect(
    path: Path, migrations: Sequence[str], *, wal: bool, shrinking: bool = False
) -> apsw.Connection:
    """`migrations` is append-only: a database's format version is how many it has had."""
    with locked(path), explained(path):
        if not path.exists():
            path.touch(mode=0o600)
        db = apsw.Connection(str(path))
        db.set_busy_timeout(_BUSY_TIMEOUT_MS)
        version: int = db.pragma("user_version")
        if version > len(migrations):
            db.close()
            raise SetupError(f"{path} was written by a newer Shepherd. Upgrade this one.")
        if shrinking and not db.pragma("page_count"):
            db.pragma("auto_vacuum", "incremental")  # which only a new file can be given
        if wal:
            db.pragma("journal_mode", "wal")
            # It survives a kill. A power cut can undo the last writes.
            db.pragma("synchronous", "normal")
            db.pragma("temp_store", "memory")
        for number, script in enumerate(migrations[version:], start=version + 1):
            with transaction(db):
                db.execute(script)
                db.pragma("user_version", number)
        return db


def as_it_is(path: Path) -> apsw.Connection:
    """Whatever its format."""
    db = apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)
    db.set_busy_timeout(_BUSY_TIMEOUT_MS)
    return db


@contextmanager
def opened(path: Path, migrations: Sequence[str], *, wal: bool) -> Iterator[apsw.Connection]:
    with closing(connect(path, migrations, wal=wal)) as db, explained(path):
        yield db


@contextmanager
def transaction(db: apsw.Connection) -> Iterator[None]:
    """Takes the write lock first, so that a second writer waits instead of failing."""
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


@contextmanager
def snapshot(db: apsw.Connection) -> Iterator[None]:
    """All that is read in it is of one moment. It keeps no writer waiting."""
    db.execute("BEGIN")
    try:
        yield
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


@contextmanager
def explained(path: object) -> Iterator[None]:
    try:
        yield
    except (apsw.NotADBError, apsw.CorruptError):
        raise StoreError(
            f"{path} is damaged. Stop the server, then use `shepherd restore`, or move that file "
            "away to start anew."
        ) from None
    except apsw.FullError:
        raise StoreError(f"Can't write {path}: its disk is full. Make room there.") from None
    except apsw.Error as error:
        raise StoreError(
            f"Can't use {path}: {error}. Check that its folder can be written, and is not full."
        ) from None
