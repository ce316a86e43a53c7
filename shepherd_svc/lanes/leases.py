"""A lane's scope is a lease: no two open lanes of a repo may cover the same path."""

from collections.abc import Sequence

from shepherd_svc.lanes.book import Book
from shepherd_svc.lanes.git.repository import Repository
from shepherd_svc.lanes.records import Lane
from shepherd_svc.lanes.scopes import Scope, checked
from shepherd_svc.lanes.site import Site
from shepherd_svc.system.errors import SetupError

_PATHS_NAMED = 5


def check_free(book: Book, lane: Lane) -> None:
    """For the transaction in which its scope is stored."""
    wanted = Scope(lane.scope)
    for other in book.open_lanes(repo=lane.repo):
        if other.id != lane.id and (path := wanted.shared_path(Scope(other.scope))):
            raise SetupError(
                f"That scope overlaps lane '{other.name}' ({', '.join(other.scope[:_PATHS_NAMED])})"
                f": both would cover {path}. Narrow one of them, or close that lane."
            )


def change_scope(site: Site, lane: Lane, added: Sequence[str], removed: Sequence[str]) -> None:
    site.actor.require("decide" if added else "work", f"lane scope {lane.name} --add GLOB")
    added, removed = checked(added), checked(removed)
    if missing := [glob for glob in removed if glob not in lane.scope]:
        raise SetupError(f"'{missing[0]}' is not in its scope, which is: {', '.join(lane.scope)}")
    touched = []
    if removed:
        git = Repository(site.repo(lane.repo))
        touched = git.touched(git.head_of(lane.name), lane.base)
    with site.changing(lane) as book:
        before = Scope(lane.scope).outside(touched)
        lane.scope = checked([*(glob for glob in lane.scope if glob not in removed), *added])
        if lane.closed or not lane.scope:
            raise SetupError("Only an open lane has a scope, and it can't be empty.")
        if given_up := sorted(set(Scope(lane.scope).outside(touched)).difference(before)):
            raise SetupError(f"Its commits have changed {listed(given_up)}, so it must keep that.")
        check_free(book, lane)
        book.note(lane.id, "scope", f"Its scope is now {', '.join(lane.scope)}")


def strays(lane: Lane, paths: Sequence[str]) -> list[str]:
    return Scope(lane.scope).outside(paths)


def listed(paths: Sequence[str]) -> str:
    more = len(paths) - _PATHS_NAMED
    return ", ".join(paths[:_PATHS_NAMED]) + (f" and {more:,} more" if more > 0 else "")
