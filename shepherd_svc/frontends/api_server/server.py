"""The API server: answers each request, sweeps its connections, and drains when it stops."""

import asyncio
import logging
import socket
import traceback
from collections.abc import Iterator
from time import monotonic

from aiohttp import web

from shepherd_svc.auth.keyring import Keyring
from shepherd_svc.backends.gateway import Gateway
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.config.settings import Settings
from shepherd_svc.frontends.api_server import pages, routes
from shepherd_svc.frontends.api_server.calls import hops_of, read_body, read_call
from shepherd_svc.frontends.api_server.connection import Connection, Exchange
from shepherd_svc.frontends.api_server.guard import Guard
from shepherd_svc.frontends.api_server.reply import CLOSE, KEEP_OPEN, ArrayReply, Reply
from shepherd_svc.frontends.api_server.routes import Endpoint, Page
from shepherd_svc.wire.dialect import ServedDialect
from shepherd_svc.wire.gemini import GEMINI

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.2
_BACKLOG = 4096
_LAST_WORDS_SECONDS = 1


class ApiServer:
    def __init__(
        self, gateway: Gateway, keyring: Keyring, guard: Guard, settings: Settings
    ) -> None:
        self._gateway = gateway
        self._keyring = keyring
        self._guard = guard
        self._settings = settings
        # A client that leaves cancels its handler, and that closes the upstream call.
        self._web = web.Server(self._handle, handler_cancellation=True)
        self._started = monotonic()
        self._answered = 0

    async def start(self, listener: socket.socket) -> None:
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._web), sock=listener, backlog=_BACKLOG
        )
        self._sweeping = asyncio.create_task(self._sweep())

    async def drain(self, hurry: asyncio.Event) -> None:
        """Takes no new requests, and lets open ones end until drain_timeout or `hurry`."""
        self._listener.close()
        await self._close_as_they_finish(self._settings.drain_timeout, hurry)
        for connection in self._connections():
            if connection.exchange:
                stopping = ChatError(
                    Fault.OUTAGE, "The gateway is stopping. Try again.", status=503
                )
                connection.exchange.interrupt(stopping)
        await self._close_as_they_finish(_LAST_WORDS_SECONDS, asyncio.Event())
        self._sweeping.cancel()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection, task = request.protocol, asyncio.current_task()
        assert isinstance(connection, Connection)
        if connection.transport is None or task is None:
            return CLOSE
        endpoint = routes.match(request.raw_path)
        dialect = (endpoint and endpoint.dialect) or routes.dialect_of(request)
        as_array = endpoint and endpoint.stream and request.query.get("alt") != "sse"
        reply = (ArrayReply if as_array else Reply)(connection.transport, request)
        exchange = Exchange(request, reply, task)
        connection.begin(exchange)
        try:
            if connection.writing_paused:
                await connection.caught_up()
            await self._answer(exchange, endpoint, dialect)
        except ChatError as error:
            reply.fail(error, dialect)
        except asyncio.CancelledError:
            if exchange.interruption is None or task.uncancel():
                raise
            reply.fail(exchange.interruption, dialect)
        except ConnectionError:
            return CLOSE
        except Exception as error:
            # The error's own text is left out: it could quote a prompt or a key.
            trace = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, trace)
            bug = ChatError(
                Fault.OUTAGE, "The gateway failed. Its log has the details.", status=500
            )
            reply.fail(bug, dialect)
        finally:
            connection.exchange = None
        reply.end()
        return KEEP_OPEN if reply.keep_alive else CLOSE

    async def _answer(
        self, exchange: Exchange, endpoint: Endpoint | None, dialect: ServedDialect
    ) -> None:
        request, reply, gateway = exchange.request, exchange.reply, self._gateway
        self._guard.check_site(request)
        if endpoint and endpoint.action is Page.HEALTH and request.method in endpoint.methods:
            return reply.send_json(pages.HEALTH)
        key = self._guard.identify(exchange, key_in_query=dialect is GEMINI)
        if endpoint is None:
            raise ChatError(Fault.NOT_FOUND, "There is no such path. Try /v1/chat/completions.")
        if request.method not in endpoint.methods:
            reply.headers = b"Allow: %b\r\n" % ", ".join(endpoint.methods).encode()
            raise ChatError(Fault.BAD_REQUEST, f"Use {endpoint.methods[0]} here.", status=405)
        hops = hops_of(request, self._settings)

        if not isinstance(endpoint.action, Page):
            content = await read_body(request, self._settings)
            exchange.call = read_call(request, content, endpoint, key, hops)
            self._answered += 1
            await gateway.serve(exchange.call, reply)
        elif endpoint.action is Page.MODELS:
            reply.send_json(dialect.models_body(await gateway.router.cards(key, hops)))
        elif endpoint.action is Page.MODEL:
            reply.send_json(await pages.model(gateway, dialect, endpoint.named, key, hops))
        else:
            reply.send_json(pages.status(gateway, key, self._started, self._answered))
        return None

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self._keyring.refresh()
            now = monotonic()
            for connection in self._connections():
                connection.check_deadlines(now, self._settings)
                if connection.exchange:
                    self._guard.recheck(connection.exchange)

    async def _close_as_they_finish(self, patience: float, hurry: asyncio.Event) -> None:
        deadline = monotonic() + patience
        while self._web.connections and monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(0.02)  # first, so that a request that has just arrived is seen
            for connection in self._connections():
                if connection.exchange:
                    connection.exchange.reply.keep_alive = False
                else:
                    connection.force_close()

    def _connections(self) -> Iterator[Connection]:
        return (each for each in self._web.connections if isinstance(each, Connection))
