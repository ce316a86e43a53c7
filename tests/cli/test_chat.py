import json
import socket
import subprocess

import pytest

from tests.support.assistant import calling, offered, results
from tests.support.replies import Answer
from tests.support.screen import Screen
from tests.support.shepherd import provider
from tests.support.upstream import KEY, refusal


def test_one_prompt_prints_the_reply_alone(desk, mock):
    mock.once(calling(("get_time", {})), Answer(["**Hi**\x1b]0;title\x07"], thought="Hmm"))
    done = desk.run("-e", "Go")
    assert (done.returncode, done.stdout) == (0, "**Hi**\\x1b]0;title\\x07\n")
    assert done.stderr.startswith("* get_time()\n")
    assert "Hmm" not in done.stderr


def test_piped_input_is_a_prompt_a_line_or_goes_with_e(desk, mock):
    assert desk.ok(stdin="\ufeffOne\r\n\r\nTwo\nexit\nThree\n") == "Hello there\n" * 2
    assert [each["content"] for each in mock.last.body["messages"][1::2]] == ["One", "Two"]
    desk.ok("-e", "Review", stdin="a\nb\n")
    assert mock.last.body["messages"][1]["content"].endswith("a\nb\n\n\nReview")


def test_flags_shape_the_request(desk, mock):
    desk.providers(main="openai", second="openai")
    mock.always(Answer(thought="Hmm"))
    flags = (
        "--temperature",
        0,
        "--max-tokens",
        9,
        "--system-prompt",
        "Be odd",
        "--reasoning",
        "low",
    )
    done = desk.run(*flags, "--notools", "--thinking", "--stats", stdin="/provider next\nHi\n")
    sent = mock.last.body
    assert (sent["model"], sent["temperature"], sent["max_tokens"]) == ("second-1", 0, 9)
    assert (sent["messages"][0]["content"], sent["reasoning_effort"]) == ("Be odd", "low")
    assert "tools" not in sent
    assert done.stderr.startswith("Hmm\n[11 tokens in, 7 out, ")


def test_a_provider_with_no_model_gets_the_first_that_it_lists(desk, mock):
    flags = ("--backend", "openai", "--api-base", f"{mock.url}/v1", "--api-key", KEY)
    printed = desk.ok(*flags, stdin="Hi\n/model list\n/model mock-2\nHi\n")
    assert "mock-1\nmock-2\nModel: mock-2" in printed
    assert [each.body["model"] for each in mock.requests if each.body] == ["mock-1", "mock-2"]


def test_files_and_images_are_attached(desk, mock):
    (desk.folder / "a.txt").write_bytes(b"\xef\xbb\xbfnotes\r\n")
    (desk.folder / "b.png").write_bytes(b"\xff\xd8\xff really a JPEG")
    desk.ok("-a", "a.txt", stdin="/attach b.png\nLook\n")
    text, image, prompt = mock.last.body["messages"][1]["content"]
    assert (text["text"], prompt["text"]) == ("Contents of a.txt:\n\nnotes\n", "Look")
    assert image["image_url"]["url"].startswith("data:image/jpeg;base64,")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["-e", " "], "is empty"),
        (["-e", "Hi", "-a", "none.txt"], "none.txt: No such file"),
        (["-e", "Hi", "-a", "/bin/sh"], "not UTF-8 text"),
        (["-e", "Hi", "--disable-tools", "shel"], "Did you mean 'shell'?"),
        (["-e", "Hi", "--system-prompt-file", "/dev/null"], "/dev/null is empty"),
        (["-e", "Hi", "--port", "1"], "Add --server"),
        (["--server", "-e", "Hi"], "--prompt is for a session"),
        (["-e", "Hi", "-p", "mian"], "Did you mean 'main'?"),
        (["tools", "disable", "shel"], "Did you mean 'shell'?"),
        (["tools", "allow", "net", "a.lan/path"], "HOST:PORT"),
    ],
)
def test_a_mistake_is_named_and_no_model_is_called(desk, mock, arguments, advice):
    assert advice in desk.home.error(*arguments, cwd=desk.folder)
    assert not mock.requests


