"""The assistant, on a real model."""

import json
import os
from pathlib import Path

import pytest

from tests.real.parts import ENGINE_PATH, MODEL
from tests.support.assistant import calling
from tests.support.replies import Answer

pytestmark = pytest.mark.real

LOCAL = ("-m", MODEL, "--threads", 1, "--parallel", 1, "--context-size", 1024, "--temperature", 0)
PATH = f"{ENGINE_PATH}:{os.environ['PATH']}"


def test_the_model_completes_a_tool_call(desk, mock):
    flags = ("--notools", "--enable-tools", "read", "--system-prompt", "Use the tools.")
    # So small a model has to be shown what a call looks like.
    for name, word in (("a.txt", "apple"), ("b.txt", "pear"), ("c.txt", "banana")):
        (desk.folder / name).write_text(word)
        if word != "banana":
            mock.once(calling(("read", {"path": name})), Answer([f"It says {word}."]))
            desk.ok(*flags, "-s", "shown", "-e", f"Read {name}")
    template = ("--chat-template", Path(__file__).with_name("chatml_tools.jinja"))
    asked = ("-s", "shown", "--max-tokens", 60, "--json", "-e", "Read c.txt")
    events = list(
        map(json.loads, desk.ok(*LOCAL, *template, *flags, *asked, PATH=PATH).splitlines())
    )
    assert [each["params"]["path"] for each in events if each["type"] == "tool_use"] == ["c.txt"]
    assert "banana" in "".join(each["content"] for each in events if each["type"] == "text")
