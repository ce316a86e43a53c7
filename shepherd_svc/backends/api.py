"""A backend that is a provider's HTTP API."""

import asyncio
import time
from collections.abc import Callable
from urllib.parse import quote

from msgspec import DecodeError, Struct, json

from shepherd_svc.auth.owners import Owner, Owners
from shepherd_svc.backends.backend import Call, Operation, Sink
from shepherd_svc.backends.endpoints import Endpoints
from shepherd_svc.backends.habits import Habits, known_limit, learn
from shepherd_svc.backends.http import Headers
from shepherd_svc.backends.link import Link
from shepherd_svc.backends.outgoing import Composer, Outgoing, client_name, wants_stream_usage
from shepherd_svc.backends.pipes import Ends, Pipe, Relay, Translation
from shepherd_svc.backends.signatures import SignatureMemory, SignatureRecorder
from shepherd_svc.backends.tokens import estimate_tokens
from shepherd_svc.chat.errors import ChatError, Fault, bad_request
from shepherd_svc.chat.models import ModelCard
from shepherd_svc.config.presets import PRESETS
from shepherd_svc.config.providers import Provider
from shepherd_svc.config.settings import Settings
from shepherd_svc.wire.anthropic import ANTHROPIC
from shepherd_svc.wire.dialect import Dialect, Target
from shepherd_svc.wire.gemini import GEMINI
from shepherd_svc.wire.ollama import OLLAMA
from shepherd_svc.wire.openai_chat import CHAT
from shepherd_svc.wire.replies import Progress, Wishes
from shepherd_svc.wire.responses import RESPONSES

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (CHAT, RESPONSES, ANTHROPIC, GEMINI, OLLAMA)
}
_ANTHROPIC_VERSION = b"anthropic-version: 2023-06-01\r\n"
_STREAM_TYPES = (b"text/event-stream", b"application/x-ndjson")
_MOST_MODELS = 1024
_MOST_ADJUSTMENTS = 6
_LISTING_SECONDS = 60


class _Model(Struct):
    name: str
    composer: Composer
    habits: Habits
    # Tells the client who answered.
    header: bytes
    paths: dict[tuple[Operation, bool], bytes] = {}


class Shared(Struct):
    """What all of a gateway's backends have in common."""

    settings: Settings
    owners: Owners
    signatures: SignatureMemory