def test_a_providers_failure_has_its_own_exit_code(desk, mock):
    mock.once(refusal(401, f"Bad key {KEY}"))
    done = desk.run(stdin="One\nTwo\n")
    assert (done.returncode, done.stdout) == (2, "Hello there\n")
    assert done.stderr.count("\n") == 1
    assert "shepherd provider main set api_key" in done.stderr


def test_with_no_provider_a_script_is_told_what_to_do(home):
    assert "shepherd provider add" in home.error("-e", "Hi")


def test_with_no_provider_a_person_is_walked_through_adding_one(home, mock):
    with Screen(home, home.path) as screen:
        for question, answer in (("Number", "6"), ("address", "oops"), ("must look", mock.url)):
            screen.answer(question, answer)
        screen.answer("API key", KEY)
        screen.answer("The model", "m")
        screen.answer("/help lists", "Hi")
        assert KEY not in screen.wait_for("Hello there") + home.config.read_text()
    assert mock.last.headers["Authorization"] == f"Bearer {KEY}"


def test_tools_are_switched_by_saved_rules_then_flags_then_slash_commands(desk, mock):
    desk.ok("tools", "disable", "http_*", "execute_command")
    desk.ok("tools", "http_get", "enable")
    off = {row["name"] for row in desk.home.json("tools") if not row["enabled"]}
    assert off == {"http_post", "http_put", "http_delete", "shell"}
    assert "There is no tool 'shell'" in desk.call("shell", {"command": "true"})
    flags = ("--disable-tools", "*", "--enable-tools", "read,json_p*")
    desk.ok(*flags, stdin="Hi\n/tools disable read\n/tools enable shell\nHi\n")
    assert [offered(each) for each in mock.requests[-2:]] == [
        ["read", "json_parse"],
        ["shell", "json_parse"],
    ]


def test_slash_commands_are_the_subcommands(desk, mock):
    for words in ("provider list", "config show", "provider main show", "alias", "tools list"):
        assert desk.ok(stdin=f"/{words}") == desk.ok(*words.split())
    desk.ok(stdin='/config system_prompt "Be odd"\n/etc/hosts is what?\n')
    assert [each["content"] for each in mock.last.body["messages"]] == [
        "Be odd",
        "/etc/hosts is what?",
    ]


def test_a_broken_edit_of_the_config_does_not_end_the_session(desk):
    chat = desk.chat()
    chat.say("One")
    desk.home.config.write_text("{")
    events = chat.say("Two")
    assert ("not valid JSON" in events[0]["content"], events[-1]["outcome"]) == (True, "answered")


def test_edit_system(desk, mock):
    (desk.folder / "saved").write_bytes(b"\xef\xbb\xbfOne\r\nTwo\r\n")
    assert "Saved" in desk.ok("edit-system", EDITOR="cp saved")
    assert "unchanged" in desk.ok("edit-system", EDITOR="true")
    assert "failed" in desk.home.error("edit-system", EDITOR="false")
    desk.ok("-e", "Hi")
    assert mock.last.body["messages"][0] == {"role": "system", "content": "One\nTwo"}


def test_json_lines(desk, mock):
    desk.ok("provider", "main", "price", 1, 2)
    reply = calling(("read", {"path": "none"}))
    mock.once(reply, Answer(["Hi"]))
    done = desk.run("--json", stdin='oops\n{"content": " "}\n{"type": "user", "content": "Go"}\n')
    first, second, *events = map(json.loads, done.stdout.splitlines())
    call, error = {"name": "read", "id": reply.calls[0][0]}, "No such file or directory: none"
    assert (done.returncode, first["type"], "line 1" in first["message"]) == (1, "error", True)
    assert second == {"type": "error", "message": "Line 2 has no content."}
    assert events == [
        {"type": "end_turn", "turns": 1, "total_tokens": 18, "cost_usd": 0.000025},
        {"type": "tool_use", **call, "params": {"path": "none"}},
        {"type": "tool_result", **call, "success": False, "summary": error, "error": error},
        {"type": "text", "content": "Hi"},
        {"type": "end_turn", "turns": 2, "total_tokens": 36, "cost_usd": 0.00005},
        {"type": "done", "outcome": "answered", "total_tokens": 36, "cost_usd": 0.00005},
    ]
    assert [(row["key"], row["calls"]) for row in desk.home.json("usage")] == [("(owner)", 2)]
    assert [row["detail"] for row in desk.home.json("audit")] == ["read failed"]


