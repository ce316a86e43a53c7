"""A Messages reply, whole or streamed, read into deltas."""

import re
from collections.abc import Iterator

from msgspec import Raw, Struct, json

from shepherd_svc.chat.events import Delta, Reason, ReasoningDelta, Signed, TextDelta, Usage
from shepherd_svc.chat.messages import Signature
from shepherd_svc.wire.faults import classify
from shepherd_svc.wire.freeform import ABSENT, raw_text
from shepherd_svc.wire.replies import Progress, ReplyReader

FAMILY = "anthropic"
NOTABLE = re.compile(rb'"(?:message_|error")')

_REASONS = {
    "max_tokens": Reason.LENGTH,
    "model_context_window_exceeded": Reason.LENGTH,
    "tool_use": Reason.TOOL_CALLS,
    "refusal": Reason.FILTERED,
}


class _Details(Struct):
    thinking_tokens: int | None = None
    ephemeral_1h_input_tokens: int | None = None
    web_search_requests: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None
    cache_creation: _Details | None = None
    server_tool_use: _Details | None = None
    speed: str | None = None


class _Outline(Struct):
    """A whole message, or an event that nests the same fields."""

    type: str = ""
    id: str = ""
    model: str = ""
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: _Usage | None = None
    message: "_Outline | None" = None
    delta: "_Outline | None" = None


_OUTLINE = json.Decoder(_Outline)
_NO_DETAILS = _Details()


def glance(data: bytes, progress: Progress) -> bool:
    event = _OUTLINE.decode(data)
    if event.type == "error":
        raise classify(200, data, FAMILY)
    message = event.message or event
    progress.id = progress.id or message.id
    progress.model = progress.model or message.model
    if message.usage:
        progress.usage = _updated(progress.usage or Usage(), message.usage)
    ending = event.delta or event
    if ending.stop_reason:
        progress.reason = _REASONS.get(ending.stop_reason, Reason.STOP)
        progress.stop_sequence = ending.stop_sequence
    progress.done = progress.done or event.type == "message_stop"
    return False


def _updated(known: Usage, new: _Usage) -> Usage:
    """Figures are cumulative, and a later event may leave some out."""
    cached = new.cache_read_input_tokens or known.cached
    written = new.cache_creation_input_tokens or known.cache_written
    fresh = new.input_tokens or known.input - known.cached - known.cache_written
    thinking = (new.output_tokens_details or _NO_DETAILS).thinking_tokens or known.reasoning
    output, service = new.output_tokens or known.output, new.speed or known.service
    extras = dict(known.extras)
    if for_an_hour := (new.cache_creation or _NO_DETAILS).ephemeral_1h_input_tokens:
        extras["cache_write_1h"] = for_an_hour
    if searches := (new.server_tool_use or _NO_DETAILS).web_search_requests:
        extras["web_searches"] = searches
    asked = fresh + cached + written
    return Usage(asked, output, cached, written, thinking, False, service, tuple(extras.items()))


class _Block(Struct):
    """A content block, or a delta of one."""

    type: str = ""
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    data: str = ""
    id: str = ""
    name: str = ""
    input: Raw = ABSENT
    partial_json: str = ""


class _Event(Struct):
    index: int = 0
    content_block: _Block | None = None
    delta: _Block | None = None


class _Message(Struct):
    content: list[_Block]


_EVENT = json.Decoder(_Event)
_MESSAGE = json.Decoder(_Message)


class Reader(ReplyReader):
    def __init__(self, issuer: str) -> None:
        super().__init__(issuer)
        self._call_of_block: dict[int, int] = {}

    def chunk(self, data: bytes) -> Iterator[Delta]:
        event = _EVENT.decode(data)
        if block := event.content_block:
            yield from self.fill_empty_calls()
            if block.type == "tool_use":
                self._call_of_block[event.index] = self.calls
                arguments = raw_text(block.input)  # a placeholder, except from some imitators
                yield from self.whole_call(
                    block.id, block.name, "" if arguments == "{}" else arguments
                )
            yield from self._prose(block)
        elif event.delta and event.index in self._call_of_block:
            yield from self.add_arguments(
                self._call_of_block[event.index], event.delta.partial_json
            )
        elif event.delta:
            yield from self._prose(event.delta)

    def whole(self, body: bytes) -> Iterator[Delta]:
        for block in _MESSAGE.decode(body).content:
            if block.type == "tool_use":
                yield from self.whole_call(block.id, block.name, raw_text(block.input))
            yield from self._prose(block)

    def _prose(self, block: _Block) -> Iterator[Delta]:
        if block.text:
            yield TextDelta(block.text)
        if block.thinking:
            yield ReasoningDelta(block.thinking)
        if block.signature:
            yield Signed(Signature(self.issuer, block.signature))
        if block.type == "redacted_thinking":
            yield Signed(Signature(self.issuer, block.data, redacted=True))