class ApiBackend:
    def __init__(
        self, provider: Provider, endpoints: Endpoints, link: Link, shared: Shared
    ) -> None:
        self._provider = provider
        self._endpoints = endpoints
        self._link = link
        self._shared = shared
        self._dialect = DIALECTS[PRESETS[provider.type].dialect]
        self._models: dict[str, _Model] = {}
        self._listing: tuple[float, list[ModelCard]] = (0, [])

    async def start(self) -> None:
        """Connections are made as calls need them."""

    async def close(self) -> None:
        await self._link.close()

    async def answer(self, call: Call, model: str, sink: Sink, progress: Progress) -> None:
        served = self._models.get(model) or self._add_model(model)
        sink.headers = served.header
        if call.operation is Operation.COUNT and not (
            call.dialect is self._dialect and self._endpoints.count
        ):
            return _send_estimate(call, sink)
        habits = served.habits
        for adjustments_left in reversed(range(_MOST_ADJUSTMENTS)):
            outgoing = served.composer.compose(call, habits)
            refusal = await self._exchange(call, served, outgoing, sink, progress)
            if refusal is None:
                break
            learned = learn(habits, outgoing.sent, refusal)
            if learned is None or not adjustments_left:
                raise refusal
            habits = learned
        # Kept only once they have worked, so that no client can teach a false lesson.
        if habits is not served.habits:
            served.habits = habits.lasting()
        return None

    async def models(self, hops: int) -> list[ModelCard]:
        fresh_until, cards = self._listing
        if time.monotonic() < fresh_until:
            return cards
        path = self._endpoints.models.encode()
        response = await self._link.request(b"GET", path, self._lines(b""), hops)
        if response.status != 200:
            raise self._link.error_of(response, self._dialect.family)
        try:
            cards = self._dialect.read_models(self._link.redactor.answer(response.body or b""))
        except (DecodeError, UnicodeDecodeError, RecursionError):
            message = "The provider's model list can't be read. Check its type and address."
            raise ChatError(Fault.OUTAGE, message) from None
        self._listing = (time.monotonic() + _LISTING_SECONDS, cards)
        return cards

    async def _exchange(
        self, call: Call, served: _Model, outgoing: Outgoing, sink: Sink, progress: Progress
    ) -> ChatError | None:
        """Returns the provider's refusal, if it answered with one."""
        link = self._link
        own_lines = served.header + _dropped_header(call, outgoing)
        pipe: Pipe | None = None

        def on_head(headers: Headers, source: asyncio.Transport) -> Callable[[bytes], None] | None:
            nonlocal pipe
            kind = headers.get(b"content-type", b"").lower()
            if not (kind.startswith(_STREAM_TYPES) or (call.stream and b"json" not in kind)):
                return None
            sink.headers = own_lines + link.passed_on(headers)
            pipe = self._pipe(call, served, outgoing, sink, progress, streamed=True)
            sink.stream(source, pipe.farewell)
            return pipe.feed

        if call.operation is Operation.EMBED and self._dialect is GEMINI:
            lines = link.lines_with_key_in("Authorization")  # its OpenAI-style endpoint
        else:
            lines = self._lines(b"" if outgoing.prompt else call.relayed_headers)
        path = served.paths.get((call.operation, call.stream)) or self._path(call, served)
        try:
            response = await link.request(
                call.method.encode(), path, lines, call.hops, outgoing.content, on_head
            )
        except ChatError:
            if not (pipe and progress.done):  # what follows the last event is no loss
                raise
        else:
            if response.body is not None:
                sink.headers = own_lines + link.passed_on(response.headers)
                if response.status >= 300:
                    return link.error_of(response, self._dialect.family)
                self._deliver(response.body, call, served, outgoing, sink, progress)
        finally:
            if pipe:
                sink.stream(None, pipe.farewell)  # the connection now serves others
        if pipe:
            pipe.end()
        return None

    def _deliver(
        self,
        body: bytes,
        call: Call,
        served: _Model,
        outgoing: Outgoing,
        sink: Sink,
        progress: Progress,
    ) -> None:
        if call.operation in (Operation.STORED, Operation.COUNT):
            if call.path == "conversations":
                CHAT.glance(body, progress)
                owner = Owner(call.key.id, self._provider.name)
                self._shared.owners.record(progress.id, owner, lasting=True)
            sink.send(self._link.redactor.answer(body))
            return
        pipe = self._pipe(call, served, outgoing, sink, progress, streamed=False)
        if call.stream:
            sink.stream(None, pipe.farewell)
        pipe.whole(body)
        progress.done = True

    def _pipe(
        self,
        call: Call,
        served: _Model,
        outgoing: Outgoing,
        sink: Sink,
        progress: Progress,
        streamed: bool,
    ) -> Pipe:
        shared = self._shared
        dialect = CHAT if call.operation is Operation.EMBED else self._dialect
        line_limit = shared.settings.max_stream_line
        ends = Ends(dialect, self._link.redactor, line_limit, call, sink, progress)
        # A server that ignores `stream` gets its reply reshaped, even on a relay.
        if outgoing.prompt is None and streamed == call.stream:

            def record_owner() -> None:
                owner = Owner(call.key.id, self._provider.name)
                for object_id in progress.stored:
                    shared.owners.record(object_id, owner)
                progress.stored = ()

            return Relay(ends, streamed and not wants_stream_usage(call), record_owner)
        real_names = outgoing.real_names or {}
        tools = outgoing.prompt.tools if outgoing.prompt else []
        freeform = {real_names[tool.name] for tool in tools if tool.freeform}
        writer = call.dialect.writer(Wishes(freeform, wants_stream_usage(call), int(time.time())))
        recorder = SignatureRecorder(shared.signatures, served.composer.owner(call))
        reader = dialect.reader(served.composer.issuer)
        return Translation(ends, served.name, reader, writer, real_names, recorder)

    def _lines(self, relayed: bytes) -> bytes:
        lines = self._link.lines + relayed
        if self._dialect is ANTHROPIC and b"anthropic-version:" not in lines:
            return lines + _ANTHROPIC_VERSION
        return lines

    def _path(self, call: Call, served: _Model) -> bytes:
        path = self._endpoints.path(call.operation, served.name, call.stream)
        if path is None:
            what = "embeddings" if call.operation is Operation.EMBED else "stored responses"
            raise bad_request(f"Provider '{self._provider.name}' has no {what}. Choose another.")
        if call.operation is Operation.STORED:
            return path.replace("{path}", call.path).encode()
        served.paths[call.operation, call.stream] = path.encode()
        return path.encode()

    def _add_model(self, model: str) -> _Model:
        provider, endpoints, shared = self._provider, self._endpoints, self._shared
        if len(self._models) >= _MOST_MODELS:  # clients can make up names without end
            self._models.clear()
        name = model.removeprefix("models/") if self._dialect is GEMINI else model
        issuer = f"{provider.name}/{name}"
        composer = Composer(
            self._dialect,
            Target(name, endpoints.strict, PRESETS[provider.type].cache_marks),
            issuer,
            provider.defaults(),
            shared.signatures,
            shared.settings.max_json_depth,
        )
        habits = Habits(
            provider.max_output_tokens or (None if endpoints.azure else known_limit(name)),
            provider.max_tokens_param_name or ("max_completion_tokens" if endpoints.strict else ""),
        )
        header = (
            f"X-Shepherd-Provider: {_token(provider.name)}\r\nX-Shepherd-Model: {_token(name)}\r\n"
        )
        self._models[model] = served = _Model(name, composer, habits, header.encode())
        return served


def _send_estimate(call: Call, sink: Sink) -> None:
    assert call.dialect.count_body
    tokens = estimate_tokens(call.dialect.read_request(call.body))
    sink.headers += b"X-Shepherd-Estimated: true\r\n"
    sink.send(json.encode(call.dialect.count_body(tokens)))


def _dropped_header(call: Call, outgoing: Outgoing) -> bytes:
    if not (outgoing.prompt and outgoing.prompt.dropped):
        return b""
    names = sorted(_token(client_name(call, name)) for name in outgoing.prompt.dropped)
    return f"X-Shepherd-Dropped: {', '.join(names)}\r\n".encode()


def _token(text: str) -> str:
    """Text that is safe in a header, whoever wrote it."""
    return quote(text, safe="/:@+")
