"""The gateway's paths. A request that matches none of them reaches nothing."""

import re
from enum import Enum, auto
from urllib.parse import unquote

from aiohttp import web
from msgspec import Struct, structs

from shepherd_svc.backends.backend import Operation
from shepherd_svc.wire.anthropic import ANTHROPIC
from shepherd_svc.wire.dialect import ServedDialect
from shepherd_svc.wire.gemini import GEMINI
from shepherd_svc.wire.openai_chat import CHAT
from shepherd_svc.wire.responses import RESPONSES


class Page(Enum):
    HEALTH = auto()
    STATUS = auto()
    MODELS = auto()
    MODEL = auto()


class Endpoint(Struct, frozen=True):
    action: Operation | Page
    # None where the client's headers tell which dialect it speaks.
    dialect: ServedDialect | None = None
    methods: tuple[str, ...] = ("POST",)
    # The model, or the stored object, that the path names.
    named: str = ""
    stream: bool = False


_GET = ("GET", "HEAD")
_CHAT = Endpoint(Operation.GENERATE, CHAT)
_EMBED = Endpoint(Operation.EMBED, CHAT)
_STORED = Endpoint(Operation.STORED, RESPONSES, ("GET", "POST", "DELETE"))

# OpenAI's root, Azure's two, and none, for a base URL that was given without /v1.
_ROOTS = ("/v1", "/openai/v1", "/openai", "")
_UNDER_ROOT = {
    "/chat/completions": _CHAT,
    "/embeddings": _EMBED,
    "/responses": Endpoint(Operation.GENERATE, RESPONSES),
    "/responses/input_tokens": Endpoint(Operation.COUNT, RESPONSES),
    "/conversations": Endpoint(Operation.STORED, RESPONSES, named="conversations"),
    "/models": Endpoint(Page.MODELS, methods=_GET),
}
_FIXED = {
    **{root + path: endpoint for root in _ROOTS for path, endpoint in _UNDER_ROOT.items()},
    "/v1/messages": Endpoint(Operation.GENERATE, ANTHROPIC),
    "/v1/messages/count_tokens": Endpoint(Operation.COUNT, ANTHROPIC),
    "/v1beta/models": Endpoint(Page.MODELS, GEMINI, _GET),
    "/v1beta/openai/embeddings": _EMBED,
    "/health": Endpoint(Page.HEALTH, methods=_GET),
    "/status": Endpoint(Page.STATUS, methods=_GET),
}
_ROOT = "(?:/openai)?(?:/v1)?"
_GEMINI = "/v1(?:beta|alpha)?/(?:models/)?(.+)(?::|%3A)"
_PATTERNS = [
    (f"{_GEMINI}generateContent", Endpoint(Operation.GENERATE, GEMINI)),
    (f"{_GEMINI}streamGenerateContent", Endpoint(Operation.GENERATE, GEMINI, stream=True)),
    (f"{_GEMINI}countTokens", Endpoint(Operation.COUNT, GEMINI)),
    ("/openai/deployments/(.+)/chat/completions", _CHAT),
    ("/openai/deployments/(.+)/embeddings", _EMBED),
    (rf"{_ROOT}/(responses/[\w-]+(?:/cancel|/input_items)?)", _STORED),
    (rf"{_ROOT}/(conversations/[\w-]+(?:/items(?:/[\w-]+)?)?)", _STORED),
    ("/v1beta/models/(.+)", Endpoint(Page.MODEL, GEMINI, _GET)),
    (f"{_ROOT}/models/(.+)", Endpoint(Page.MODEL, methods=_GET)),
]
_VARIABLE = [(re.compile(pattern, re.ASCII), endpoint) for pattern, endpoint in _PATTERNS]


def match(target: str) -> Endpoint | None:
    path = target.partition("?")[0].removesuffix("/")
    if endpoint := _FIXED.get(path):
        return endpoint
    for pattern, endpoint in _VARIABLE:
        if found := pattern.fullmatch(path):
            named = unquote(found[1].encode(errors="replace"))
            return structs.replace(endpoint, named=named)
    return None


def dialect_of(request: web.BaseRequest) -> ServedDialect:
    """For a path that several APIs share, or that none has."""
    if "anthropic-version" in request.headers:
        return ANTHROPIC
    if "x-goog-api-key" in request.headers or request.raw_path.startswith("/v1beta"):
        return GEMINI
    return CHAT
