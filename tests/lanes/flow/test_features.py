"""With no forge."""

import signal

import pytest

from shepherd_svc.lanes.flow.specs import EXAMPLES
from tests.support.assistant import calling
from tests.support.shepherd import until
from tests.support.upstream import KEY
from tests.support.yard import scripted, writing


@pytest.fixture
def alone(yard):
    yard.git("remote", "remove", "origin")
    return yard


def subjects(yard, span):
    return yard.git("log", "--reverse", "--format=%s", span).splitlines()


def test_a_sentence_becomes_a_gated_commit_and_nothing_is_pushed_unasked(yard):
    yard.write(yard.home.path, "mock up.txt", text="Blue")
    yard.settings(gate="grep -q Blue src/a", agents={"scribe": "cat ~/attachments/* > src/a"})
    done = yard.run("feat", "new", "Add a café menu!", "--attach", "~/mock up.txt")
    assert done.returncode == 0
    assert "The gate passed" in done.stderr
    assert "shepherd feat approve feat/add-a-cafe-menu" in done.stdout
    assert subjects(yard, "trunk..feat/add-a-cafe-menu") == ["Add a café menu!"]
    assert yard.remote_head("feat/*") == ""
    assert "+Blue" in yard.ok("feat", "review", "add")
    again = yard.json("feat", "new", "Add a café menu", "--attach", "~/mock up.txt", "--pr")
    assert (again["name"], again["state"]) == ("feat/add-a-cafe-menu-2", "pushed")
    assert "no known forge" in again["note"]
    assert yard.remote_head(again["name"]) == again["head"]
    assert "has changed src/a too" in yard.ok("feat", "logs", again["id"])
    assert "stays on the branch" in yard.ok("feat", "del", "add-a-cafe-menu")
    assert [row["id"] for row in yard.json("feat", "ls")] == [again["id"]]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((" ",), "A prompt is text"),
        (("a", "b"), "in quotes"),
        (("a", "--attach", "missing"), "can't be attached"),
        (("a", "--agent", "nobody"), "Unknown agent"),
        (("a", "--pr", "--no-push"), "can't go with"),
        (("a", "--budget", "nan"), "above 0"),
        (("a", "--scope", ".."), "'..'"),
        (("a", "--model", "mian"), "no model 'mian'. Use one of: main"),
    ],
)
def test_bad_input_makes_nothing(yard, words, cause):
    assert cause in yard.error("feat", "new", *words)
    assert (yard.json("lane", "list", "--all"), yard.git("branch")) == ([], "* trunk")


def test_a_failing_gate_goes_back_to_the_agent_and_then_to_the_person(yard):
    yard.settings(gate="echo 2 tests failed; test -e src/right", fix_tries=2)
    done = yard.run("feat", "new", "Build it")
    assert (done.returncode, len(yard.json("run", "list"))) == (2, 3)
    assert "tries are used up" in done.stdout
    assert "2 tests failed" in yard.git("show", "feat/build-it:src/prompts")
    yard.commit(yard.home.path / yard.json("feat", "show", "build-it")["worktree"], "src/right")
    assert yard.json("feat", "resume", "build-it")["state"] == "ready"


def test_with_no_remote_it_merges_locally_but_only_the_approved_head_from_a_clean_tree(alone):
    alone.ok("next", "add", "Build it")
    row = alone.json("feat", "new", "Build it", "--item", 1)
    worktree = alone.home.path / row["worktree"]
    assert (row["state"], subjects(alone, "trunk")) == ("review", ["Change files"])
    assert "not the outside agent" in alone.error("feat", "approve", "build-it", CLAUDECODE="1")
    alone.write(worktree, "src/by-hand")
    assert "uncommitted work" in alone.error("feat", "approve", "build-it")
    alone.commit(worktree)
    assert "new commits" in alone.error("feat", "approve", "build-it")
    assert alone.json("feat", "reject", "build-it", "-r", "Too plain")["state"] == "review"
    assert "Too plain" in (worktree / "src/prompts").read_text()
    assert "changed since" in alone.error("feat", "approve", "build-it", "--commit", row["head"])
    alone.write(alone.repo, "src/by-hand", text="mine")
    assert alone.json("feat", "approve", "build-it")["state"] == "stuck"
    assert (alone.repo / "src/by-hand").read_text() == "mine"
    (alone.repo / "src/by-hand").unlink()
    row = alone.json("feat", "resume", "build-it")
    assert (row["status"], row["merged"]) == ("merged", alone.git("rev-parse", "trunk"))
    assert (worktree.exists(), (alone.repo / "src/prompts").exists()) == (False, True)
    assert alone.json("next", "list", "--all")[0]["state"] == "done"


def test_a_conflict_is_a_state_and_a_resume_has_it_resolved(alone):
    alone.ok("feat", "new", "First")
    alone.ok("feat", "new", "Second", "--allow-merge")
    row = alone.json("feat", "approve", "first")
    assert (row["state"], row["note"]) == ("conflict", "In src/prompts.")
    script = "[ -e src/tried ] && echo both > src/prompts; touch src/tried"
    alone.settings(agents={"scribe": script})
    assert alone.json("feat", "resume", "first")["state"] == "review"
    assert alone.json("feat", "approve", "first")["status"] == "merged"
    assert (alone.repo / "src/prompts").read_text() == "both\n"


