"""Writes a reply as blocks that open, grow and close one at a time.

Anthropic, Responses and Gemini clients can't take interleaved parts. A delta waits only while
another tool call's arguments are unfinished; everything else goes out at once.
"""

from abc import abstractmethod
from typing import assert_never

from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.chat.events import (
    CallDelta,
    CallStart,
    Delta,
    Finish,
    ReasoningDelta,
    ReplyPart,
    Signed,
    TextDelta,
)
from shepherd_svc.chat.messages import Reasoning, Text, ToolCall
from shepherd_svc.wire.freeform import parsed_arguments
from shepherd_svc.wire.replies import ReplyWriter, Wishes


class BlockWriter(ReplyWriter):
    def __init__(self, wishes: Wishes) -> None:
        super().__init__(wishes)
        self.index = -1
        self._part: ReplyPart | None = None
        self._pieces: list[str] = []
        self._call: int | None = None
        self._open_braces = 0
        self._pieces_tried = 0
        self._held: list[Delta] = []

    @abstractmethod
    def opened(self, part: ReplyPart) -> bytes: ...

    @abstractmethod
    def grew(self, part: ReplyPart, piece: str) -> bytes: ...

    @abstractmethod
    def closed(self, part: ReplyPart) -> bytes:
        """Only now does `part` hold all its text."""

    @abstractmethod
    def ended(self, finish: Finish) -> bytes: ...

    def delta(self, delta: Delta) -> bytes:
        if isinstance(delta, CallDelta) and delta.index == self._call:
            written = self._grow(delta.arguments)
            # Counting braces spares a long call from being parsed at every delta.
            self._open_braces += delta.arguments.count("{") - delta.arguments.count("}")
            if self._open_braces == 0 and self._call_is_whole():
                written += self._next_block()
            return written
        if self._call is not None:
            self._held.append(delta)
            return self._next_block() if self._call_is_whole() else b""
        match delta:
            case TextDelta():
                opening = b"" if isinstance(self._part, Text) else self._open(Text(""))
                return opening + self._grow(delta.text)
            case ReasoningDelta():
                opening = b"" if isinstance(self._part, Reasoning) else self._open(Reasoning(""))
                return opening + self._grow(delta.text)
            case Signed():
                part = self._part if isinstance(self._part, Reasoning) else Reasoning("")
                opening = b"" if part is self._part else self._open(part)
                part.signature = delta.signature
                return opening + self._close()
            case CallStart():
                opening = self._open(ToolCall(delta.id, delta.name, ""))
                self._call = delta.index
                return opening
            case CallDelta():
                if (
                    delta.arguments.strip()
                ):  # the client has the call, and would run it without this
                    raise ChatError(Fault.OUTAGE, "The model added to a tool call that was whole.")
                return b""
            case _:
                assert_never(delta)

    def finish(self, finish: Finish) -> bytes:
        written = []
        while self._part:
            written.append(self._next_block())
        return b"".join(written) + self.ended(finish)

    def _call_is_whole(self) -> bool:
        if len(self._pieces) == self._pieces_tried:
            return False
        self._pieces_tried = len(self._pieces)
        may_close = self._pieces[-1].rstrip()[-1:] in ("}", "")
        return may_close and parsed_arguments("".join(self._pieces)) is not None

    def _next_block(self) -> bytes:
        held, self._held = self._held, []
        return self._close() + b"".join([self.delta(delta) for delta in held])

    def _open(self, part: ReplyPart) -> bytes:
        closing = self._close()
        self._part = part
        self.index += 1
        return closing + self.opened(part)

    def _grow(self, piece: str) -> bytes:
        assert self._part
        self._pieces.append(piece)
        return self.grew(self._part, piece)

    def _close(self) -> bytes:
        part, text = self._part, "".join(self._pieces)
        self._part, self._pieces, self._call = None, [], None
        self._open_braces = self._pieces_tried = 0
        if part is None:
            return b""
        if isinstance(part, ToolCall):
            part.arguments = text
        else:
            part.text = text
        return self.closed(part)
