from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import pytest

from tests.support.assistant import calling
from tests.support.shepherd import events_of, free_port, until
from tests.support.upstream import refusal, stalled_stream
from tests.support.viewer import Viewer, echo, kinds, post, queue, said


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


def test_an_unanswered_prompt_is_never_joined_to_anothers(desk, mock):
    barred = desk.home.key("barred", "--grant", "session", "--models", "other")
    key, server = desk.home.key("k", "--grant", "session"), desk.host("--context-size", 100_000)
    server.post("/request", {"prompt": "Refused"}, barred)
    mock.once(refusal(500, "Down"))
    server.post("/request", {"prompt": "Failed"}, key)
    post(server, "Mine")
    asked = [each["content"] for each in mock.last.body["messages"] if each["role"] == "user"]
    assert asked == ["Failed", "Mine"]
