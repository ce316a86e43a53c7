import json
import socket
import threading

from shepherd_svc.frontends.api_server.routes import _FIXED
from tests.support.assistant import calling, results
from tests.support.replies import Answer
from tests.support.shepherd import events_of
from tests.support.upstream import refusal, stalled_stream
from tests.support.viewer import Viewer, echo, gated, kinds, post, queue, said


def test_the_cpp_protocol(desk, mock):
    (desk.folder / "a.txt").write_text("milk")
    server, reply = desk.host(), calling(("read", {"file_path": "a.txt"}))
    assert server.http.get("/health").json()["server_type"] == "cli"
    mock.once(reply, Answer(), refusal(400, "No"))
    with Viewer(server, X_Client_ID="me") as viewer:
        streamed = events_of(post(server, "Read", stream=True).text)
        assert (viewer.connected["client_id"], viewer.until()) == ("me", streamed[:-1])
        failed = post(server, "Fail")
        assert kinds(viewer.until()) == ["message_added", "error", "response_complete"]
    before_reply = ["message_added", "tool_call", "tool_result"]
    assert kinds(streamed) == [*before_reply, "delta", "delta", "response_complete", "done"]
    call = {
        "tool_call": "read",
        "parameters": {"file_path": "a.txt"},
        "tool_call_id": reply.calls[0][0],
    }
    assert (streamed[1]["data"], streamed[-2]["data"]["response"]) == (call, "Hello there")
    assert (failed.status_code, failed.json()["success"], failed.json()["error"]) == (
        500,
        False,
        "No",
    )
    assert server.post("/request", b"plain text").json()["response"] == "Hello there"
    assert server.post("/request", {}).json() == {"success": False, "error": "Missing prompt"}
    session = server.get("/session").json()
    assert [each["content"] for each in session["messages"]] == [
        "Read",
        "",
        "milk",
        "Hello there",
        "plain text",
        "Hello there",
    ]
    assert (
        session["messages"][1]["tool_calls"][0]["function"]["name"]
        == session["messages"][2]["tool_name"]
    )
    assert (session["success"], session["model"], type(session["context_size"])) == (
        True,
        "main-1",
        int,
    )
    assert (
        server.get("/status").json().items()
        >= {"processing": False, "queue_depth": 0, "messages": 6}.items()
    )
    assert server.post("/clear", {}).json() == {"success": True, "message": "Conversation cleared"}
    assert said(server) == []


def test_every_path_needs_the_grant_and_a_withdrawn_key_loses_its_stream(desk, mock):
    plain, granted = desk.home.key("plain"), desk.home.key("laptop", "--grant", "session")
    server = desk.host()
    for path, endpoint in _FIXED.items():
        if endpoint.page in ("session", "control"):
            method = endpoint.methods[0].decode()
            assert server.http.request(method, path).status_code == 401
            for key in (
                plain,
                server.record["models_key"],
                *[granted] * (endpoint.page == "control"),
            ):
                assert (
                    server.http.request(method, path, headers=server.headers(key)).status_code
                    == 403
                )
    assert "messages" not in server.get("/status", plain).json()
    assert "without --server" in server.chat(granted).text
    assert not mock.requests
    with Viewer(server, key=granted) as viewer:
        desk.home.ok("apikey", "remove", "laptop")
        assert kinds(viewer.until()) == ["error"]


def test_both_servers_share_a_port(desk):
    server = desk.host("--server")
    assert server.chat().status_code == post(server, "Hi").status_code == 200


def test_prompts_queue_in_order_name_their_sender_and_are_billed_to_it(desk, mock):
    keys = {name: desk.home.key(name, "--grant", "session") for name in ("ada", "bob")}
    server, gate = desk.host(), threading.Event()
    mock.once(gated(gate))
    mock.always(echo)
    with Viewer(server) as viewer:
        queue(server, "One", keys["ada"])
        viewer.until("delta")
        waiting = [queue(server, text, keys["bob"]) for text in ("Two", "Three", "Four")]
        assert [each["queue_position"] for each in waiting] == [1, 2, 3]
        assert server.get("/status").json()["current_request"] == "One"
        server.post("/cancel", {"prompt_id": waiting[1]["prompt_id"]})
        gate.set()
        assert post(server, "Five").json()["response"] == "Re: Five"
    asked = [(m["sender"], m["content"]) for m in server.get("/session").json()["messages"][::2]]
    assert asked == [("ada", "One"), ("bob", "Two"), ("bob", "Four"), ("(owner)", "Five")]
    server.stop()
    assert {row["key"]: row["calls"] for row in desk.home.json("usage")} == {
        "ada": 1,
        "bob": 2,
        "(owner)": 1,
    }


