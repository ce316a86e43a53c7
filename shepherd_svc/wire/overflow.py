"""The numbers in a context overflow: read from any provider's words, and put into our own."""

import re

from shepherd_svc.chat.errors import ChatError, Fault

_WORDINGS = [
    re.compile(wording.replace("SENT", r"(?P<sent>\d+)").replace("LIMIT", r"(?P<limit>\d+)"), re.S)
    for wording in (
        r"context length is LIMIT.{0,200}?(?:resulted in|requested(?: about)?|has|at least) SENT",
        r"prompt length is LIMIT.{0,40}?contains SENT",  # xAI
        r"too long: SENT tokens > LIMIT",  # Anthropic
        r"context limit: SENT \+ \d+ > LIMIT",
        r"token count \(?SENT\)? exceeds.{0,60}?\(?LIMIT",  # Gemini
        r"\(SENT tokens\) exceeds the available context size \(LIMIT",  # llama.cpp
        r"would need SENT tokens but limit is LIMIT",  # the C++ Shepherd
        r"context length is LIMIT",
    )
]
# The forms by which the C++ Shepherd knows to evict, and how much.
_KNOWN_TO_CPP = {
    "openai": re.compile(
        r"(?s)maximum context length is \d.*(resulted in|you requested|your request has) \d"
        r"|would need \d+ tokens but limit is \d"
    ),
    "anthropic": re.compile(r"context limit: \d+ \+ \d+ > \d"),
}
_OUR_WORDS = {
    "openai": "This model's maximum context length is {limit} tokens. However, your messages "
    "resulted in {sent} tokens.",
    "anthropic": "prompt is too long: {sent} tokens > {limit} maximum (context limit: {sent} + 0 > "
    "{limit}).",
}
_GUESSED = "These numbers are estimates."


def numbers_in(message: str) -> tuple[int | None, int | None]:
    """The tokens that were sent, and the window, as far as it states them."""
    for wording in () if _GUESSED in message else _WORDINGS:
        if found := wording.search(message[:2000]):
            sent = found.groupdict().get("sent")
            return int(sent) if sent else None, int(found["limit"]) or None
    return None, None


def with_numbers(error: ChatError, family: str, estimate: int) -> ChatError:
    """An overflow in words at which any client's eviction starts."""
    known = _KNOWN_TO_CPP.get(family)
    if known is None or known.search(error.message):
        return error
    sent, limit = numbers_in(error.message)
    guessed = "" if limit else f" {_GUESSED}"
    limit = limit or max(estimate * 3 // 4, 1)
    sent = max(sent or estimate, limit + 1)
    words = _OUR_WORDS[family].format(sent=sent, limit=limit)
    message = f"{words}{guessed} The provider said: {error.message}"
    reworded = ChatError(Fault.OVERFLOW, message, param="messages")
    reworded.quoted = True
    return reworded
