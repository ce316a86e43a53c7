"""One client's connection: its deadlines, its back-pressure, and the call that it has open."""

import asyncio
from time import monotonic
from typing import Any

from aiohttp import web
from msgspec import Struct, json

from shepherd_svc.backends.backend import Call
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.config.settings import Settings
from shepherd_svc.frontends.api_server.reply import CLOSE, JSON, Reply, head
from shepherd_svc.wire.openai_chat import CHAT

# Longer than the 60 s to 5 min for which load balancers keep an idle connection.
_IDLE_SECONDS = 330


class Exchange(Struct):
    """A request that is being answered."""

    request: web.BaseRequest
    reply: Reply
    task: asyncio.Task[Any]
    # Of the key that was shown, which may be withdrawn before the answer ends.
    digest: str | None = None
    call: Call | None = None
    interruption: ChatError | None = None

    def interrupt(self, error: ChatError) -> None:
        """Stops the work, upstream too, and has the client told why."""
        if self.interruption is None:
            self.interruption = error
            self.task.cancel()


class Connection(web.RequestHandler):
    """Times are only noted here. A sweep checks them, which spares each request its timers."""

    def __init__(self, manager: web.Server) -> None:
        super().__init__(
            manager,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=_IDLE_SECONDS,
            access_log=None,  # type: ignore[arg-type]
        )
        self.exchange: Exchange | None = None
        self._heard_at = monotonic()
        # When the next request's headers began to arrive. The first is due from the start.
        self._head_began: float | None = self._heard_at
        self._lagging_since: float | None = None

    def begin(self, exchange: Exchange) -> None:
        self.exchange, self._head_began = exchange, None

    def data_received(self, data: bytes) -> None:
        if data:
            self._heard_at = now = monotonic()
            if self.exchange is None and self._head_began is None:
                self._head_began = now
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._lagging_since = monotonic()
        if (source := self.exchange and self.exchange.reply.source) and not source.is_closing():
            source.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._lagging_since = None
        if (source := self.exchange and self.exchange.reply.source) and not source.is_closing():
            source.resume_reading()

    async def caught_up(self) -> None:
        """Waits until the client has read its earlier replies, so that they can't pile up."""
        await self._drain_helper()

    def check_deadlines(self, now: float, settings: Settings) -> None:
        exchange = self.exchange
        if self._lagging_since and now - self._lagging_since > settings.upstream_timeout:
            if self.transport:
                self.transport.abort()
        elif exchange is None:
            if self._head_began and now - self._head_began > settings.header_timeout:
                late = f"The headers took over {settings.header_timeout:g} s (header_timeout)."
                self._refuse(408, late)
                self.force_close()
        elif now - self._heard_at > settings.body_timeout and not exchange.request.content.is_eof():
            late = f"The request body stalled for {settings.body_timeout:g} s (body_timeout)."
            exchange.interrupt(ChatError(Fault.BAD_REQUEST, late, status=408))

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own answer quotes the request, key and all, and logs a traceback."""
        encoded = "content-encoding" in (message or "").lower()
        cause = "a Content-Encoding other than gzip or deflate" if encoded else "malformed HTTP"
        self._refuse(status, f"The request can't be read: it has {cause}.")
        return CLOSE

    def _refuse(self, status: int, message: str) -> None:
        body = json.encode(CHAT.error_body(ChatError(Fault.BAD_REQUEST, message, status=status)))
        if self.transport and not self.transport.is_closing():
            length = b"Content-Length: %d\r\n" % len(body)
            self.transport.write(head(status, JSON, length, keep_alive=False) + body)
