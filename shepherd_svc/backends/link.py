"""The authenticated line to one provider: its key goes out, and never comes back."""

import logging
import math
import time
from collections.abc import Awaitable
from contextlib import suppress
from email.utils import parsedate_to_datetime

from shepherd_svc import __version__
from shepherd_svc.backends.bearer import Bearer
from shepherd_svc.backends.endpoints import Endpoints
from shepherd_svc.backends.http import Headers, Request, Response, Upstream
from shepherd_svc.backends.redact import Redactor
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.config.providers import SENSITIVE
from shepherd_svc.wire.faults import classify

log = logging.getLogger(__name__)

# The only headers that reach the client. Others may name the account or set a cookie.
_PASSED_ON = (
    *(b"retry-after", b"x-should-retry", b"x-ratelimit-", b"anthropic-ratelimit-"),
    *(b"x-request-id", b"request-id", b"apim-request-id", b"x-shepherd-dropped"),
)
# X-Request-Id is ours. The provider's is what its support will ask for.
_RENAMED = {b"x-request-id": b"X-Upstream-Request-Id"}
_LONGEST_ERROR = 1024 * 1024


class Link:
    def __init__(
        self,
        name: str,
        upstream: Upstream,
        endpoints: Endpoints,
        key: str,
        extra: dict[str, str],
        bearer: Bearer | None = None,
    ) -> None:
        self._bearer = bearer
        self._token = ""
        self._name = name
        self._upstream = upstream
        self._key = key
        self._extra = extra
        secret_values = [value for header, value in extra.items() if SENSITIVE.search(header)]
        self._secrets = [key, *(value.split()[-1] for value in secret_values if value)]
        self.redactor = Redactor(self._secrets)
        # A Microsoft Entra token, unlike an Azure key, is a bearer token.
        entra = endpoints.azure and key.startswith("eyJ")
        self.lines = self.lines_with_key_in("Authorization" if entra else endpoints.key_header)

    def lines_with_key_in(self, header: str) -> bytes:
        headers = {"user-agent": f"shepherd/{__version__}", "content-type": "application/json"}
        if self._key:
            headers[header.lower()] = (
                f"Bearer {self._key}" if header == "Authorization" else self._key
            )
        headers |= {name.lower(): value for name, value in self._extra.items()}
        return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()

    def request(self, request: Request, hops: int) -> Awaitable[Response]:
        request.lines += b"x-shepherd-hops: %d\r\n" % (hops + 1)
        if self._bearer:
            return self._with_token(request, self._bearer)
        return self._upstream.request(request)

    async def _with_token(self, request: Request, bearer: Bearer) -> Response:
        if (token := await bearer.token()) != self._token:
            # Calls with the last one may still be open.
            self.redactor.hide([*self._secrets, self._token, token])
            self._token = token
        request.lines += b"authorization: Bearer %b\r\n" % token.encode()
        response = await self._upstream.request(request)
        if response.status == 401:
            bearer.was_refused(token)
        return response

    def passed_on(self, headers: Headers) -> bytes:
        lines = [
            b"%b: %b\r\n" % (_RENAMED.get(name) or name.title(), value)
            for name, value in headers.items()
            if name.startswith(_PASSED_ON)
        ]
        return self.redactor.answer(b"".join(lines)) if lines else b""

    def error_of(self, response: Response, family: str) -> ChatError:
        if response.status < 400:
            message = f"The provider redirects ({response.status}). Give its final address."
            return ChatError(Fault.OUTAGE, message)
        error = classify(
            response.status, self.redactor.error((response.body or b"")[:_LONGEST_ERROR]), family
        )
        error.retry_after = retry_after(response.headers) or error.retry_after
        # Another Shepherd has made its own retries. Ours would multiply them along the chain.
        chained = b"x-shepherd-provider" in response.headers
        error.final = chained or response.headers.get(b"x-should-retry") == b"false"
        if error.fault is not Fault.PROVIDER_AUTH or (chained and response.status != 401):
            return error  # such as that Shepherd's trouble with a key of its own
        # The provider's words may quote part of the key, so they stay in our log.
        log.error("Provider '%s' refused our key: %s", self._name, error.message[:300])
        cause = (
            "refused the gateway's key"
            if self._key or self._bearer
            else "wants a key, and the gateway has none"
        )
        return ChatError(
            Fault.PROVIDER_AUTH,
            f"Provider '{self._name}' {cause}. Your own key is fine: tell the gateway's operator.",
        )

    async def close(self) -> None:
        await self._upstream.close()


def retry_after(headers: Headers) -> float | None:
    """The longest of the waits that are named: Azure can say both 1 s and 0 ms."""
    waits = []
    text = headers.get(b"retry-after", b"").decode("latin-1")
    with suppress(ValueError):
        waits.append(float(headers.get(b"retry-after-ms", b"")) / 1000)
    try:
        waits.append(float(text))
    except ValueError:
        with suppress(ValueError, OverflowError):
            waits.append(parsedate_to_datetime(text).timestamp() - time.time())
    return max((wait for wait in waits if 0 <= wait < math.inf), default=None)
