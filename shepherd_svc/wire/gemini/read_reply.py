"""A Gemini reply, read into deltas. A stream's chunks have the shape of a whole reply."""

import re
from collections.abc import Iterator

from msgspec import Raw, Struct, json

from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.chat.events import Delta, Reason, ReasoningDelta, Signed, TextDelta, Usage
from shepherd_svc.chat.messages import Signature
from shepherd_svc.wire.faults import classify
from shepherd_svc.wire.freeform import ABSENT, given, raw_text
from shepherd_svc.wire.replies import Progress, ReplyReader

FAMILY = "gemini"
NOTABLE = re.compile(rb'"(?:usageMetadata|finishReason|blockReason|error)"')

_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "LANGUAGE")
_REASONS = {
    "STOP": Reason.STOP,
    "MAX_TOKENS": Reason.LENGTH,
    **dict.fromkeys(_FILTERS, Reason.FILTERED),
    **dict.fromkeys([f"IMAGE_{name}" for name in _FILTERS], Reason.FILTERED),
}


class _Usage(Struct, rename="camel"):
    prompt_token_count: int = 0
    tool_use_prompt_token_count: int = 0
    cached_content_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0


class _Ending(Struct, rename="camel"):
    finish_reason: str | None = None
    block_reason: str | None = None


class _Outline(Struct, rename="camel"):
    response_id: str = ""
    model_version: str = ""
    candidates: list[_Ending] | None = None
    prompt_feedback: _Ending | None = None
    usage_metadata: _Usage | None = None
    error: Raw = ABSENT


_OUTLINE = json.Decoder(_Outline)


def glance(data: bytes, progress: Progress) -> bool:
    outline = _OUTLINE.decode(data)
    if given(outline.error):
        raise classify(200, data, FAMILY)
    progress.id = progress.id or outline.response_id
    progress.model = progress.model or outline.model_version
    if usage := outline.usage_metadata:
        progress.usage = Usage(
            usage.prompt_token_count + usage.tool_use_prompt_token_count,
            usage.candidates_token_count + usage.thoughts_token_count,
            cached=usage.cached_content_token_count,
            reasoning=usage.thoughts_token_count,
        )
    if outline.prompt_feedback and outline.prompt_feedback.block_reason:
        progress.reason = Reason.FILTERED
    elif outline.candidates and (reason := outline.candidates[0].finish_reason):
        progress.reason = _REASONS.get(reason, Reason.STOP)
    return False


class _Call(Struct):
    name: str
    id: str | None = None
    args: Raw = ABSENT


class _Part(Struct, rename="camel"):
    text: str = ""
    thought: bool = False
    thought_signature: str = ""
    function_call: _Call | None = None
    inline_data: Raw = ABSENT


class _Content(Struct):
    parts: list[_Part] = []


class _Candidate(Struct, rename="camel"):
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str = ""


class _Response(Struct):
    candidates: list[_Candidate] | None = None


_RESPONSE = json.Decoder(_Response)


class Reader(ReplyReader):
    _answering = False

    def chunk(self, data: bytes) -> Iterator[Delta]:
        for candidate in (_RESPONSE.decode(data).candidates or [])[:1]:
            for part in candidate.content.parts if candidate.content else ():
                yield from self._part(part)
            reason = candidate.finish_reason
            # No other API can say MALFORMED_FUNCTION_CALL and its like, and they are no success.
            if reason and reason not in _REASONS and reason != "FINISH_REASON_UNSPECIFIED":
                detail = f"Gemini ended its reply with {reason}. {candidate.finish_message}"
                raise ChatError(Fault.OUTAGE, detail.strip())

    def _part(self, part: _Part) -> Iterator[Delta]:
        if given(part.inline_data):
            message = "The model answered with an image or a file. Call it through Gemini's API."
            raise ChatError(Fault.BAD_REQUEST, message)
        if part.thought and part.text:
            yield ReasoningDelta(part.text)
        # One that trails the text is optional, and as a last, empty thinking block it would
        # hide the answer from clients that show only the last block.
        if part.thought_signature and (part.function_call or not self._answering):
            yield Signed(Signature(self.issuer, part.thought_signature))
        if call := part.function_call:
            yield from self.whole_call(call.id, call.name, raw_text(call.args))
        elif part.text and not part.thought:
            self._answering = True
            yield TextDelta(part.text)