def test_one_with_no_scope_holds_what_it_commits_and_keeps_off_scopes_and_ci(yard):
    yard.ok("feat", "new", "First")
    assert "both would cover src/prompts" in yard.error("lane", "open", "a", "--scope", "src")
    yard.open("a", "docs")
    for name, path in (("Second", "docs/x"), ("Third", ".github/workflows/ci.yml")):
        yard.settings(agents={"scribe": f"mkdir -p .github/workflows; touch {path}"})
        row = yard.json("feat", "new", name)
        assert row["state"] == "stuck"
        assert f"outside the scope: {path}" in row["note"]
    yard.ok("lane", "scope", "third", "--add", ".github")
    assert yard.json("feat", "resume", "third")["state"] == "ready"


def test_specs_are_checked_repaired_edited_and_rejected_at_their_gates(yard, mock):
    def choose(prompt):
        name = next((x for x in EXAMPLES if f"write only specs/menu/{x}.yaml" in prompt), None)
        if name is None:
            return writing("src/menu.py", prompt)
        is_broken = name == "research" and "line 1" not in prompt
        text = "nonsense: 1" if is_broken else f"{EXAMPLES[name]}# {prompt.splitlines()[-1]}\n"
        return writing(f"specs/menu/{name}.yaml", text)

    mock.always(scripted(choose))
    row = yard.json("feat", "new", "Menu", "--no-fast", "--agent", "shepherd", "--scope", "src")
    assert (row["state"], row["status"]) == ("prd_gate", "needs you")
    file = yard.home.path / row["worktree"] / "specs/menu/requirements.yaml"
    assert "One thing that must hold" in yard.ok("feat", "review", "menu")
    file.write_text(broken := EXAMPLES["requirements"].replace("id: R1", "idd: Mine"))
    assert "requirements.yaml, line 3" in yard.error("feat", "approve", "menu")
    assert file.read_text() == broken
    assert yard.json("feat", "reject", "menu", "--reason", "Think of cats")["state"] == "prd_gate"
    assert "Think of cats" in file.read_text()
    assert "idd: Mine" in yard.git("show", "feat/menu~:specs/menu/requirements.yaml")
    file.write_text(EXAMPLES["requirements"].replace("R1", "Mine"))
    assert yard.json("feat", "approve", "menu")["state"] == "plan_gate"
    assert yard.json("feat", "approve", "menu")["state"] == "ready"
    assert subjects(yard, "trunk..feat/menu")[2:] == [
        *("Write the requirements", "Edit the requirements"),
        *("Write the research", "Write the research", "Write the plan", "Menu"),
    ]


def test_a_spec_phase_changes_nothing_else_and_its_repairs_are_bounded(yard):
    assert "may change only specs/a" in yard.json("feat", "new", "a", "--no-fast")["note"]
    yard.settings(agents={"scribe": "mkdir -p specs/b; echo x >> specs/b/requirements.yaml"})
    row = yard.json("feat", "new", "b", "--no-fast", "--allow-all")
    assert (row["state"], len(yard.json("run", "list", "b"))) == ("stuck", 4)


def test_an_agents_question_pauses_it_and_ctrl_c_leaves_it_resumable(yard):
    script = "grep -q Teal && echo > src/a || { [ -e ~/asked ] && sleep 60; shepherd ask Colour; }"
    yard.settings(agents={"scribe": f"{script}; touch ~/asked"})
    assert yard.json("feat", "new", "Paint")["status"] == "needs you"
    assert "feat resume" in yard.ok("decision", "answer", 1, "Slow")
    resumed = yard.start("feat", "resume", "paint")
    until(lambda: yard.json("run", "show", "paint")["state"] == "running")
    resumed.send_signal(signal.SIGINT)
    said = resumed.communicate()[1]
    assert ("Traceback" not in said, resumed.returncode) == (True, 130)
    assert said.endswith("To go on: shepherd feat resume feat/paint\n")
    yard.ok("run", "continue", "paint", "Teal")
    assert yard.json("feat", "resume", "paint")["state"] == "ready"


def test_the_daemon_takes_features_side_by_side_also_from_the_front_desk(yard, mock):
    yard.settings(agents={"scribe": "sleep 2; touch src/a"})
    server = yard.desk.host()
    mock.once(calling(("feat_new", {"repo": "app", "text": "From the desk"})))
    server.post("/request", {"prompt": "Go"})
    assert "daemon goes on" in yard.ok("feat", "new", "Typed")
    until(lambda: [row["state"] for row in yard.json("run", "list")] == ["running"] * 2)
    until(lambda: [row["state"] for row in yard.json("feat", "ls")] == ["ready"] * 2)


