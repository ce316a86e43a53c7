import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import openai
import pytest

from shepherd_svc.frontends.api_server.routes import _FIXED
from tests.support.assistant import calling, results
from tests.support.replies import Answer
from tests.support.shepherd import Home, events_of, free_port, until
from tests.support.upstream import refusal, stalled_stream
from tests.support.viewer import Viewer, echo, gated, kinds


def post(server, prompt, key=None, **fields):
    return server.post("/request", {"prompt": prompt, **fields}, key)


def queue(server, prompt, key=None, **fields):
    return post(server, prompt, key, **{"async": True}, **fields).json()


def said(server, role="user", path="/session"):
    return [each["content"] for each in server.get(path).json()["messages"] if each["role"] == role]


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


def test_an_idempotency_key_runs_a_prompt_once(desk, mock):
    server = desk.host()
    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(lambda _: post(server, "Hi", idempotency_key="k").json(), range(5)))
    assert {reply["response"] for reply in replies} == {"Hello there"}
    server.stop()
    server = desk.host()
    again = server.post("/request", {"prompt": "Hi", "stream": True}, Idempotency_Key="k")
    assert kinds(events_of(again.text))[-3:] == ["delta", "response_complete", "done"]
    assert post(server, "Other", idempotency_key="k").status_code == 409
    assert (len(mock.requests), said(server)) == (1, ["Hi"])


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


def test_a_viewer_resumes_across_a_restart_with_no_gap_and_no_repeat(desk):
    server = desk.host()
    with Viewer(server) as whole, Viewer(server) as leaving:
        post(server, "One")
        seen, everything = leaving.until("delta"), whole.until()
    server.process.kill()
    server.process.wait()
    server = desk.host()
    everything += events_of(post(server, "Two", stream=True).text)[:-1]
    with Viewer(server, Last_Event_ID=str(leaving.ids[-1])) as back:
        assert seen + back.until() + back.until() == everything
    assert leaving.ids + back.ids == list(range(1, len(everything) + 1))
    with Viewer(server, Last_Event_ID="999") as lost:
        assert kinds(lost.until("reset")) == ["reset"]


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


@pytest.mark.parametrize("kill", [True, False])
def test_a_turn_that_a_stop_cuts_short_is_taken_up_without_repeating_its_call(desk, mock, kill):
    desk.home.configure(drain_timeout=0.2)
    server = desk.host()
    mock.once(calling(("shell", {"command": "echo ran >> mark"})), stalled_stream)
    with Viewer(server) as viewer:
        queue(server, "One")
        queue(server, "Two")
        viewer.until("delta")
    server.process.kill() if kill else desk.home.ok("ctl", "shutdown")
    server.process.wait(10)
    server = desk.host()
    until(lambda: said(server, "assistant") == ["", "Hello there", "Hello there"])
    assert (said(server), (desk.folder / "mark").read_text()) == (["One", "Two"], "ran\n")


def test_twenty_clients_post_while_the_server_is_killed_and_restarted(desk, mock):
    key, port, posted = desk.home.key("k", "--grant", "session"), free_port(), []
    server = desk.host("--nomemory", port=port)
    mock.always(echo)

    def client(number):
        with httpx.Client(
            base_url=server.url, headers=server.headers(key), trust_env=False, verify=False
        ) as http:
            for text in (f"{number}-{each}" for each in range(10)):
                body = {"prompt": text, "idempotency_key": text, "async": number % 2 == 0}

                def is_taken(body=body):
                    try:
                        return http.post("/request", json=body, timeout=30).status_code == 200
                    except httpx.TransportError:
                        return False

                until(is_taken, 50)
                posted.append(text)

    with ThreadPoolExecutor(20) as pool:
        clients = [pool.submit(client, number) for number in range(20)]
        for count in (30, 110, 150):
            until(lambda: len(posted) >= count, 40)  # noqa: B023
            server.process.kill()
            server.process.wait()
            server = desk.host("--nomemory", port=port)
        for each in clients:
            each.result()
    post(server, "Last")
    prompts = said(server)
    assert sorted(prompts) == sorted([*posted, "Last"])
    assert said(server, "assistant") == [f"Re: {text}" for text in prompts]
    assert [text for text in prompts if text.startswith("3-")] == [f"3-{n}" for n in range(10)]
    with Viewer(server, Last_Event_ID="0") as viewer:
        events = [event for _ in prompts for event in viewer.until()]
    assert [e["data"]["content"] for e in events if e["type"] == "message_added"] == prompts


def test_ctl(desk):
    assert "No server of yours" in desk.home.error("ctl", "status")
    one, two = desk.host(), desk.home.serve()
    assert "Add a port" in desk.home.error("ctl", "shutdown")
    assert desk.home.json("ctl", "status", one.port)["pid"] == one.process.pid
    desk.home.ok("ctl", "shutdown", two.port)
    assert two.process.wait(10) == 0
    desk.home.ok("ctl", "reload")
    desk.home.config.write_text("{")
    assert "not valid JSON" in desk.home.error("ctl", "reload")
    assert post(one, "Hi").json().get("error") is None


@pytest.mark.parametrize("stream", [False, True])
def test_an_api_server_in_front_sends_only_the_last_user_message(
    desk, mock, tmp_path_factory, stream
):
    key, server = desk.home.key("k", "--grant", "session"), desk.host()
    outer = Home(tmp_path_factory.mktemp("outer"))
    plain, granted = outer.key("plain"), outer.key("granted", "--grant", "session")
    front = outer.serve(*server.flags, "--api-key", key)
    assert "--grant session" in front.chat(plain).text
    mock.once(Answer(["Wait."], calling(("get_time", {})).calls), Answer(), refusal(500, "Down"))
    history = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    sdk = openai.OpenAI(base_url=f"{front.url}/v1", api_key=granted).chat.completions
    reply = sdk.create(
        model="m", messages=[*history, {"role": "user", "content": "Last"}], stream=stream
    )
    text = (
        "".join(c.choices[0].delta.content or "" for c in reply)
        if stream
        else reply.choices[0].message.content
    )
    assert text == "Wait.\n\n" * stream + "Hello there"
    with pytest.raises(openai.APIError, match="Down"):
        list(sdk.create(model="m", messages=history, stream=stream))
    assert said(server) == ["Last", "user"]
    outer.close()


def test_a_cli_server_in_front_of_another(desk, mock):
    inner = desk.host()
    assert post(desk.host(*inner.flags), "Hi").json()["response"] == "Hello there"
    assert said(inner) == ["Hi"]


def test_an_unanswered_prompt_is_never_joined_to_anothers(desk, mock):
    barred = desk.home.key("barred", "--grant", "session", "--models", "other")
    key, server = desk.home.key("k", "--grant", "session"), desk.host("--context-size", 100_000)
    server.post("/request", {"prompt": "Refused"}, barred)
    mock.once(refusal(500, "Down"))
    server.post("/request", {"prompt": "Failed"}, key)
    post(server, "Mine")
    asked = [each["content"] for each in mock.last.body["messages"] if each["role"] == "user"]
    assert asked == ["Failed", "Mine"]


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