def test_cancel_stops_the_turn_and_leaving_does_not(desk, mock):
    server, gate = desk.host(), threading.Event()
    mock.once(stalled_stream, gated(gate))
    with Viewer(server) as viewer:
        queue(server, "One")
        viewer.until("delta")
        assert server.post("/cancel", {}).json()["cancelled"]
        assert viewer.until()[-1]["data"]["outcome"] == "stopped"
        assert mock.closed.acquire(timeout=10)
        with server.http.stream(
            "POST", "/request", json={"prompt": "Two", "stream": True}, headers=server.headers()
        ):
            viewer.until("delta")
        gate.set()
        assert viewer.until()[-1]["data"]["response"] == "Before after"


def test_a_viewer_that_does_not_read_stalls_nobody_and_misses_nothing(desk, mock):
    server, pieces = desk.host("--norag"), [f"{number:04}" * 2500 for number in range(1200)]
    mock.once(Answer(pieces))
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", server.port))
        slow.sendall(
            f"GET /updates HTTP/1.0\r\nAuthorization: Bearer {server.key}\r\n\r\n".encode()
        )
        lines = slow.makefile("rb")
        next(line for line in lines if b"connected" in line)
        assert post(server, "Go").json()["response"] == "".join(pieces)
        deltas = (json.loads(line[6:])["data"]["delta"] for line in lines if b'"delta"' in line)
        assert [next(deltas) for _ in pieces] == pieces


def test_sessions_by_name_and_paged_history(desk, mock):
    desk.ok("-s", "work", "-e", "In a terminal")
    server = desk.host()
    for number in range(5):
        post(server, f"Work {number}", session="work")
    post(server, "Main")
    page = server.get("/session?session=Work&limit=4").json()
    earlier = server.get(
        f"/session?session=work&limit=99&before={page['messages'][0]['id']}"
    ).json()
    prompts = [each["content"] for each in (earlier["messages"] + page["messages"])[::2]]
    assert (prompts, page["has_more"], earlier["has_more"]) == (
        [f"Work {n}" for n in range(5)],
        True,
        False,
    )
    assert said(server) == ["Main"]
    assert server.get("/session?limit=x").status_code == 400


def test_approvals_go_to_a_client_that_can_answer(desk, mock):
    (desk.home.path / "notes").write_text("mine")
    key, server = desk.home.key("laptop", "--grant", "session"), desk.host()
    mock.always(
        lambda seen: seen.answer(
            Answer()
            if seen.body["messages"][-1]["role"] == "tool"
            else calling(("read", {"path": "../notes"}))
        )
    )
    with Viewer(server):
        post(server, "Go")
        assert "shepherd tools allow read" in results(mock.last)[-1]
    with Viewer(server, "?approvals=1") as viewer:
        for who, answer, taken in (
            (key, "no", "no"),
            (key, "always", "once"),
            (None, "always", "always"),
        ):
            queue(server, "Go")
            asked = {"id": viewer.until("approval_request")[-1]["data"]["id"], "answer": answer}
            assert server.post("/approve", asked, who).json()["answer"] == taken
            assert server.post("/approve", asked, who).status_code == 404
            viewer.until()
            assert (results(mock.last)[-1] == "mine") == (answer != "no")
            assert ("allow_read" in desk.home.config.read_text()) == (taken == "always")


def test_commands_that_reach_beyond_the_session_are_local_only(desk, mock):
    lines = [
        *(
            "/provider add x openai",
            "/provider main set base_url http://a.test",
            "/provider main remove",
        ),
        *(
            "/config allow_read /",
            "/config",
            "/apikey add x",
            "/alias add x main",
            "/tools enable shell",
        ),
        *("/tools allow read /", "/edit-system", "/attach /etc/passwd", "/memory export /tmp/x"),
        *(
            "/memory facts --key k",
            "/memory stats --memory-db /tmp/x",
            "/provider list -c /etc/passwd",
        ),
        *("/sched add a @daily p --command id", "/sched add a @daily p --allow-read /var"),
        *("/sched add a @daily p --webhook http://a.test", "/session list", "/memory search -"),
    ]
    desk.providers(main="openai", second="anthropic")
    server, before = desk.host(), desk.home.config.read_text()
    assert [
        line for line in lines if server.post("/command", {"line": line}).status_code != 400
    ] == []
    assert (desk.home.config.read_text(), desk.home.json("sched")) == (before, [])
    for line in (
        "/sched add a @daily Hi",
        "/provider second use",
        "/tools",
        "/help",
        "/provider",
        "/cost",
    ):
        assert server.post("/command", {"line": line}).json()["output"]
    server.stop()
    post(desk.host(), "Hi")
    assert mock.last.body["model"] == "second-1"


def test_a_question_lapses_when_all_who_could_answer_have_left(desk, mock):
    server = desk.host("--context-size", 100_000)
    mock.once(calling(("read", {"path": "../notes"})))
    with Viewer(server) as watcher:
        with Viewer(server, "?approvals=1") as asked:
            server.post("/request", {"prompt": "Go", "async": True})
            asked.until("approval_request")
        assert watcher.until("approval_closed")[-1]["data"]["answer"] == "nobody"


def test_a_model_that_a_lone_provider_would_not_use_is_refused(desk):
    answer = desk.host("--server").post("/command", {"line": "/model big"}).json()
    assert "its set model, main-1" in answer["error"]
