"""A Chat Completions reply, whole or streamed, read into deltas."""

import re
from collections.abc import Iterator

from msgspec import Raw, Struct, json

from shepherd_svc.chat.events import Delta, Reason, ReasoningDelta, Signed, TextDelta, Usage
from shepherd_svc.chat.messages import Signature
from shepherd_svc.wire.faults import classify
from shepherd_svc.wire.freeform import ABSENT, given, raw_text
from shepherd_svc.wire.openai_family import FAMILY
from shepherd_svc.wire.replies import Progress, ReplyReader

# A finish reason that is not null, "error", or a usage's "prompt_tokens". Starting them all from
# one letter makes the search twice as fast.
NOTABLE = re.compile(rb'r(?:eason"\s*:\s*"|ror"|ompt_tokens")')

# Stands in for a signature where a server (DeepSeek, Kimi) wants its reasoning text back.
RETURN_AS_TEXT = "reasoning_content"

_REASONS = {
    "length": Reason.LENGTH,
    "model_length": Reason.LENGTH,
    "tool_calls": Reason.TOOL_CALLS,
    "content_filter": Reason.FILTERED,
}


class _Details(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    audio_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Ending(Struct):
    finish_reason: str | None = None


class _Outline(Struct):
    id: str | None = None
    model: str | None = None
    choices: list[_Ending] | None = None
    usage: _Usage | None = None
    service_tier: str | None = None
    error: Raw = ABSENT


_OUTLINE = json.Decoder(_Outline)
_NO_DETAILS = _Details()


def glance(data: bytes, progress: Progress) -> bool:
    if data == b"[DONE]":
        progress.done = True
        return False
    outline = _OUTLINE.decode(data)
    progress.id = progress.id or outline.id or ""
    progress.model = progress.model or outline.model or ""
    if usage := outline.usage:
        progress.usage = _usage(usage, outline.service_tier or "")
    reason = outline.choices[0].finish_reason if outline.choices else None
    if given(outline.error) or reason == "error":
        raise classify(200, data, FAMILY)
    if reason:
        progress.reason = _REASONS.get(reason, Reason.STOP)
        progress.choices_ended += len(outline.choices or ())
    return usage is not None and not outline.choices


def _usage(usage: _Usage, service: str) -> Usage:
    prompt = usage.prompt_tokens_details or _NO_DETAILS
    answer = usage.completion_tokens_details or _NO_DETAILS
    asked, written = usage.prompt_tokens or 0, usage.completion_tokens or 0
    reasoning = answer.reasoning_tokens or 0
    if usage.total_tokens == asked + written + reasoning:  # xAI counts reasoning apart
        written += reasoning
    cached, cache_written = prompt.cached_tokens or 0, prompt.cache_write_tokens or 0
    heard, spoken = prompt.audio_tokens or 0, answer.audio_tokens or 0
    audio = (("input_audio", heard), ("output_audio", spoken)) if heard or spoken else ()
    return Usage(asked, written, cached, cache_written, reasoning, False, service, audio)


class _Function(Struct):
    name: str | None = None
    arguments: Raw = ABSENT


class _Google(Struct):
    thought_signature: str | None = None


class _Extra(Struct):
    google: _Google | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: _Extra | None = None


class _Part(Struct):
    text: str = ""
    thinking: "list[_Part]" = []


class _Message(Struct):
    content: str | list[_Part] | None = None  # Mistral sends parts
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    extra_content: _Extra | None = None


class _Choice(Struct):
    delta: _Message | None = None
    message: _Message | None = None


class _Completion(Struct):
    choices: list[_Choice] | None = None


_COMPLETION = json.Decoder(_Completion)


class _Open(Struct):
    """The latest call under one of the upstream's indexes."""

    number: int
    id: str | None
    name: str
    # The last character of its arguments so far.
    tail: str = ""

    def goes_on_with(self, call_id: str | None, name: str, arguments: str) -> bool:
        """Some servers repeat the name in each fragment; Gemini's sends whole calls with no id."""
        if call_id:
            return call_id == self.id
        return name == self.name and not (self.tail == "}" and arguments[:1] in ("{", ""))


class Reader(ReplyReader):
    def __init__(self, issuer: str) -> None:
        super().__init__(issuer)
        self._latest: dict[int | None, _Open] = {}
        self._reasoning_to_sign = False

    def chunk(self, data: bytes) -> Iterator[Delta]:
        choices = None if data == b"[DONE]" else _COMPLETION.decode(data).choices
        message = (choices[0].delta or choices[0].message) if choices else None
        if message is None:
            return
        if reasoning := message.reasoning_content or message.reasoning:
            self._reasoning_to_sign = bool(message.reasoning_content)
            yield ReasoningDelta(reasoning)
        if self._reasoning_to_sign and (message.content or message.tool_calls):
            yield from self._sign_reasoning()
        if isinstance(message.content, list):
            for part in message.content:
                yield from (ReasoningDelta(inner.text) for inner in part.thinking if inner.text)
                if part.text:
                    yield TextDelta(part.text)
        elif text := message.content or message.refusal:
            yield TextDelta(text)
        if message.tool_calls:
            yield from self._google_signature(message.extra_content)
            for call in message.tool_calls:
                yield from self._call(call)

    def end(self, reason: Reason) -> Iterator[Delta]:
        if self._reasoning_to_sign:
            yield from self._sign_reasoning()
        yield from super().end(reason)

    def _call(self, call: _Call) -> Iterator[Delta]:
        function = call.function or _Function()
        name, raw = function.name or "", function.arguments
        is_object = given(raw) and not bytes(raw).startswith(b'"')  # as a few servers send them
        arguments = raw_text(raw) if is_object else json.decode(raw) if given(raw) else ""
        latest = self._latest.get(call.index)
        if latest is None or (name and not latest.goes_on_with(call.id, name, arguments)):
            yield from self._google_signature(call.extra_content)
            latest = self._latest[call.index] = _Open(self.calls, call.id, name)
            yield self.start_call(call.id, name)
        latest.tail = arguments.rstrip()[-1:] or latest.tail
        yield from self.add_arguments(latest.number, arguments)

    def _sign_reasoning(self) -> Iterator[Delta]:
        self._reasoning_to_sign = False
        yield Signed(Signature(self.issuer, RETURN_AS_TEXT))

    def _google_signature(self, extra: _Extra | None) -> Iterator[Delta]:
        if extra and extra.google and extra.google.thought_signature:
            yield Signed(Signature(self.issuer, extra.google.thought_signature))
