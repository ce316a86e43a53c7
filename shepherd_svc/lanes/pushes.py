"""What may be pushed. The hook asks this, and so does Shepherd before a push of its own."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from shepherd_svc.lanes.git.repository import Repository
from shepherd_svc.lanes.leases import listed, strays
from shepherd_svc.lanes.records import Lane, Tag
from shepherd_svc.lanes.site import Site
from shepherd_svc.lanes.tags import version_of
from shepherd_svc.system.errors import SetupError


class Push(Struct, frozen=True):
    """One line of a pre-push hook's input."""

    source: str
    commit: str
    target: str
    replaced: str

    @classmethod
    def read(cls, line: str) -> "Push":
        if len(fields := line.rsplit(" ", 3)) != 4 or not fields[1].isalnum():
            raise SetupError("This is for git to run, as a pre-push hook.")
        return cls(*fields)

    @property
    def deletes(self) -> bool:
        return not self.commit.strip("0")


def problems(
    site: Site, git: Repository, here: Lane | None, remote: str, pushes: Sequence[Push]
) -> Iterator[str]:
    """`here` is the lane that it is run in. A lane's branch is checked from anywhere."""
    with site.reading() as book:
        lanes = {f"refs/heads/{x.name}": x for x in book.open_lanes(repo=git.repo.name)}
    prefix = site.profile(git.repo).tag_prefix
    for push in pushes:
        name = push.target.removeprefix("refs/tags/")
        is_tag = name != push.target
        if is_tag and version_of(name, prefix) and not push.deletes:
            yield from _of_a_release(site, git, here, name, push.commit)
        lane = here or lanes.get(push.source) or lanes.get(push.target)
        if lane is None:
            continue
        if remote != git.remote:
            yield f"Lane '{lane.name}' pushes only to {git.remote}."
        elif push.target != f"refs/heads/{lane.name}" and (push.deletes or not is_tag):
            yield f"Lane '{lane.name}' pushes only its own branch, and not {push.target}."
        elif not push.deletes:
            yield from outside_scope(git, lane, f"{push.commit}^{{commit}}")


def outside_scope(git: Repository, lane: Lane, head: str) -> Iterator[str]:
    if stray := strays(lane, git.touched(head, lane.base)):
        span = (head, "--not", git.base_ref(lane.base), "--", stray[0])
        commits = git.answer("rev-list", "--reverse", "--abbrev-commit", "--full-history", *span)
        culprit = (commits or "").partition("\n")[0]
        yield (
            f"Lane '{lane.name}' strays outside its scope: {listed(stray)}"
            f"{f' (see commit {culprit})' if culprit else ''}. Take that out of its commits, or "
            f"widen it: shepherd lane scope {lane.name} --add GLOB"
        )


def _of_a_release(
    site: Site, git: Repository, here: Lane | None, name: str, commit: str
) -> Iterator[str]:
    with site.reading() as book:
        tag = book.latest(Tag, repo=git.repo.name, name=name, state=("reserved", "pushed"))
        holder = book.get(Lane, tag.lane) if tag and tag.lane else None
    if tag is None:
        yield (
            f"The release tag {name} is not reserved. Get the next one: "
            f"shepherd tag reserve {git.repo.name} major|minor|patch"
        )
    elif holder and here and here.id != holder.id:
        yield f"{name} is reserved for lane '{holder.name}'. Reserve another."
    elif holder and not (holder.merged and git.contains(commit, holder.merged)):
        yield (
            f"{name} is reserved for lane '{holder.name}', and does not have its merge. Merge and "
            "close that lane, and then tag the base."
        )
