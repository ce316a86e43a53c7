"""One classification for every provider's errors."""

import re
from typing import Any

from msgspec import DecodeError, json

from shepherd_svc.chat.errors import ChatError, Fault, Original

# Tried in order. Limits come before overflow, because a rate limit may also say "too many
# tokens"; and Gemini's per-minute limit also talks of billing.
_WORDINGS = [
    (Fault.PROVIDER_AUTH, r"API_KEY_INVALID"),  # Gemini, with status 400
    (Fault.PROVIDER_AUTH, r"provider_auth_failed"),  # a chained Shepherd
    (Fault.QUOTA, r'"quotaId":\s*"[^"]*PerDay'),  # Gemini
    (Fault.RATE_LIMIT, r'"quotaId":\s*"[^"]*PerMinute'),  # Gemini
    (Fault.QUOTA, r"insufficient_quota|billing_hard_limit|billing_not_active"),  # OpenAI
    (Fault.QUOTA, r"credit balance is too low|specified API usage limits|billing_error"),  # Claude
    (Fault.QUOTA, r"\bmonth(ly|'s)\b.{0,40}\b(allowance|budget|limit|quota)"),
    (Fault.QUOTA, r"\b(allowance|budget|limit|quota)\b.{0,40}\b(this|the) month"),
    (Fault.RATE_LIMIT, r"rate_limit_(error|exceeded)|RateLimitReached|RESOURCE_EXHAUSTED"),
    (Fault.RATE_LIMIT, r"tokens per (day|hour|min)|too many tokens.{0,20}(day|wait)|Throttling"),
    (Fault.OVERFLOW, r"context_length_exceeded|exceeds the context window"),  # OpenAI, Azure
    (Fault.OVERFLOW, r"maximum context length is|maximum prompt length is"),  # vLLM; xAI
    (Fault.OVERFLOW, r"prompt is too long|exceed context limit"),  # Anthropic
    (Fault.OVERFLOW, r"input token count.{0,40}exceeds the maximum"),  # Gemini
    (Fault.OVERFLOW, r"exceed_context_size_error|context size has been exceeded"),  # llama.cpp
    (Fault.OVERFLOW, r"exceeds the available context size"),  # llama.cpp
    (Fault.OVERFLOW, r"(exceeds|longer than) the context length|prompt too long"),  # Ollama
    (Fault.CONTENT_FILTER, r'"content_filter"|ResponsibleAIPolicyViolation'),  # Azure
    (Fault.CONTENT_FILTER, r"content_policy_violation|content filtering policy"),  # OpenAI; Claude
    (Fault.BAD_REQUEST, r"Failed to parse (messages|tools)|json\.exception"),  # llama.cpp, as 500
]
# These put a deployment out of use for everyone.
_OF_THE_ACCOUNT = (Fault.PROVIDER_AUTH, Fault.QUOTA, Fault.RATE_LIMIT)
_OF_THE_REQUEST = (Fault.BAD_REQUEST, Fault.OVERFLOW)
_PATTERNS = [(fault, re.compile(wording, re.IGNORECASE)) for fault, wording in _WORDINGS]

_FAULT_OF_STATUS = {
    401: Fault.PROVIDER_AUTH,
    402: Fault.QUOTA,
    403: Fault.FORBIDDEN,
    404: Fault.NOT_FOUND,
    408: Fault.OUTAGE,
    429: Fault.RATE_LIMIT,
    508: Fault.LOOP,
}
# An error inside a 200 stream has no status of its own.
_STATUS_OF_TYPE = {"invalid_request_error": 400, "overloaded_error": 529}
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')
_QUOTING = re.compile(r"""["`:]|(?<!\w)'""")
_OPENING = 60
_EXAMINED = 16384
_QUOTED = 500


def classify(status: int, body: bytes, family: str) -> ChatError:
    """The error in an upstream's reply. `status` is 200 for one that came inside a stream."""
    text = body[:_EXAMINED].decode(errors="replace")
    detail = _detail(body)
    message = detail.get("message")
    if not isinstance(message, str) or not message:
        message = " ".join(text.split())[:_QUOTED] or f"The provider answered {status}."
    if status < 400:
        code = detail.get("code")
        named = _STATUS_OF_TYPE.get(str(detail.get("type")), 0)
        status = code if isinstance(code, int) and 400 <= code < 600 else named

    fault = _fault(status, text, _own_words(detail, message) if 400 <= status < 429 else text)
    misfiled = fault is Fault.PROVIDER_AUTH or (status >= 500 and fault in _OF_THE_REQUEST)
    error = ChatError(fault, message, status=None if misfiled else status)
    error.quoted = True
    if isinstance(param := detail.get("param"), str):
        error.param = param
    if delay := _RETRY_DELAY.search(text):
        error.retry_after = float(delay[1])
    if detail:
        error.original = Original(family, body)
    return error


def _own_words(detail: dict[str, Any], message: str) -> str:
    """A 4xx may echo the request. Its own words are its codes, and text that quotes nothing."""
    codes = [detail.get(key) for key in ("code", "type", "status")]
    details = detail.get("details")
    if isinstance(details, list):
        codes += [each.get("reason") for each in details if isinstance(each, dict)]
    return f"{codes} {'' if _QUOTING.search(message[:_OPENING]) else message[:_OPENING]}"


def _fault(status: int, text: str, own_words: str) -> Fault:
    by_status = _FAULT_OF_STATUS.get(status)
    if by_status in (Fault.PROVIDER_AUTH, Fault.QUOTA, Fault.LOOP):
        return by_status
    matching = (
        fault
        for fault, pattern in _PATTERNS
        if pattern.search(own_words if fault in _OF_THE_ACCOUNT else text)
    )
    worded = next(matching, None)
    if by_status is Fault.RATE_LIMIT and worded is not Fault.QUOTA:
        return by_status
    return worded or by_status or (Fault.BAD_REQUEST if 400 <= status < 500 else Fault.OUTAGE)


def _detail(body: bytes) -> dict[str, Any]:
    """The innermost object of any provider's error envelope."""
    try:
        value = json.decode(body)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return {}
    if isinstance(value, list) and value:  # Gemini, at times
        value = value[0]
    for key in ("response", "error", "detail"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return value if isinstance(value, dict) else {"message": value}
