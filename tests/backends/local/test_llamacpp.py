"""Supervision, with a stand-in for llama-server. tests/real runs the real one."""

import json
import sys

import psutil
import pytest

from tests.support.shepherd import until

STAND_IN = """
import http.server, json, os, socketserver, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if b"broken" in open(options["--model"], "rb").read():
    sys.exit("error loading model: tensor is cut off")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
        facts = {"options": options, "env": dict(os.environ), "pid": os.getpid()}
        self.wfile.write(json.dumps(facts).encode())
    do_POST = do_GET

socketserver.UnixStreamServer(sys.argv[-1], Handler).serve_forever()
"""


@pytest.fixture
def local(home):
    engine = home.path / "llama-server"
    engine.write_text(f"#!{sys.executable}{STAND_IN}")
    engine.chmod(0o755)
    home.env["PATH"] = str(home.path)
    (home.path / "tiny.gguf").write_bytes(b"GGUF")
    return home


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_engine_gets_its_options_and_none_of_our_secrets(local):
    server = local.serve(
        "-m", "tiny.gguf", "--context-size", "512", "--gpu-layers", "0", OPENAI_API_KEY="made-up"
    )
    facts = server.chat().json()
    assert (
        facts["options"].items()
        >= {"--alias": "tiny", "--ctx-size": "512", "--n-gpu-layers": "0"}.items()
    )
    assert "made-up" not in json.dumps(facts)
    assert server.stop() == 0
    assert is_gone(facts["pid"])


def test_an_engine_that_dies_is_started_again(local):
    server = local.serve("-m", "tiny.gguf")
    first = server.chat().json()["pid"]
    psutil.Process(first).kill()
    until(lambda: server.chat().json().get("pid", first) != first)


@pytest.mark.skipif(sys.platform != "linux", reason="needs PR_SET_PDEATHSIG")
def test_a_killed_shepherd_leaves_no_engine(local):
    server = local.serve("-m", "tiny.gguf")
    engine = server.chat().json()["pid"]
    server.process.kill()
    until(lambda: is_gone(engine))


@pytest.mark.parametrize(
    ("content", "words"), [(b"<html>", "not a GGUF"), (b"GGUF broken", "cut off")]
)
def test_a_bad_model_stops_the_start_with_its_cause(local, content, words):
    (local.path / "tiny.gguf").write_bytes(content)
    assert words in local.error("-m", "tiny.gguf", "--server", "--port", "0")


def test_a_reload_keeps_the_loaded_model_unless_its_options_change(local):
    local.ok("provider", "add", "tiny", "-m", "tiny.gguf")
    server = local.serve()
    first = server.chat().json()["pid"]
    local.ok("provider", "tiny", "set", "temperature", "0.5")
    until(lambda: "was reloaded" in server.log)
    assert server.chat().json()["pid"] == first
    local.ok("provider", "tiny", "set", "context_size", "64")
    until(lambda: server.chat().json()["options"].get("--ctx-size") == "64")
    until(lambda: is_gone(first))