def test_approvals_once_no_and_always(desk, mock):
    (desk.home.path / "notes").write_text("mine")
    read = ("read", {"path": "../notes"})
    command = ("shell", {"command": "cat ../notes", "also_read": ["../notes"]})
    for call in (command, read, read, read):
        mock.once(calling(call), Answer())
    shown = desk.ok(stdin="1\nwhat\no\n2\nn\n3\nAlways\n4\n", SHEPHERD_INTERACTIVE="1")
    assert shown.count(f"wants to read {desk.home.path}/notes") == 3
    assert [text == "mine" for text in results(mock.last)] == [True, False, True, True]
    assert desk.call(*read) == "mine"
    desk.ok("tools", "revoke", "read", "../notes")
    assert "needs approval" in desk.call(*read)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("/provider use none", "Unknown provider 'none'"),
        ("/config strming", "Did you mean 'streaming'?"),
        ("/prov main set api_key made-up", "Did you mean /provider?"),
    ],
)
def test_a_mistaken_command_goes_to_no_model(desk, mock, line, advice):
    assert advice in desk.home.error(stdin=line)
    assert not mock.requests


@pytest.mark.parametrize("text", ["/tools allow write /srv", "exit"])
def test_the_text_after_e_is_never_a_command(desk, mock, text):
    desk.ok("-e", text)
    assert mock.last.body["messages"][-1]["content"] == text


def test_input_from_a_socket_is_attached_too(desk, mock):
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(b"the diff")
    with theirs:
        command = [desk.home.command, "-e", "Review"]
        subprocess.run(command, stdin=theirs, env=desk.home.env, cwd=desk.folder, check=True)
    assert "the diff" in mock.last.body["messages"][-1]["content"]


def test_the_servers_setting_does_not_change_the_terminal(desk):
    desk.home.configure(server_tools=True)
    assert desk.call("shell", {"command": "pwd"}) == f"{desk.folder}\n"


def test_an_alias_stands_wherever_a_provider_does_and_fails_over(desk, mock):
    down = provider(mock, "openai", "down", model="d", base_url="http://127.0.0.1:1/v1")
    desk.home.configure(providers=[down, provider(mock, "openai", "up", model="u")])
    desk.ok("alias", "add", "smart", "down", "up")
    failed = desk.run("-e", "Hi")
    assert (failed.returncode, "Provider 'down', at 127.0.0.1," in failed.stderr) == (2, True)
    assert (
        desk.ok("-p", "smart", "-e", "Hi") == desk.ok("-m", "smart", "-e", "Hi") == "Hello there\n"
    )
    server = desk.host()
    desk.ok("provider", "use", "smart")
    desk.ok("ctl", "reload")
    assert server.post("/request", {"prompt": "Hi"}).json()["success"]
    assert server.get("/session").json()["status"]["provider"] == "smart"
    assert desk.ok("-e", "Hi") == "Hello there\n"


def test_a_key_goes_to_no_vendor_that_was_not_named(desk):
    assert "Add --backend" in desk.home.error("-m", "claude-x", "--api-key", "sk-ant-x", "-e", "Hi")


def test_a_gateways_trouble_with_its_own_key_is_not_blamed_on_ours(desk, mock):
    mock.always(refusal(401, "No"))
    flags = ("--backend", "openai", "--api-base", f"{desk.home.serve().url}/v1", "-m", "m")
    assert "Your own key is fine" in desk.run(*flags, "-e", "Hi").stderr
    assert "refused its key" in desk.run(*flags, "--api-key", "sk-shep-wrong", "-e", "Hi").stderr
