"""Against stand-ins for GitHub and GitLab. tests/real has Gitea."""

import time

import pytest

from tests.support.forge import TOKEN
from tests.support.shepherd import until

GREEN = [(f"job {n}", "success", "") for n in range(4)]


def reaches(yard, state, name="a"):
    return until(lambda: (row := yard.json("lane", "show", name))["state"] == state and row, 30)


def test_ci_fails_is_fixed_from_its_log_and_merges_only_when_approved(yard, forge):
    def ci(sha):
        is_fixed = "expected 4" in yard.git("show", f"{sha}:src/prompts")
        log = f"{'noise ' * 50_000}\x1b[31mexpected 4\x1b[0m with {TOKEN}"
        return GREEN if is_fixed else [*GREEN, ("unit", "failure", log)]

    forge.ci = ci
    yard.ok("next", "add", "Sums")
    row = yard.json("feat", "new", "a\n/merge @everyone", "--pr", "--item", 1)
    (pull,) = forge.pulls
    assert (row["state"], pull["state"], pull["draft"]) == ("review", "open", True)
    assert "\n    /merge @everyone" in pull["body"]
    prompts = yard.git("show", f"{row['name']}:src/prompts")
    assert "## unit" in prompts
    assert "expected 4 with [redacted]" in prompts
    assert len(prompts) < 52_000
    row = yard.json("feat", "approve", row["name"])
    assert (row["status"], row["merged"]) == ("merged", yard.remote_head("trunk"))
    assert (yard.git("branch"), yard.json("next", "list")) == ("* trunk", [])
    assert TOKEN not in yard.home.config.read_text() + yard.ok("forge", "list")


def test_after_three_tries_it_waits_for_the_person(yard, github):
    github.ci = lambda sha: [("unit", "failure", "no")]
    row = yard.json("feat", "new", "a", "--allow-merge")
    assert (row["state"], len(yard.json("run", "list")), len(github.pulls)) == ("ci_failed", 4, 1)
    assert "can't be approved" in yard.error("feat", "approve", "a")
    github.ci = lambda sha: GREEN
    assert yard.json("feat", "resume", "a")["status"] == "merged"


def test_unknown_is_never_green(yard, forge):
    forge.ci = lambda sha: []
    yard.desk.host()
    until(lambda: yard.ok("feat", "new", "a", "--allow-merge"))
    reaches(yard, "ci_no_checks")
    forge.ci = lambda sha: [*GREEN, ("deploy", "manual", "")]
    reaches(yard, "ci_held")
    limited = {"X_RateLimit_Remaining": 0, "X_RateLimit_Reset": int(time.time())}
    for trouble, state in (
        ((403, "API rate limit exceeded", limited), "ci_rate_limited"),
        ((403, "Resource not accessible", {}), "ci_forbidden"),
        ((502, "Bad gateway", {}), "ci_unreachable"),
    ):
        forge.trouble, forge.ci = lambda seen, trouble=trouble: trouble, lambda sha: GREEN
        assert trouble[1] in reaches(yard, state)["note"]
    forge.ci, forge.trouble = lambda sha: [("all", "skipped", "")], lambda seen: None
    yard.settings(ci_grace=0.1)
    reaches(yard, "no_ci")
    assert (forge.pulls[0]["state"], len(yard.json("run", "list"))) == ("open", 1)
    assert yard.json("feat", "approve", "a", "--follow")["status"] == "merged"


def test_a_forge_that_stays_silent_is_given_up_on_but_still_watched(yard, github):
    yard.settings(forge_timeout=0.3)
    github.trouble = lambda seen: (502, "Bad gateway", {})
    assert yard.json("feat", "new", "a", "--pr")["state"] == "stuck"
    github.trouble = lambda seen: github.pulls and (502, "Bad gateway", {})
    row = yard.json("feat", "resume", "a")
    assert (row["state"], row["status"], "502" in row["note"]) == ("ci_lost", "broken", True)
    github.trouble = lambda seen: None
    yard.desk.host()
    reaches(yard, "review")


def test_a_head_that_changes_after_approval_does_not_merge(yard, forge):
    yard.ok("feat", "new", "a", "--pr")

    def someone_pushes(seen):
        if seen.path.endswith("/merge"):
            made = forge.git("commit-tree", "trunk^{tree}", "-p", "feat/a", "-m", "Sly").stdout
            forge.git("update-ref", "refs/heads/feat/a", made.strip())

    forge.trouble = someone_pushes
    assert "Someone else has pushed" in yard.json("feat", "approve", "a")["note"]
    assert forge.pulls[0]["state"] == "open"


