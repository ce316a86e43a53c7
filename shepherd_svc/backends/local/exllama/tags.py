"""Splits a model's raw words into reasoning, text and tool calls, as they come."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, Literal

from shepherd_svc.chat.events import CallDelta, CallStart, Delta, ReasoningDelta, TextDelta
from shepherd_svc.wire.replies import new_id

_State = Literal["opening", "reasoning", "text", "call"]
_THINK, _THOUGHT = "<think>", "</think>"
# How a call begins and ends: Hermes and Qwen, Mistral, Llama 3. With no end, it runs to the last.
_CALL_MARKS = {"<tool_call>": "</tool_call>", "[TOOL_CALLS]": "", "<|python_tag|>": ""}
# Llama 3 also answers with the bare object.
_BARE_CALL = "{"
# The newer of Mistral's two forms.
_NAMED_CALL = re.compile(r"\s*([\w-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](\{.*\})\s*", re.DOTALL)


class TagReader:
    def __init__(self, prompt: str, tools: Collection[str]) -> None:
        """Some templates open the reasoning themselves, at the end of the prompt."""
        self.calls = 0
        self._tools = tools
        self._state: _State = "reasoning" if prompt.rstrip().endswith(_THINK) else "opening"
        self._held = self._mark = ""
        self._call: list[str] = []
        self._follows_a_tag = False

    def read(self, words: str) -> Iterator[Delta]:
        self._held += words
        state = None
        while state != self._state:
            state = self._state
            yield from getattr(self, f"_in_{state}")()

    def end(self) -> Iterator[Delta]:
        if self._state == "call":
            yield from self._finish_call(self._held, "")
        elif self._held:
            yield (ReasoningDelta if self._state == "reasoning" else TextDelta)(self._held)

    def _in_opening(self) -> Iterator[Delta]:
        begun = self._held.lstrip()
        if begun.startswith(_THINK):
            self._state, self._held = "reasoning", begun.removeprefix(_THINK)
        elif self._tools and begun.startswith(_BARE_CALL):
            self._state, self._mark = "call", ""
        elif not _THINK.startswith(begun):
            self._state = "text"
        yield from ()

    def _in_reasoning(self) -> Iterator[Delta]:
        words, mark = self._take_until([_THOUGHT])
        yield from [ReasoningDelta(words)] if words else ()
        if mark:
            self._state, self._follows_a_tag = "opening", True

    def _in_text(self) -> Iterator[Delta]:
        words, mark = self._take_until(_CALL_MARKS if self._tools else ())
        if words := words.lstrip() if self._follows_a_tag else words:
            self._follows_a_tag = False
            yield TextDelta(words)
        if mark:
            self._state, self._mark = "call", mark

    def _in_call(self) -> Iterator[Delta]:
        ending = _CALL_MARKS.get(self._mark)
        words, mark = self._take_until([ending] if ending else ())
        self._call.append(words)
        if mark and _is_in_a_string("".join(self._call)):
            self._call.append(mark)
            yield from self._in_call()
        elif mark:
            self._state = "text"
            yield from self._finish_call("", mark)

    def _finish_call(self, rest: str, ending: str) -> Iterator[Delta]:
        """What is no call after all stays text."""
        written, self._call = "".join(self._call) + rest, []
        calls = _calls_in(written)
        if not self._mark and not all(name in self._tools for name, _ in calls):
            calls = []  # an answer in JSON, which happens to have a name
        self._follows_a_tag = bool(calls)
        if not calls:
            yield TextDelta(self._mark + written + ending)
        for name, arguments in calls:
            yield CallStart(self.calls, new_id("call_"), name)
            yield CallDelta(self.calls, arguments)
            self.calls += 1

    def _take_until(self, marks: Collection[str]) -> tuple[str, str]:
        """The words before a mark, and that mark. What may be the start of one stays held."""
        held = self._held
        if marks and (found := re.search("|".join(map(re.escape, marks)), held)):
            self._held = held[found.end() :]
            return held[: found.start()], found[0]
        begun = (n for mark in marks for n in range(1, len(mark)) if held.endswith(mark[:n]))
        safe = len(held) - max(begun, default=0)
        self._held = held[safe:]
        return held[:safe], ""


def _is_in_a_string(written: str) -> bool:
    return bool(re.sub(r"\\.", "", written).count('"') % 2)


def _calls_in(written: str) -> list[tuple[str, str]]:
    named = [_NAMED_CALL.fullmatch(each) for each in written.split("[TOOL_CALLS]")]
    if all(named):
        return [(each[1], each[2]) for each in named if each]
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        found = json.loads(written, strict=False)
        return [_call(each) for each in (found if isinstance(found, list) else [found])]
    return []


def _call(call: Any) -> tuple[str, str]:
    if not isinstance(name := call["name"], str):
        raise TypeError
    arguments = call.get("arguments", call.get("parameters", {}))
    return name, arguments if isinstance(arguments, str) else json.dumps(arguments)
