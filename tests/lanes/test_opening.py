import json
import signal

import pytest

from tests.support.shepherd import until


def is_untouched(yard):
    branches = yard.git("for-each-ref", "--format=%(refname:short)", "refs/heads").split()
    worktrees = yard.git("worktree", "list").splitlines()
    lanes, folder = yard.json("lane", "list", "--all"), yard.repo.with_name("app-worktrees")
    return (branches, len(worktrees), lanes, folder.exists()) == (["trunk"], 1, [], False)


def test_a_lane_is_cut_from_a_fresh_fetch_and_an_overlap_names_its_holder(yard):
    other = yard.home.path / "other"
    yard.git("clone", yard.remote, other)
    newest = yard.commit(other, "src/new.py")
    yard.git("push", cwd=other)
    worktree = yard.open("feat/login", "src/auth/**", "docs/a*")
    assert worktree == yard.repo.with_name("app-worktrees") / "feat-login"
    assert yard.git("rev-parse", "HEAD", cwd=worktree) == newest
    assert yard.git("status", "--porcelain", cwd=worktree) == ""
    refusal = yard.error("lane", "open", "b", "--scope", "docs/*b")
    assert "'feat/login'" in refusal
    assert "docs/axb" in refusal
    assert "open already" in yard.error("lane", "open", "feat-login", "--scope", "lib")
    assert yard.json("lane", "show", cwd=worktree / "src")["status"] == "idle"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("a", "--scope", "../x"), "'..'"),
        (("a",), "--scope"),
        (("a b", "--scope", "x"), "letters, digits"),
        (("a..b", "--scope", "x"), "letters, digits"),
        (("trunk", "--scope", "x"), "in use"),
        (("trunk/a", "--scope", "x"), "trunk"),
        (("a", "--scope", "x", "--item", 4), "no item 4"),
    ],
)
def test_bad_input_leaves_nothing(yard, words, cause):
    assert cause in yard.error("lane", "open", *words)
    assert is_untouched(yard)


def test_an_unreachable_remote_a_remote_branch_and_a_failed_setup_leave_nothing(yard):
    yard.git("branch", "theirs", "trunk", cwd=yard.remote)
    assert "'origin/theirs' is in use" in yard.error("lane", "open", "theirs", "--scope", "x")
    yard.ok("repo", "set", "app", "setup", "touch made; echo no such package; false")
    assert "no such package" in yard.error("lane", "open", "a", "--scope", "x")
    yard.remote.rename(yard.home.path / "moved")
    assert "The remote of app failed" in yard.error("lane", "open", "a", "--scope", "x")
    assert "The remote of app failed" in yard.error("tag", "reserve", "app", "patch")
    assert is_untouched(yard)


@pytest.mark.parametrize("has_work", [False, True])
def test_one_that_was_killed_halfway_is_taken_back_unless_it_has_work(yard, has_work):
    yard.ok("repo", "set", "app", "setup", "touch ~/begun; sleep 60")
    opening = yard.start("lane", "open", "a", "--scope", "x")
    until((yard.home.data / "lanes/1/home/begun").exists)
    yard.write(yard.repo.with_name("app-worktrees") / "a", *["mine"] * has_work)
    opening.send_signal(signal.SIGKILL)
    opening.communicate()
    assert [row["state"] for row in yard.json("lane", "list")] == ["open"] * has_work
    assert is_untouched(yard) != has_work


def test_a_sparse_checkout_is_not_inherited_and_nothing_is_below_a_file(yard):
    yard.git("sparse-checkout", "set", "src")
    assert (yard.open("a", "docs/guide.md") / "docs/guide.md").exists()
    yard.open("b", "README.md")
    yard.ok("lane", "close", "a")
    yard.open("c", "**/*.go")


def test_folders_without_git_or_a_commit(yard):
    plain = yard.home.path / "plain"
    plain.mkdir()
    assert "no git repository" in yard.error("init", plain)
    yard.git("init", plain / "empty")
    assert "Add --yes" in yard.error("init", plain)
    assert "no managed repo" in yard.error("lane", "open", "a", "--scope", "x", cwd=plain / "empty")
    yard.ok("init", plain, "--yes")
    assert "no commit" in yard.error("lane", "open", "a", "--scope", "x", cwd=plain / "empty")


def test_twenty_processes_race_for_scopes_and_for_the_next_tag(yard):
    yard.git("tag", "v1.9.0")
    yard.git("tag", "v1.10.0")
    yard.git("tag", "v3.0.0-rc1")
    yard.git("push", "--no-verify", "--tags")
    scopes = [f"part{n % 5}/{'**' if n % 2 else '*.py'}" for n in range(20)]
    opening = [yard.start("lane", "open", f"l{n}", "--scope", x) for n, x in enumerate(scopes)]
    errors = [each.communicate()[1] for each in opening]
    assert sum("overlaps lane" in each for each in errors) == 15, errors
    assert len({row["scope"][0][:5] for row in yard.json("lane", "list")}) == 5
    reserving = [yard.start("tag", "reserve", "app", "patch", "--json") for _ in range(20)]
    tags = {json.loads(each.communicate()[0])["tag"] for each in reserving}
    assert tags == {f"v1.10.{n}" for n in range(1, 21)}


def test_a_scope_changes_only_where_it_is_free_and_unused(yard):
    worktree = yard.open("a", "src", "lib")
    yard.open("b", "docs")
    yard.write(worktree, "src/new.py")
    assert "overlaps lane 'b'" in yard.error("lane", "scope", "a", "--add", "**/*.md")
    assert "src/new.py" in yard.error("lane", "scope", "a", "--remove", "src")
    assert yard.json("lane", "scope", "a", "--add", "x", "--remove", "lib") == ["src", "x"]


def test_whoever_has_no_lanes_sees_and_imports_none_of_it(desk):
    assert "init" in (listed := desk.ok("--help").partition("Commands:")[2])
    assert "\n  decision " not in listed
    assert "shepherd init" in desk.home.error("lane", "list")
    assert "lanes" not in desk.run("-e", "Hi", PYTHONPROFILEIMPORTTIME="1").stderr
    assert b"lane_open" not in desk.mock.last.raw