@pytest.mark.parametrize(
    "answer", [(200, "Auto-merge is armed", {}), (405, "Needs a review", {}), (500, "Oops", {})]
)
def test_a_merge_that_was_only_promised_or_was_refused_closes_nothing(yard, github, answer):
    github.trouble = lambda seen: seen.path.endswith("/merge") and answer
    row = yard.json("feat", "new", "a", "--allow-merge")
    assert (row["state"], row["merged"]) == ("stuck", None)
    assert (yard.home.path / row["worktree"]).exists()


def test_a_conflict_does_not_stall_the_watcher(yard, forge):
    yard.ok("feat", "new", "a", "--pr")
    yard.commit(yard.repo, "src/prompts")
    yard.git("push")
    assert yard.json("feat", "resume", "a")["state"] == "conflict"
    yard.settings(agents={"scribe": "echo both > src/prompts"})
    assert yard.json("feat", "resume", "a")["state"] == "review"


def test_a_lane_opened_by_hand_gets_ci_feedback_and_closes_on_the_forges_proof(yard, github):
    old = github.open("a")
    old |= {"state": "merged", "head": "1" * 40, "merge": yard.git("rev-parse", "trunk")}
    worktree = yard.open("a")
    yard.ok("lane", "run", "a", "Build it")
    first = yard.git("rev-parse", "a")
    github.ci = lambda sha: [("unit", "failure", "a clue")] if sha == first else GREEN
    yard.desk.host()
    yard.git("push", "origin", "a", cwd=worktree)
    reaches(yard, "pushed")
    pull = github.open("a")
    assert reaches(yard, "review")["pull_request"].endswith("/2")
    assert "a clue" in (worktree / "src/prompts").read_text()
    yard.write(worktree, "src/by-hand")
    github.merge(pull)
    assert "uncommitted work" in reaches(yard, "stuck")["note"]
    (worktree / "src/by-hand").unlink()
    assert yard.json("feat", "resume", "a", "-f")["state"] == "closed"


def test_what_has_not_changed_costs_none_of_the_rate_limit(yard, github):
    yard.ok("feat", "new", "a", "--pr")
    yard.desk.host()
    asked = len(github.server.requests)
    until(lambda: len(github.server.requests) > asked + 8)
    counted, asked = github.counted, len(github.server.requests)
    until(lambda: len(github.server.requests) > asked + 8)
    assert github.counted == counted


def test_a_flaky_failure_costs_one_run_and_passes_when_ci_is_run_again(yard, github):
    yard.settings(agents={"scribe": "touch src/a"})
    github.ci = lambda sha: [("unit", "failure", "flaky")]
    row = yard.json("feat", "new", "a", "--pr")
    assert (row["state"], len(yard.json("run", "list"))) == ("ci_failed", 2)
    github.ci, github.suites = lambda sha: GREEN, ["startup_failure"]
    assert yard.json("feat", "resume", "a")["state"] == "ci_held"
    github.suites = []
    assert yard.json("feat", "resume", "a")["state"] == "review"


def test_it_merges_into_no_other_branch_and_sees_a_merge_while_stuck(yard, forge):
    yard.ok("feat", "new", "a", "--pr")
    (pull,) = forge.pulls
    pull["base"] = "release"
    assert "now leads into release" in yard.json("feat", "approve", "a")["note"]
    assert pull["state"] == "open"
    yard.desk.host()
    forge.merge(pull)
    assert reaches(yard, "closed")["status"] == "merged"


def test_checks_that_skip_drafts_run_before_the_merge(yard, github):
    yard.settings(fix_tries=0)
    github.ci = lambda sha: [
        *GREEN,
        ("e2e", "skipped" if github.pulls[0]["draft"] else "failure", ""),
    ]
    assert yard.json("feat", "new", "a", "--allow-merge")["state"] == "ci_failed"


def test_what_is_pushed_after_a_merge_is_not_taken_for_merged(yard, github):
    row = yard.json("feat", "new", "a", "--pr")
    github.merge(github.pulls[0])
    github.pulls[0]["follows"] = True
    row = yard.json("feat", "reject", "a", "-r", "One more thing")
    assert (row["state"], row["actions"]) == ("stuck", ["resume"])
    assert "lane close feat/a --force" in row["note"]
    assert "One more thing" in yard.git("show", "feat/a:src/prompts")
