"""Writes one HTTP reply straight to the client's transport.

A stream's chunks come from the upstream connection's callback, where nothing can be awaited.
"""

import asyncio
import math
from collections.abc import Callable
from http.client import responses
from typing import Any

from aiohttp import web
from aiohttp.helpers import rfc822_formatted_time
from msgspec import json

from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.wire.dialect import ServedDialect
from shepherd_svc.wire.framing import BLANK_LINE, payload

JSON = b"application/json"
_EVENT_STREAM = b"text/event-stream"
# Waiting does not mend these, and the SDKs would retry them by their status.
_LASTING = (Fault.PROVIDER_AUTH, Fault.QUOTA, Fault.LOOP)


class Reply:
    def __init__(self, transport: asyncio.Transport, request: web.BaseRequest) -> None:
        self.headers = b""
        self.started = False
        self.keep_alive = request.keep_alive
        self.source: asyncio.ReadTransport | None = None
        self._transport = transport
        self._request = request
        self._farewell: Callable[[ChatError], bytes] | None = None
        self._chunked = self._ended = False

    def send(self, body: bytes, status: int = 200, kind: bytes = JSON) -> None:
        head = self._head(status, kind, b"Content-Length: %d\r\n" % len(body))
        self._ended = True
        if not self._transport.is_closing():
            self._transport.writelines((head, b"" if self._request.method == "HEAD" else body))

    def send_json(self, value: Any, status: int = 200) -> None:
        self.send(json.encode(value), status)

    def stream(
        self, source: asyncio.ReadTransport | None, farewell: Callable[[ChatError], bytes]
    ) -> None:
        self.source, self._farewell = source, farewell

    def write(self, data: bytes) -> None:
        transport = self._transport
        if transport.is_closing():
            return
        if not self.started:
            self._open(_EVENT_STREAM)
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end(self) -> None:
        if self._chunked and not self._ended and not self._transport.is_closing():
            self._transport.write(b"0\r\n\r\n")
        self._ended = True

    def fail(self, error: ChatError, dialect: ServedDialect) -> None:
        if self.started:
            if not self._ended and self._farewell and (event := self._farewell(error)):
                self.write(event)
            return
        if error.retry_after is not None and b"Retry-After:" not in self.headers:
            self.headers += b"Retry-After: %d\r\n" % math.ceil(error.retry_after)
        if error.fault in _LASTING and b"X-Should-Retry:" not in self.headers:
            self.headers += b"X-Should-Retry: false\r\n"
        if error.status == 401:
            self.headers += b"WWW-Authenticate: Bearer\r\n"
        original = error.original
        if original and original.family == dialect.family:
            self.send(original.body, error.status)
        else:
            self.send_json(dialect.error_body(error), error.status)

    def _open(self, kind: bytes) -> None:
        # An HTTP/1.0 client, such as nginx by default, reads until the connection closes.
        self._chunked = self._request.version >= (1, 1)
        self.keep_alive &= self._chunked
        lines = b"Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
        lines += b"Transfer-Encoding: chunked\r\n" if self._chunked else b""
        self._transport.write(self._head(200, kind, lines))

    def _head(self, status: int, kind: bytes, lines: bytes) -> bytes:
        self.started = True
        # After an unread body, the next request's start could not be told from the rest of it.
        self.keep_alive = self.keep_alive and self._request.content.is_eof()
        return head(status, kind, self.headers + lines, self.keep_alive)


class ArrayReply(Reply):
    """Without `alt=sse`, a Gemini stream is one JSON array."""

    _last = b""

    def write(self, data: bytes) -> None:
        for frame in BLANK_LINE.split(data):
            item = payload(frame)
            # An error event comes in two forms, which here would be the same twice.
            if (
                item
                and not self._transport.is_closing()
                and (item != self._last or frame[:1] != b"{")
            ):
                opening = b",\n" if self.started else b"["
                if not self.started:
                    self._open(JSON)
                super().write(opening + item)
                self._last = item

    def end(self) -> None:
        if self._last and not self._ended:
            super().write(b"]")
        super().end()


def head(status: int, kind: bytes, lines: bytes, keep_alive: bool) -> bytes:
    return b"HTTP/1.1 %d %b\r\nDate: %b\r\nContent-Type: %b\r\n%bConnection: %b\r\n\r\n" % (
        *(status, responses.get(status, "Error").encode(), rfc822_formatted_time().encode()),
        *(kind, lines, b"keep-alive" if keep_alive else b"close"),
    )


class Written(web.StreamResponse):
    """Tells aiohttp that the reply has been written, and whether the connection may stay open."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        return None

    async def write_eof(self, data: bytes = b"") -> None:
        return None


KEEP_OPEN, CLOSE = Written(True), Written(False)
