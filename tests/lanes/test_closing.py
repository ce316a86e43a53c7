import shutil
import subprocess
from pathlib import Path


def test_close_never_loses_work(yard):
    worktree = yard.open()
    yard.commit(worktree, "src/kept.py")
    assert "not in trunk" in yard.error("lane", "close", "work")
    yard.write(worktree, "outside/draft\n.txt")
    assert "uncommitted work" in yard.error("lane", "close", "work")
    assert "stays on the branch" in yard.ok("lane", "close", "work", "--force")
    assert not worktree.exists()
    assert yard.git("show", "work:outside/draft\n.txt") == yard.git("show", "work:src/kept.py")
    yard.open("another", "src/**")


def test_what_no_commit_could_keep_is_left_in_place_even_by_force(yard):
    nesting, adrift = yard.open("a", "a"), yard.open("b", "b")
    yard.git("init", nesting / "inner")
    yard.git("switch", "--detach", cwd=adrift)
    yard.commit(adrift, "b/adrift.py")
    for name, words in (("a", "repository inside"), ("b", "not on its branch")):
        assert words in yard.error("lane", "close", name)
        assert "Nothing was removed" in yard.ok("lane", "close", name, "--force")
    assert (nesting / "inner/.git").exists()
    assert (adrift / "b/adrift.py").exists()


def test_edits_that_git_overlooks_or_has_only_staged_are_kept(yard):
    worktree = yard.open()
    yard.git("update-index", "--skip-worktree", "README.md", cwd=worktree)
    yard.write(worktree, "README.md", text="edited")
    assert "README.md" in yard.error("lane", "close", "work")
    yard.write(worktree, "staged")
    yard.git("add", "staged", cwd=worktree)
    (worktree / "staged").unlink()
    assert "Unknown lane" in yard.error("lane", "close", "wo", "--force")
    yard.ok("lane", "close", "work", "--force")
    assert (yard.git("show", "work:README.md"), yard.git("show", "work~:staged")) == (
        "edited",
        "text",
    )


def test_a_repo_that_is_gone_can_be_let_go(yard):
    yard.open()
    shutil.rmtree(yard.repo.parent)
    for words in (("lane", "close", "work", "--force"), ("repo", "remove", "app")):
        yard.home.ok(*words)
    assert yard.home.json("repo", "list") == []


def test_a_squash_merge_counts_and_completes_its_item(yard):
    for title in ("Login", "Nothing"):
        yard.ok("next", "add", title)
    worktree = (
        yard.home.path / yard.json("lane", "open", "a", "--scope", "src", "--item", 1)["worktree"]
    )
    yard.open("b", "docs")
    yard.ok("next", "link", 2, "b")
    yard.commit(worktree, "src/one.py")
    yard.commit(worktree, "src/two.py")
    yard.git("merge", "--squash", "a")
    yard.git("commit", "-m", "Squashed")
    yard.git("push")
    assert [row["state"] for row in yard.json("next", "list")] == ["started", "started"]
    for name in "ab":
        assert "branch is deleted" in yard.ok("lane", "close", name)
    states = {row["title"]: row["state"] for row in yard.json("next", "list", "--all")}
    assert states == {"Login": "done", "Nothing": "planned"}


def test_a_worktree_that_was_deleted_by_hand(yard):
    worktree = yard.open()
    head = yard.commit(worktree, "src/kept.py")
    shutil.rmtree(worktree)
    assert "is gone" in yard.error("lane", "diff", "work")
    yard.ok("lane", "close", "work", "--force")
    assert yard.git("rev-parse", "work") == head
    assert len(yard.git("worktree", "list").splitlines()) == 1


def test_what_is_ignored_is_put_aside_unless_a_tool_made_it(yard):
    worktree = yard.open()
    yard.write(yard.repo, ".git/info/exclude", text=".env\nsecrets/\nbuild/\n")
    yard.write(worktree, "src/new/.env", "secrets/key", text="the only copy")
    yard.write(worktree, "build/locked/a")
    (worktree / "build/locked").chmod(0o500)
    subprocess.run(["mkdir", "-p", "build" + "/d" * 1500], cwd=worktree, check=True)
    place = Path(yard.ok("lane", "close", "work").split()[-1])
    assert sorted(each.name for each in place.iterdir()) == ["secrets", "src"]
    assert (place / "src/new/.env").read_text() == "the only copy"
    assert not worktree.parent.exists()