def test_a_deletion_breaks_off_a_gate_and_the_wait_for_one(yard):
    yard.settings(gate="touch ~/gating; sleep 600")
    yard.desk.host()
    for name in "abcde":
        yard.ok("feat", "new", name)
    until(lambda: [row["state"] for row in yard.json("feat", "ls")] == ["gating"] * 5, 30)

    def at_its_gate():
        return {file.parts[-3] for file in yard.home.data.glob("lanes/*/home/gating")}

    until(lambda: len(at_its_gate()) == 4)
    for number in (*set("12345") - at_its_gate(), min(at_its_gate())):
        assert "stays on the branch" in yard.ok("feat", "del", number)
    assert [row["state"] for row in yard.json("feat", "ls")] == ["gating"] * 3


def test_a_model_is_checked_at_once_unless_the_daemon_has_providers_of_its_own(yard, mock):
    usual = yard.desk.host()
    assert "no model" in yard.error("feat", "new", "a", "-m", "openai/x")
    usual.stop()
    yard.desk.host("--backend", "openai", "--api-base", f"{mock.url}/v1", "--api-key", KEY)
    assert yard.json("feat", "new", "a", "-m", "openai/x", "--follow")["state"] == "ready"


def test_a_nul_in_a_setting_is_named(yard):
    for name, value in (("gate", "a\0"), ("agents", {"scribe": "a\0"})):
        yard.home.configure(lanes={name: value})
        assert f"'{name}' has a NUL" in yard.error("feat", "new", "a")


def test_a_first_feature_adopts_its_repo_and_an_app_gets_a_new_one(desk, yard):
    yard.ok("repo", "remove", "app")
    assert "now manages" in yard.run("feat", "new", "Hello").stderr
    script = f"mkdir -p specs/a-diary; cd $_; echo '{EXAMPLES['requirements']}' > requirements.yaml"
    yard.settings(agents={"scribe": script})
    row = yard.json("app", "new", "A diary", cwd=desk.folder)
    assert (row["repo"], row["state"]) == ("a-diary", "prd_gate")
    assert "exists already" in yard.error("app", "new", "A diary", cwd=desk.folder)
    assert "Unknown agent" in yard.error("app", "new", "Other", "--agent", "x", cwd=desk.folder)
    assert not (desk.folder / "other").exists()
    assert f"inside the repo {yard.repo}" in yard.run("app", "new", "Nested").stderr
    yard.write(desk.folder, "code", text='#!/bin/sh\necho "$1" > ~/opened')
    (desk.folder / "code").chmod(0o755)
    yard.ok("feat", "ide-open", "a-diary", PATH=f"{desk.folder}:/usr/bin:/bin")
    opened = yard.home.path / "opened"
    until(lambda: opened.exists() and opened.read_text().strip() == row["worktree"])


def test_a_rejection_skips_no_gate_and_what_was_rejected_never_merges_unasked(alone):
    alone.settings(agents={"scribe": "grep -q Start && touch src/a"})
    alone.ok("settings", "allow_merge", "true")
    assert alone.json("feat", "new", "a", "--no-fast")["state"] == "stuck"
    assert "may change only specs/a" in alone.json("feat", "reject", "a", "-r", "Start")["note"]
    alone.ok("feat", "del", "a")
    alone.settings(gate="false", agents={"scribe": "touch src/b"})
    assert alone.json("feat", "new", "b")["state"] == "stuck"
    alone.settings(gate="true")
    assert alone.json("feat", "reject", "b", "-r", "No")["state"] == "review"


def test_a_local_merge_is_gated_with_its_base_and_tells_no_secret(alone):
    script = "touch src/$(git branch --show-current | cut -c6-8)"
    alone.settings(gate="! test -e src/one -a -e src/two", agents={"scribe": script})
    for text in ("two", "three", f"one ghp_{'a' * 36}"):
        assert alone.json("feat", "new", text)["state"] == "review"
    for number, status in ((3, "merged"), (2, "merged"), (1, "broken")):
        assert alone.json("feat", "approve", number)["status"] == status
    assert "Merge: one [redacted]" in subjects(alone, "trunk")
    assert "is merged" in alone.ok("feat", "show", "three")


def test_a_folder_without_git_does_not_stand_for_the_only_repo(yard, desk):
    assert "git init" in yard.error("feat", "new", "a", cwd=desk.folder)


def test_a_stuck_one_that_a_continued_run_frees_goes_on_with_no_daemon(yard):
    yard.settings(agents={"scribe": "grep -q Again && touch src/a"})
    assert yard.json("feat", "new", "a")["state"] == "stuck"
    assert yard.json("run", "continue", "a", "Again")["state"] == "succeeded"
    assert yard.json("feat", "show", "a")["state"] == "ready"


def test_the_very_first_feature_finds_the_daemon_and_waits_when_that_stops(yard):
    yard.settings(agents={"scribe": "sleep 60"})
    for file in yard.home.data.glob("lanes.db*"):
        file.unlink()
    server = yard.desk.host()
    assert "daemon goes on" in yard.ok("feat", "new", "First")
    server.stop()
    assert "feat resume" in yard.run("feat", "list").stderr
