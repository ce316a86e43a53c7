"""Where the slices are kept, and the signs of life without which they expire."""

from collections.abc import Sequence

from msgspec import json

from shepherd_svc.metering import tables
from shepherd_svc.metering.slices import Claim, Grant, Slice, granted
from shepherd_svc.store.database import Database
from shepherd_svc.system.days import first_day_of_month

# No shorter than the longest window, which must have forgotten a dead holder's calls by then.
LIFETIME = 60
_WANT_SECONDS = 2
_SLICE = json.Decoder(Slice)


def show_life(db: Database, run: int, *, may_expire_others: bool) -> int:
    """Returns how many hold slices."""
    db.execute(
        "INSERT INTO holders VALUES (?1, clock()) ON CONFLICT (run) DO UPDATE SET seen = clock()",
        run,
    )
    dead = f"holders WHERE seen < clock() - {LIFETIME}"
    if may_expire_others and db.execute(f"SELECT 1 FROM {dead}"):
        with db.transaction():  # from now on, only the ledger tells what they have spent
            tables.roll_up(db)
        with db.transaction("slices"):
            db.execute(f"DELETE FROM {dead}")
            db.execute("DELETE FROM slices WHERE run NOT IN (SELECT run FROM holders)")
    return int(db.execute("SELECT count(*) FROM holders")[0][0])


def release(db: Database, run: int) -> None:
    with db.transaction():
        tables.roll_up(db)
    with db.transaction("slices"):
        rows = db.execute("SELECT account, slice FROM slices WHERE run = ?1", run)
        db.for_each(
            "UPDATE slices SET wants = 0, slice = ?3 WHERE account = ?1 AND run = ?2",
            [(x, run, json.encode(_SLICE.decode(y).left_behind()).decode()) for x, y in rows],
        )


def others_wants(db: Database, run: int) -> dict[str, int]:
    found: dict[str, int] = {}
    query = "SELECT account, wants FROM slices WHERE wants > 0 AND run != ?1"
    for account, wants in db.execute(f"{query} AND time > clock() - {_WANT_SECONDS}", run):
        found[account] = found.get(account, 0) | wants
    return found


def take(db: Database, run: int, claims: Sequence[Claim], holders: int) -> list[Grant]:
    names, today = [claim.account for claim in claims], claims[0].held.day
    others: dict[str, dict[int, tuple[Slice, float]]] = {name: {} for name in names}
    with db.transaction("slices"):
        for account, other, age, text in db.execute(
            "SELECT account, run, clock() - time, slice FROM slices"
            " WHERE account IN (SELECT value FROM json_each(?1)) AND run != ?2",
            *(json.encode(names).decode(), run),
        ):
            others[account][other] = (_SLICE.decode(text), age)
        ledger, first = tables.spending_by_run(db, names, today), first_day_of_month(today)
        for spending in ledger.values():
            spending.pop(run, None)
        grants = [granted(x, others[x.account], ledger[x.account], holders, first) for x in claims]
        db.for_each(
            "INSERT INTO slices VALUES (?1, ?2, clock(), ?3, ?4) ON CONFLICT (account, run)"
            " DO UPDATE SET time = excluded.time, wants = ?3, slice = ?4",
            [
                (name, run, grant.slice.wants, json.encode(grant.slice).decode())
                for name, grant in zip(names, grants, strict=True)
            ],
        )
    return grants
