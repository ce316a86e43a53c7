import json
import os
import re
import shutil
import signal

import psutil
import pytest

from shepherd_svc.agent.log import decoded, find, sessions_at
from shepherd_svc.chat.messages import Image, Reasoning, Signature, Text, ToolCall, ToolResult
from tests.support.assistant import calling, results, roles
from tests.support.shepherd import until
from tests.support.upstream import stalled_stream


def said(request):
    return [each["content"] for each in request.body["messages"] if each["role"] == "user"]


def test_sessions_go_on_by_folder_and_by_name(desk, mock, tmp_path_factory):
    desk.ok("-e", "Older")
    desk.ok("-s", "Work", "-e", "One")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    assert "no session to continue" in desk.run("--continue", "-e", "Other", cwd=elsewhere).stderr
    desk.ok("--continue", "-e", "Two")
    desk.ok("-s", "work", "-e", "Three", cwd=elsewhere)
    assert said(mock.last) == ["One", "Two", "Three"]
    listed = desk.home.json("session", "list")
    assert [(each["begins"], each["messages"]) for each in listed] == [
        ("One", 6),
        ("Other", 2),
        ("Older", 2),
    ]
    assert desk.ok("session", "work", "show").startswith("user: One\n\nassistant: Hello there\n")
    desk.ok("session", "remove", "work")
    assert b"Three" not in (desk.home.data / "sessions.db").read_bytes()
    assert (desk.home.data / "sessions.db").stat().st_mode & 0o077 == 0


def test_old_sessions_are_removed_in_one_command(desk):
    for name in ("old", "older", "new"):
        desk.ok("-s", name, "-e", f"Kumquat {name}")
    desk.chat("-s", "open").say("Hi")
    with sessions_at(desk.home.data / "sessions.db") as db:
        for name, days in (("old", 31), ("older", 99), ("open", 99)):
            statement = "UPDATE messages SET time = time - ? WHERE session = ?"
            db.execute(statement, (days * 86400, find(db, name)[0]))
    printed = desk.ok("session", "remove", "--older-than", "60d", "--keep-memory")
    assert printed == "Removed 1 session.\n'open' is open, and stays.\n"
    desk.ok("session", "remove", "--older-than", "30 days")
    assert [each["name"] for each in desk.home.json("session")] == ["open", "new"]
    found = re.findall(r"Kumquat (\w+)", desk.ok("memory", "search", "kumquat"))
    assert sorted(found) == ["new", "older"]
    assert all(b"Kumquat old" not in f.read_bytes() for f in desk.home.data.glob("sessions.db*"))
    assert "such as 30d" in desk.home.error("session", "remove", "--older-than", "30")


def test_a_session_keeps_its_provider_and_never_moves_to_another_unasked(desk, mock):
    desk.providers(main="openai", private="openai")
    desk.ok("-p", "private", "-e", "One")
    desk.ok("--continue", "-e", "Two")
    assert mock.last.body["model"] == "private-1"
    desk.ok("--continue", "-m", "other", "-e", "Two")
    assert {row["provider"] for row in desk.home.json("usage", "--by", "provider")} == {"private"}
    desk.providers(main="openai")
    assert "name a provider with -p" in desk.run("--continue", "-e", "Three").stderr
    assert len(mock.requests) == 3


def test_a_session_is_open_in_one_place_at_a_time(desk):
    desk.chat("-s", "work").say("Hi")
    assert "is open in a terminal" in desk.run("-s", "work", "-e", "Hi").stderr
    assert "is open in a terminal" in desk.home.error("session", "remove", "work")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_after_a_kill_in_a_call_the_session_is_valid_and_the_call_is_not_repeated(
    desk, mock, number
):
    slow = ("shell", {"command": "echo ran >> mark; sleep 60 | cat"})
    mock.once(calling(("get_time", {}), slow))
    chat = desk.chat()
    chat.send("Go")
    chat.until("tool_result")
    started = until(
        lambda: len(found := psutil.Process(chat.process.pid).children(True)) == 4 and found
    )
    chat.process.send_signal(number)
    assert chat.process.wait(10) in (-number, 128 + number)
    until(lambda: not any(each.is_running() and each.status() != "zombie" for each in started))
    desk.ok("--continue", "-e", "Again")
    assert roles(mock.last) == ["system", "user", "assistant", "tool", "tool", "user"]
    assert [text.startswith("Error: This call was interrupted") for text in results(mock.last)] == [
        False,
        True,
    ]
    assert (desk.folder / "mark").read_text() == "ran\n"


def test_what_was_shown_of_a_stopped_reply_is_kept(desk, mock):
    mock.once(stalled_stream)
    chat = desk.chat()
    chat.send("Go")
    chat.until("text")
    chat.process.send_signal(signal.SIGINT)
    assert mock.closed.acquire(timeout=10)
    chat.process.wait(10)
    desk.ok("--continue", "-e", "Again")
    assert mock.last.body["messages"][2] == {"role": "assistant", "content": "a"}


def test_clearing_lasts(desk, mock):
    desk.ok(stdin="One\n/clear\nTwo\n")
    desk.ok("--continue", "-e", "Three")
    assert said(mock.last) == ["Two", "Three"]


def test_the_stored_form_of_a_message():
    parts = [
        {"type": "reasoning", "text": "r", "signature": ["p/m", "s", False]},
        {"type": "tool_call", "id": "c", "name": "n", "arguments": "{}"},
        {
            "type": "tool_result",
            "call_id": "c",
            "content": [{"type": "text", "text": "t"}],
            "is_error": True,
        },
        {"type": "image", "media_type": "image/png", "data": "AA=="},
    ]
    assert decoded(json.dumps({"role": "user", "parts": parts})).parts == [
        Reasoning("r", Signature("p/m", "s")),
        ToolCall("c", "n", "{}"),
        ToolResult("c", [Text("t")], True),
        Image("image/png", "AA=="),
    ]


@pytest.mark.skipif("SHEPHERD_TEST_DATA" not in os.environ, reason="needs SHEPHERD_TEST_DATA")
def test_the_cpp_shepherds_session_is_continued(desk, mock):
    sample = f"{os.environ['SHEPHERD_TEST_DATA']}/cpp-samples/shepherd_session.mock.json"
    shutil.copy(sample, desk.folder / ".shepherd_session.mock.json")
    desk.ok("--continue", "-e", "One")
    desk.ok("--continue", "-e", "Two")
    assert said(mock.last) == ["CALL get_date {}", "One", "Two"]
    assert results(mock.last) == ["2027-01-02"]
