"""Through real `git push`, and the real hook."""


def refusal(yard, *words, cwd=None):
    done = yard.attempt("push", *words, cwd=cwd)
    assert done.returncode
    assert "Shepherd refuses this push" in done.stderr
    return done.stderr


def test_every_commit_must_stay_in_scope(yard):
    worktree = yard.open()
    good = yard.commit(worktree, "src/a b\t'é\n.py")
    yard.git("push", "origin", "work", cwd=worktree)
    stray = yard.commit(worktree, "secrets.txt")
    (worktree / "secrets.txt").unlink()
    yard.commit(worktree)
    assert f"secrets.txt (see commit {stray[:7]}" in refusal(yard, "origin", "work", cwd=worktree)
    assert "secrets.txt" in refusal(yard, "origin", "work")
    assert "Lane 'work'" in refusal(yard, "origin", "work~0:refs/heads/other")
    assert "secrets.txt" in yard.error("lane", "ship", "work")
    yard.git("reset", "--hard", good, cwd=worktree)
    yard.git("mv", "docs/guide.md", "src/guide.md", cwd=worktree)
    yard.commit(worktree)
    assert "docs/guide.md" in refusal(yard, "origin", "work", cwd=worktree)
    assert yard.remote_head("work") == good


def test_a_lane_that_is_rebased_or_merged_forward_still_pushes(yard):
    worktree = yard.open()
    yard.commit(worktree, "src/a.py")
    yard.ok("lane", "ship", "work")
    for name, words in (("b", ("rebase",)), ("c", ("merge", "--no-edit"))):
        yard.commit(yard.repo, f"docs/{name}.md")
        yard.git("push")
        yard.git(*words, "origin/trunk", cwd=worktree)
        assert yard.json("lane", "ship", "work")["commit"] == yard.remote_head("work")


def test_a_lane_pushes_only_its_own_branch_to_its_remote(yard):
    worktree = yard.open()
    yard.commit(worktree, "src/a.py")
    yard.git("branch", "theirs", "trunk", cwd=yard.remote)
    assert "only its own branch" in refusal(yard, "origin", "HEAD:trunk", cwd=worktree)
    assert "only its own branch" in refusal(yard, "origin", ":theirs", cwd=worktree)
    assert "only to origin" in refusal(yard, yard.remote, "work", cwd=worktree)


def test_release_tags(yard):
    for name in ("v0.1.0", "nightly"):
        yard.git("tag", "-a", "-m", name, name)
    yard.git("push", "origin", "nightly")
    assert "v0.1.0 is not reserved" in refusal(yard, "origin", "v0.1.0")
    assert yard.ok("tag", "reserve", "app", "minor") == "v0.1.0\n"
    yard.git("push", "origin", "v0.1.0")
    yard.git("tag", "-f", "-a", "-m", "Moved", "v0.1.0")
    assert "does not move" in refusal(yard, "-f", "origin", "v0.1.0")
    assert yard.ok("tag", "reserve", "major") == "v1.0.0\n"
    assert [row["state"] for row in yard.json("tag", "list")] == ["pushed", "reserved"]
    yard.ok("tag", "release", "v1.0.0")
    yard.commit(yard.open(), "src/a.py")
    assert yard.ok("tag", "reserve", "app", "patch", "--lane", "work") == "v0.1.1\n"
    yard.git("tag", "v0.1.1")
    assert "does not have its merge" in refusal(yard, "origin", "v0.1.1")


def test_an_earlier_hook_still_runs_with_its_own_input_and_comes_back(yard):
    yard.ok("repo", "remove", "app")
    hook = yard.repo / ".git/hooks/pre-push"
    hook.write_text(earlier := '#!/bin/sh\n. "${0%/*}/shared.sh"\n')
    hook.with_name("shared.sh").write_text("(echo ${0##*/} $1; cat) > ~/seen")
    hook.chmod(0o755)
    for _ in range(2):
        yard.ok("init", yard.repo)
    head = yard.commit(yard.repo, "more")
    yard.git("push")
    assert (
        (yard.home.path / "seen")
        .read_text()
        .startswith(f"pre-push origin\nrefs/heads/trunk {head}")
    )
    yard.ok("repo", "remove", "app")
    assert hook.read_text() == earlier
    yard.git("config", "core.hooksPath", ".husky")
    assert "hook pre-push" in yard.run("init", yard.repo).stderr
    assert not (yard.repo / ".husky").exists()


def test_ship_wants_a_clean_tree_and_a_gate_that_passes(yard):
    worktree = yard.open()
    yard.ok("repo", "set", "app", "gate", "grep right src/a.py")
    assert "no commit that trunk lacks" in yard.error("lane", "ship", "work")
    yard.write(worktree, "src/a.py", text="wrong")
    assert "uncommitted" in yard.error("lane", "ship", "work")
    assert "gate failed" in yard.error("lane", "ship", "work", "-m", "Try")
    assert (yard.json("lane", "list")[0]["gate"], yard.remote_head("work")) == ("failed", "")
    yard.commit(worktree, "src/a.py", text="right")
    assert yard.json("lane", "list")[0]["gate"] == "stale"
    assert "right" in yard.ok("lane", "gate", cwd=worktree)
    yard.ok("repo", "set", "app", "gate", "false")
    assert "gate failed" in yard.error("lane", "ship", "work")
    yard.ok("repo", "unset", "app", "gate")
    assert yard.json("lane", "ship", "work")["commit"] == yard.remote_head("work")
