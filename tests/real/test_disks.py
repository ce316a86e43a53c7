"""A state folder on a disk that fills up, or turns read-only."""

import contextlib
import subprocess

import pytest

from tests.support.shepherd import until

pytestmark = pytest.mark.real


def mount(*words):
    subprocess.run(["mount", *words], check=True)


@pytest.fixture
def disk(desk):
    desk.home.data.mkdir(parents=True, exist_ok=True)
    mount("-t", "tmpfs", "-o", "size=4m,mode=700", "none", desk.home.data)
    yield desk.home.data
    subprocess.run(["umount", "--lazy", desk.home.data], check=True)


def test_a_full_disk_loses_nothing_that_was_acknowledged(desk, disk):
    key, server = desk.home.key("ada"), desk.host("--server", "--context-size", 9000)
    assert server.post("/request", {"prompt": "Before"}).json()["success"]
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    refused = server.post("/request", {"prompt": "During " * 9000, "async": True})
    assert (refused.status_code, "disk is full" in refused.text) == (503, True)
    assert "full" in desk.home.error("apikey", "add", "bo")
    assert "No space" in desk.home.error("-c", disk / "config.json", "config", "set", "retries", 2)
    assert "Make room" in desk.run("doctor").stdout
    assert all(server.chat(key).status_code == 200 for _ in range(20))
    until(lambda: server.get("/ready").status_code == 503)
    (disk / "filler").unlink()
    until(lambda: server.get("/ready").status_code == 200)
    assert server.post("/request", {"prompt": "After"}).json()["success"]
    server.stop()
    said = desk.ok("session", "show", "server")
    assert [word in said for word in ("Before", "During", "After")] == [True, False, True]
    assert {each["key"]: each["calls"] for each in desk.home.json("usage")}["ada"] == 20


def test_a_read_only_folder_is_named(desk, disk):
    desk.ok("-s", "kept", "-e", "Before")
    desk.home.key("ada")
    mount("-o", "remount,ro", disk)
    for line in ("--server --port 0", "-e Hi", "apikey add bo", "sched add a @daily Hi"):
        words = desk.home.error(*line.split())
        assert str(disk) in words
        assert "can be written" in words
    assert "can't be written" in desk.run("doctor").stdout
    desk.ok("backup", "b")
    assert "sessions.db" in desk.ok("restore", "--check", "b")
    mount("-o", "remount,rw", disk)
    assert "Before" in desk.ok("session", "show", "kept")
