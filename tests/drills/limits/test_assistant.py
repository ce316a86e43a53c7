import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from shepherd_svc.agent.log import SessionLog
from shepherd_svc.chat.messages import Message, Text
from shepherd_svc.sched.schedules import Book, Terms, schedules_at
from shepherd_svc.sched.times import Timing
from tests.support.assistant import calling, results
from tests.support.replies import Answer
from tests.support.screen import Screen
from tests.support.shepherd import until
from tests.support.upstream import refusal, stalled_stream
from tests.support.viewer import Viewer, gated, kinds, post, queue, said

pytestmark = pytest.mark.drill
MIB = 1 << 20
WINDOW = ("--context-size", 100_000)
PNG = b"\x89PNG\r\n\x1a\n"


def text_of_size(size):
    return ("a few words " * (size // 12 + 1))[:size]


def for_ever(seen):
    seen.answer(calling(("get_time", {})))


@pytest.mark.parametrize("opening", [b"", PNG], ids=["text", "image"])
def test_an_attachment(desk, mock, opening):
    file = desk.folder / "file"
    file.write_bytes(opening + text_of_size(20 * MIB - len(opening)).encode())
    assert desk.ok(*WINDOW, "-a", file, "-e", "Look") == "Hello there\n"
    with file.open("ab") as growing:
        growing.truncate(4096 * MIB)
    assert "over 20 MiB" in desk.home.error("-a", file, "-e", "Look")
    assert len(mock.requests) == 1


def test_piped_input(desk):
    assert desk.ok(*WINDOW, stdin=text_of_size(20 * MIB - 1) + "\n") == "Hello there\n"
    assert "over 20 MiB" in desk.home.error("-e", "Look", stdin="x" * 200 * MIB)
    done = desk.run(stdin="x" * 200 * MIB + "\nNext\n")
    assert (done.returncode, done.stdout, "over 20 MiB" in done.stderr) == (
        1,
        "Hello there\n",
        True,
    )


def test_the_rounds_and_the_time_of_a_turn(desk, mock):
    mock.once(*[for_ever] * 99)
    assert desk.ok(*WINDOW, "-e", "Go") == "Hello there\n"
    mock.always(for_ever)
    done = desk.run(*WINDOW, "-e", "Go")
    assert (done.returncode, "100 rounds (max_tool_rounds)" in done.stderr) == (3, True)
    desk.home.configure(turn_timeout=1)
    mock.always(stalled_stream)
    done = desk.run("-e", "Go")
    assert (done.returncode, done.stdout, "turn_timeout" in done.stderr) == (3, "a\n", True)


def test_a_tool_result(desk, mock):
    for size, is_cut in ((45_000, False), (50 * MIB, True)):
        command = f"yes 'a few words' | head -c {size}"
        result = desk.call("shell", {"command": command}, "--context-size", 1_000_000)
        assert (len(result) < 4 * 12_100, "left out" in result) == (True, is_cut)


def test_retries_after_an_overflow(desk, mock):
    overflow = refusal(400, "Your input exceeds the context window of this model.")
    chat = desk.chat("--context-size", 1_000_000)
    for number in range(60):
        chat.say(f"{number} {text_of_size(4000)}")
    mock.reset()
    mock.always(overflow)
    assert (chat.say("Lost")[-1]["outcome"], 1 < len(mock.requests) <= 7) == ("failed", True)
    mock.reset()
    mock.once(overflow, Answer())
    assert chat.say("Next")[-1]["outcome"] == "answered"
    assert mock.requests[0].body["messages"][1]["content"].startswith("0 a few")


def test_the_tuis_scrollback(desk, mock):
    calls = [("json_parse", {"json": f"[{number}]"}) for number in range(700)]
    mock.once(calling(*calls), Answer(["Done."]))
    with Screen(desk.home, desk.folder, "--tui", *map(str, WINDOW)) as screen:
        screen.answer("Ctrl-D leaves", "Go")
        screen.wait_for("Done.")
        screen.press(*["PageUp"] * 25)
        assert '"[200]"' not in screen.wait_for('"[201]"')


@pytest.mark.parametrize(("size", "most"), [(10, 1000), (16 * MIB - 100, 16)])
def test_the_queue(desk, mock, size, most):
    server, gate = desk.host(*WINDOW), threading.Event()
    mock.once(gated(gate))
    queue(server, "Running")
    until(lambda: mock.requests)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: queue(server, "x" * size), range(most * 2)))
    assert sum(each["success"] for each in answers) == most
    refused = post(server, "x" * size)
    assert (refused.status_code, "1,000 prompts or 256 MiB" in refused.text) == (429, True)
    assert server.get("/status").json()["queue_depth"] == most
    server.process.kill()
    gate.set()


def test_named_sessions(desk):
    server = desk.host()
    with ExitStack() as viewers:
        for number in range(64):
            viewers.enter_context(Viewer(server, f"?session=s{number}"))
        refused = post(server, "Hi", session="more")
        assert (refused.status_code, "64 sessions" in refused.text) == (429, True)
    until(lambda: post(server, "Hi", session="more").status_code == 200)
    assert all(post(server, f"{n}", session=f"s{n}").json()["success"] for n in range(200))
    assert said(server, path="/session?session=s0") == ["0"]


@pytest.mark.parametrize(("deltas", "first"), [(19_990, "message_added"), (100_000, "reset")])
def test_the_events_that_are_kept(desk, mock, deltas, first):
    server = desk.host(*WINDOW)
    mock.once(Answer(["a "] * deltas))
    for prompt in ("One", "Two"):
        post(server, prompt)
    with Viewer(server, Last_Event_ID="0") as viewer:
        assert kinds(viewer.until())[0] == first
    assert said(server, "assistant")[0] == "a " * deltas


