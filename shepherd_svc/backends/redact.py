"""Takes a provider's credentials out of whatever it sends back."""

from collections.abc import Iterable
from urllib.parse import quote

_MASK = b"[redacted]"
# Local servers are given placeholders such as "EMPTY" or "not-needed". Those are no secret,
# and masking them would change the words of an answer.
_SHORTEST_IN_ERRORS = 6
_SHORTEST_IN_ANSWERS = 12


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        secrets = sorted(set(secrets), key=len, reverse=True)
        self._in_answers = _spellings(secrets, _SHORTEST_IN_ANSWERS)
        self._in_errors = _spellings(secrets, _SHORTEST_IN_ERRORS)

    def answer(self, data: bytes) -> bytes:
        for secret in self._in_answers:
            data = data.replace(secret, _MASK)
        return data

    def error(self, data: bytes) -> bytes:
        for secret in self._in_errors:
            data = data.replace(secret, _MASK)
        return data


def _spellings(secrets: list[str], shortest: int) -> tuple[bytes, ...]:
    """Each secret as it is, inside a URL, and as JSON encoders escape it."""
    found = []
    for secret in secrets:
        if len(secret) >= shortest:
            in_json = secret.replace("\\", "\\\\").replace('"', '\\"')
            dotnet = in_json.replace("+", "\\u002B")
            found += [secret, quote(secret, safe=""), in_json, in_json.replace("/", "\\/"), dotnet]
    return tuple(spelling.encode() for spelling in dict.fromkeys(found))
