"""A lane's worktree, in which an agent may have written anything.

`git add` and a plain `git status` would run git inside a nested repository, under that one's own
config. So changes are listed with submodules left out, and are staged by name.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from shepherd_svc.lanes.git.command import Git, GitError, shown
from shepherd_svc.lanes.records import Lane

_STATUS = ("status", "--porcelain", "-z", "-uall", "--no-renames", "--ignore-submodules=all")
_SUBMODULE = b"160000 "


class Snapshot(Struct, frozen=True):
    """All that is in the worktree and is not ignored."""

    head: str
    tree: str
    index: Path


class Worktree(Git):
    def __init__(self, lane: Lane) -> None:
        super().__init__(lane.worktree, lane.git_dir)
        self.lane = lane

    def head(self) -> str:
        """Raises unless it is on the lane's branch, and in the middle of nothing."""
        lane = self.lane
        if not self.folder.is_dir():
            raise GitError(f"{self.folder} is gone. Run: shepherd lane close {lane.name} --force")
        said = (self.answer("rev-parse", "HEAD", "--symbolic-full-name", "HEAD") or "").split()
        if said[1:] != [f"refs/heads/{lane.name}"]:
            raise GitError(
                f"{self.folder} is not on its branch. Finish any rebase there, and then run "
                f"`git switch {lane.name}`. Or: shepherd lane close {lane.name} --force"
            )
        return said[0]

    def uncommitted(self) -> list[str]:
        return [shown(entry[3:]) for entry in self(*_STATUS).split(b"\0") if entry]

    def ignored(self) -> list[str]:
        """A folder that is ignored whole is one entry."""
        entries = self(*_STATUS, "--ignored=matching").split(b"\0")
        return [os.fsdecode(entry[3:]) for entry in entries if entry.startswith(b"!!")]

    def unhide(self) -> None:
        """Edits to files that git has been told to overlook."""
        entries = self("ls-files", "-z", "-v").split(b"\0")
        marked = [each[2:] for each in entries if each[:1].islower() or each[:1] == b"S"]
        if there := [each for each in marked if (self.folder / os.fsdecode(each)).exists()]:
            for flag in ("--no-skip-worktree", "--no-assume-unchanged"):
                self("update-index", flag, "-z", "--stdin", given=b"\0".join(there))

    def nested_repositories(self) -> list[str]:
        """No commit of ours can hold their files."""
        entries = self("ls-files", "-z", "--stage").split(b"\0")
        modules = [each.partition(b"\t")[2] for each in entries if each.startswith(_SUBMODULE)]
        used = [shown(x) for x in modules if any((self.folder / os.fsdecode(x)).glob("*"))]
        return used + [path for path in self.uncommitted() if path.endswith("/")]

    @contextmanager
    def snapshot(self, *, as_staged: bool = False) -> Iterator[Snapshot]:
        """It changes neither the branch nor the index."""
        head = self.head()
        with tempfile.TemporaryDirectory(dir=self.lane.git_dir) as folder:
            index = Path(shutil.copy2(Path(self.lane.git_dir, "index"), folder))
            ours = {"GIT_INDEX_FILE": str(index)}
            listed = [] if as_staged else self(*_STATUS, variables=ours).split(b"\0")
            entries = [each for each in listed if each and not each.endswith(b"/")]
            gone = [each[3:] for each in entries if each[1:2] == b"D" and each[:1] != b"U"]
            others = {each[3:] for each in entries}.difference(gone)
            for how, paths in ((["--force-remove"], gone), (["--add", "--remove"], others)):
                if paths:
                    given = b"\0".join(paths)
                    self(
                        "update-index",
                        *how,
                        "--replace",
                        "-z",
                        "--stdin",
                        given=given,
                        variables=ours,
                    )
            yield Snapshot(head, self("write-tree", variables=ours).decode().strip(), index)

    def commit(self, snapshot: Snapshot, message: str, others: Sequence[str] = ()) -> str:
        """`others` are further parents."""
        if Path(self.lane.git_dir, "MERGE_HEAD").exists():
            raise GitError(f"A merge is unfinished in {self.folder}. Commit it, or abort it.")
        parents = [word for each in (snapshot.head, *others) for word in ("-p", each)]
        given = message.replace("\0", "").encode(errors="replace")
        made = self("commit-tree", snapshot.tree, *parents, given=given, variables=identity(self))
        commit = made.decode().strip()
        snapshot.index.replace(Path(self.lane.git_dir, "index"))
        self("update-ref", "-m", "shepherd: commit", "HEAD", commit, snapshot.head)
        return commit

    def mend(self) -> None:
        """Puts its .git file back, since the person's own git will follow that."""
        pointer, wanted = self.folder / ".git", f"gitdir: {self.lane.git_dir}\n".encode()
        if not self.folder.is_dir():
            return
        self.folder.chmod(self.folder.stat().st_mode | 0o700)
        if pointer.is_dir() and not pointer.is_symlink():
            shutil.rmtree(pointer)
        draft = self.folder / f".git-{os.urandom(8).hex()}"
        draft.write_bytes(wanted)
        draft.replace(pointer)


def identity(git: Git) -> dict[str, str]:
    """The person's own, if git knows it."""
    if git.config.get("user.email") or "GIT_AUTHOR_EMAIL" in os.environ:
        return {}
    ours = {"NAME": "Shepherd", "EMAIL": "shepherd@localhost"}
    return {f"GIT_{who}_{what}": ours[what] for who in ("AUTHOR", "COMMITTER") for what in ours}