def test_a_turn_that_the_server_keeps_stopping_in(desk, mock):
    mock.always(stalled_stream)
    server = desk.host()
    queue(server, "Go", idempotency_key="k")
    for count in range(1, 6):
        until(lambda: len(mock.requests) == count)  # noqa: B023
        server.process.kill()
        server.process.wait()
        server = desk.host()
    assert "stopped 5 times" in post(server, "Go", idempotency_key="k").json()["error"]
    assert len(mock.requests) == 5


def test_what_a_client_is_given_of_the_past(desk, mock):
    server = desk.host(*WINDOW)
    mock.always(refusal(400, "No"))
    for _ in range(250):
        post(server, "Refused")
    assert len(server.get("/session?limit=9").json()["notes"]) == 200
    mock.always(Answer())
    for number in range(30):
        post(server, f"Number {number}.")
    attached = desk.run(*server.flags, SHEPHERD_INTERACTIVE="1")
    assert (attached.stdout.count("> Number"), attached.stderr) == (10, "")


def test_the_fields_of_the_protocol(desk, mock):
    server, gate = desk.host(*WINDOW), threading.Event()
    (desk.folder / "a").write_text("some words\n" * 1500)
    mock.once(calling(("read", {"path": "a"})), gated(gate))
    with Viewer(server) as viewer:
        assert queue(server, "Go", idempotency_key="k" * 200)["success"]
        assert len(viewer.until("tool_result")[-1]["data"]["output"]) == 6000
        viewer.until("delta")
        queue(server, text_of_size(MIB))
        assert len(viewer.until("queued")[-1]["data"]["preview"]) == 300
    assert "200 characters" in queue(server, "Go", idempotency_key="k" * MIB)["error"]
    gate.set()
    assert len(results(mock.requests[1])[0]) > 6000


@pytest.mark.parametrize(
    ("flags", "settings", "words"),
    [
        (("--timeout", "1s"), {}, "its --timeout"),
        ((), {}, "30 rounds (its --max-rounds)"),
        (("--max-tokens", 100), {}, "its 100 tokens"),
        ((), {"sched_daily_tokens": 100}, "sched_daily_tokens"),
        ((), {"sched_daily_usd": 0.1}, "sched_daily_usd"),
    ],
)
def test_a_scheduled_run(desk, mock, flags, settings, words):
    desk.ok("provider", "main", "price", 1000, 1000)
    desk.home.configure(**settings)
    desk.ok("sched", "add", "job", "@yearly", "Go", *flags)
    assert desk.ok("sched", "run", "job") == "Hello there\n"
    mock.always(stalled_stream if "--timeout" in flags else for_ever)
    done = desk.run("sched", "run", "job")
    assert (done.returncode, words in done.stderr) == (3, True)


def test_the_schedules_of_a_set(desk):
    with schedules_at(desk.home.data / "schedules.db") as db, db:
        for number in range(999):
            Book(db, "default").insert(f"job{number}", Terms(Timing("@yearly"), "Go"), "enabled")
    assert "60 characters" in desk.home.error("sched", "add", "n" * 9999, "@yearly", "Go")
    for size, limit in ((105_000, "100,000"), (10 * MIB, "110,000")):
        assert limit in desk.home.error(stdin=f"/sched add long @yearly {'x' * size}")
    desk.ok("sched", "add", "n" * 60, "@yearly", "x" * 100_000)
    assert "1,000 schedules" in desk.home.error("sched", "add", "more", "@yearly", "Go")


def test_the_schedules_that_are_copied_from_the_cpp_shepherd(desk):
    entries = [{"name": f"job{n}", "cron": "0 0 1 1 *", "prompt": "Go"} for n in range(10_000)]
    desk.home.configure(schedulers=[{"name": "default", "schedules": entries}])
    done = desk.run("sched", "list", "--json")
    assert (len(json.loads(done.stdout)), "1,000 schedules" in done.stderr) == (1000, True)


def test_the_log_of_a_job_that_runs_alone(desk):
    async def fill():
        log = SessionLog(desk.home.data / "sessions.db", "sched:job", desk.folder)
        for number in range(2000):
            await log.add(Message("user", [Text(f"Run {number}")]), "schedule job")
            await log.add(Message("assistant", [Text("Done")]))
        await log.close()

    asyncio.run(fill())
    desk.ok("sched", "add", "job", "@yearly", "Go", "--alone")
    desk.ok("sched", "run", "job")
    shown = desk.ok("session", "show", "sched:job")
    assert (shown.startswith("user: Run 1801"), shown.count("user: ")) == (True, 200)


def test_a_schedules_history_and_its_webhook(desk, other_mock):
    other_mock.always(refusal(500, "Down"))
    desk.ok("sched", "add", "job", "@yearly", "Go", "--webhook", other_mock.url)
    with schedules_at(desk.home.data / "schedules.db") as db, db:
        for _ in range(2000):
            Book(db, "default").note_run(1, time.time(), "due", "answered")
    done = desk.run("sched", "run", "job")
    assert (done.returncode, "not delivered" in done.stderr) == (2, True)
    history = desk.home.json("sched", "history", "--last", 9999)
    assert (len(history), history[-1]["delivery"]) == (200, "the webhook answered 500")
    assert len(other_mock.requests) == 3
