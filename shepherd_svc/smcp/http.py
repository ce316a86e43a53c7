"""MCP over streamable HTTP: the SDK's transport, with our proxy and our bound on a message."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import httpx2
from mcp.client import Transport
from mcp.client.streamable_http import streamable_http_client
from yarl import URL

from shepherd_svc.backends.network import proxy_for
from shepherd_svc.smcp.launch import Launch
from shepherd_svc.smcp.stdio import LONGEST_MESSAGE


class Http:
    def __init__(self, launch: Launch, ended: asyncio.Event) -> None:
        # The status of the last request, if it was refused.
        self.refusal = 0
        self.was_forgotten = False
        self._launch = launch
        self._ended = ended

    async def transport(self, stack: AsyncExitStack) -> Transport:
        url, proxy = self._launch.url, proxy_for(URL(self._launch.url))
        client = httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity"} | self._launch.headers,
            timeout=httpx2.Timeout(10, read=None),
            transport=httpx2.AsyncHTTPTransport(proxy=str(proxy) if proxy else None),
            event_hooks={"response": [self._note]},
        )
        await stack.enter_async_context(client)
        return streamable_http_client(url, http_client=client, max_sse_event_size=LONGEST_MESSAGE)

    async def _note(self, response: httpx2.Response) -> None:
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _Bounded(response.stream)
        if response.request.method == "POST":
            self.refusal = response.status_code if response.status_code >= 300 else 0
            # By this a server says that it has forgotten us, as after a restart.
            if response.status_code == 404 and "mcp-session-id" in response.request.headers:
                self.was_forgotten = True
                self._ended.set()


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        room = LONGEST_MESSAGE
        async for block in self._body:
            if (room := room - len(block)) < 0:
                raise httpx2.StreamError(f"It sent an answer of over {LONGEST_MESSAGE >> 20} MiB.")
            yield block

    async def aclose(self) -> None:
        await self._body.aclose()
