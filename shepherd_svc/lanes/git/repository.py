"""A managed repo's own checkout, through which its refs and its remote are reached."""

from collections.abc import Sequence
from functools import cached_property

from shepherd_svc.lanes.git.command import Git, GitError, names_in, problem_in, shown
from shepherd_svc.lanes.records import Repo

# Both names of a renamed file count.
TREE_DIFF = ("diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none")


class Repository(Git):
    def __init__(self, repo: Repo) -> None:
        super().__init__(repo.path)
        self.repo = repo

    @cached_property
    def remote(self) -> str | None:
        return remote_of(self)

    @property
    def remote_url(self) -> str:
        return self.config.get(f"remote.{self.remote}.url", "")

    def base_ref(self, base: str) -> str:
        return f"refs/remotes/{self.remote}/{base}" if self.remote else f"refs/heads/{base}"

    def head_of(self, branch: str) -> str:
        if commit := self.commit_of(f"refs/heads/{branch}"):
            return commit
        raise GitError(f"The branch '{branch}' is gone from {self.folder}. Close its lane.")

    def heads(self) -> dict[str, str]:
        listed = self.text(
            "for-each-ref", "--format=%(refname:strip=2) %(objectname)", "refs/heads"
        )
        return dict(line.split(" ") for line in listed.splitlines())

    def fetch(self, base: str, *others: str) -> str:
        """Returns the base's commit. `others` are fetched if the remote has them."""
        if self.remote:
            wanted = [base, *(f"{each}*" for each in others)]
            refs = [f"+refs/heads/{each}:{self.base_ref(each)}" for each in wanted]
            quiet = ("-q", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head")
            self.ask_remote("fetch", "--prune", *quiet, "--", self.remote, *refs)
        if commit := self.commit_of(self.base_ref(base)):
            return commit
        raise GitError(
            f"{self.repo.name} has no commit on '{base}'. Make a first one, or name another base: "
            f"shepherd repo set {self.repo.name} base BRANCH"
        )

    def tags(self) -> list[str]:
        """The remote's, if there is one."""
        listed = self.ask_remote("ls-remote", "--tags", "--refs", "--", self.remote or ".")
        return [line.partition("\trefs/tags/")[2] for line in listed.splitlines()]

    def ask_remote(self, *words: str) -> str:
        done = self.attempt(*words)
        if done.code == 0:
            return shown(done.output)
        advice = f"Check that `git {words[0]}` works in {self.folder}."
        if "couldn't find remote ref" in done.errors:
            advice = f"Push that branch, or: shepherd repo set {self.repo.name} base BRANCH"
        raise GitError(f"The remote of {self.repo.name} failed: {problem_in(done)} {advice}")

    def changed(self, older: str, newer: str) -> list[str]:
        return names_in(self(*TREE_DIFF, "--name-only", older, newer))

    def commits(self, head: str, known: Sequence[str]) -> list[str]:
        return self.text("rev-list", "--ignore-missing", head, "--not", *known, "--").split()

    def touched(self, head: str, base: str) -> list[str]:
        """By any commit that the base lacks. A file that a later one deletes is still sent."""
        commits = "".join(f"{each}\n" for each in self.commits(head, [self.base_ref(base)]))
        each_own = ("--stdin", "--root", "-c", "--no-commit-id", "--name-only")
        paths = names_in(self(*TREE_DIFF, *each_own, given=commits.encode()))
        # A merge that drops the base's changes shows only here.
        fork = self.answer("merge-base", head, self.base_ref(base))
        return list(dict.fromkeys(paths + (self.changed(fork, head) if fork else [])))


def remote_of(git: Git) -> str | None:
    urls = (name for name in git.config if name.startswith("remote.") and name.endswith(".url"))
    names = [each.removeprefix("remote.").removesuffix(".url") for each in urls]
    return "origin" if "origin" in names else next(iter(names), None)
