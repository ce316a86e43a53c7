"""Reads an HTTP request into a call, within the limits."""

from urllib.parse import urlencode

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.backends.backend import Call, Operation
from shepherd_svc.chat.errors import ChatError, Fault, bad_request
from shepherd_svc.config.settings import Settings
from shepherd_svc.frontends.api_server.routes import Endpoint
from shepherd_svc.wire.body import NULL, TRUE, Body, check_shapes, decode_body, value_at
from shepherd_svc.wire.dialect import ServedDialect
from shepherd_svc.wire.gemini import GEMINI
from shepherd_svc.wire.gemini.spelling import camel_body
from shepherd_svc.wire.responses import RESPONSES

_LONGEST_MODEL_NAME = 512
_STORED_QUERY = ("include", "include[]", "limit", "order", "after", "stream", "starting_after")


def hops_of(request: web.BaseRequest, settings: Settings) -> int:
    said = request.headers.get("X-Shepherd-Hops")
    if said is None:
        return 0
    if not (said.isascii() and said.isdigit() and len(said) < 10):
        raise bad_request("X-Shepherd-Hops must be a number.")
    if int(said) >= settings.max_hops:
        raise ChatError(
            Fault.LOOP,
            f"The request has passed through {said} Shepherds (max_hops). "
            "Check whether their --api-base addresses form a loop.",
        )
    return int(said)


async def read_body(request: web.BaseRequest, settings: Settings) -> bytes:
    content, limit = request.content, settings.max_request_size
    if not content.is_eof():
        if (request.content_length or 0) > limit:
            raise _too_large(settings)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    try:
        while not content.at_eof():
            chunks.append(await content.readany())
            size += len(chunks[-1])  # after decompression
            if size > limit:
                raise _too_large(settings)
    except (web.RequestPayloadError, HttpProcessingError):
        raise bad_request("The request body does not match its encoding or length.") from None
    return b"".join(chunks)


def read_call(
    request: web.BaseRequest, content: bytes, endpoint: Endpoint, key: ClientKey, hops: int
) -> Call:
    dialect, operation = endpoint.dialect, endpoint.action
    assert dialect
    assert isinstance(operation, Operation)
    body = decode_body(content) if content or operation is not Operation.STORED else {}
    if dialect is GEMINI:
        body = camel_body(body)
    check_shapes(body, dialect.shapes)
    relayed = _relayed_headers(request, dialect) if dialect.relayed_headers else b""

    if operation is Operation.STORED:
        query = urlencode([pair for pair in request.query.items() if pair[0] in _STORED_QUERY])
        path = f"{endpoint.named}?{query}" if query else endpoint.named
        stream = request.query.get("stream") == "true"
        method = request.method
        return Call(dialect, operation, body, 0, "", stream, key, hops, relayed, method, path)

    _check_input(body, dialect, operation)
    model = endpoint.named or value_at(body, "model") or ""
    if len(model) > _LONGEST_MODEL_NAME:
        raise bad_request(f"`model` is over {_LONGEST_MODEL_NAME} characters long.", "model")
    stream = endpoint.stream if dialect is GEMINI else body.get("stream") == TRUE
    stream &= operation is Operation.GENERATE
    return Call(dialect, operation, body, len(content), model, stream, key, hops, relayed)


def _check_input(body: Body, dialect: ServedDialect, operation: Operation) -> None:
    field = "input" if operation is Operation.EMBED else dialect.history
    # A Responses request may lean on a stored prompt, and countTokens may wrap its request.
    if body.get(field, NULL) == NULL and not (
        dialect is RESPONSES or "generateContentRequest" in body
    ):
        raise bad_request(f"`{field}` is missing.", field)


def _relayed_headers(request: web.BaseRequest, dialect: ServedDialect) -> bytes:
    values = {name: ",".join(request.headers.getall(name, ())) for name in dialect.relayed_headers}
    lines = [
        f"{name}: {value}\r\n" for name, value in values.items() if value and value.isprintable()
    ]
    return "".join(lines).encode()


def _too_large(settings: Settings) -> ChatError:
    message = f"The request body is over {settings.max_request_size} (max_request_size)."
    return ChatError(Fault.BAD_REQUEST, message, status=413)
