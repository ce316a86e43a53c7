"""Decides whether a request may come in at all, before any of its body is read."""

import time
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from aiohttp import web

from shepherd_svc.auth.keyring import Keyring
from shepherd_svc.auth.keys import ClientKey, digest_of
from shepherd_svc.auth.runtime import ANYONE
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.frontends.api_server.connection import Exchange
from shepherd_svc.system.addresses import is_loopback

_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key")
_HOSTS_REMEMBERED = 64


class Guard:
    def __init__(
        self, keyring: Keyring, allowed_hosts: Sequence[str], *, loopback: bool, keyless: bool
    ) -> None:
        self._keyring = keyring
        self._allowed_hosts = {_host_name(host) for host in allowed_hosts}
        self._loopback = loopback
        self._keyless = keyless
        self._good_hosts: set[str] = set()

    def check_site(self, request: web.BaseRequest) -> None:
        """Keeps out other sites' pages, whether they post across origins or rebind their name."""
        headers = request.headers
        host = headers.get("Host", "localhost")
        if self._loopback and host not in self._good_hosts:
            name = _host_name(host)
            if not is_loopback(name) and name not in self._allowed_hosts:
                raise ChatError(
                    Fault.FORBIDDEN,
                    "This server does not answer to that Host. Behind a reverse proxy, run "
                    "`shepherd config allowed_hosts NAME` and restart it.",
                )
            if len(self._good_hosts) < _HOSTS_REMEMBERED:
                self._good_hosts.add(host)
        origin = headers.get("Origin")
        if origin is not None and origin.lower().partition("://")[2] != host.lower():
            raise ChatError(Fault.FORBIDDEN, "Requests from other sites' pages are refused.")

    def identify(self, exchange: Exchange, key_in_query: bool) -> ClientKey:
        shown = False
        for token in _tokens(exchange.request, key_in_query):
            shown, digest = True, digest_of(token)
            if key := self._keyring.find(digest):
                _check_expiry(key)
                exchange.digest = digest
                return key
        if self._keyless:
            return ANYONE
        problem = "This API key is not valid" if shown else "An API key is required"
        raise ChatError(
            Fault.UNAUTHENTICATED,
            f"{problem}. Send `Authorization: Bearer KEY`; `shepherd apikey add NAME` makes one.",
        )

    def recheck(self, exchange: Exchange) -> None:
        """Ends a call whose key has since been removed, has expired or has lost the model."""
        if exchange.digest is None:
            return
        key = self._keyring.find(exchange.digest)
        names = exchange.call.model_names if exchange.call else ()
        try:
            if key is None:
                raise ChatError(Fault.UNAUTHENTICATED, "This API key has been removed.")
            _check_expiry(key)
            if names and not key.may_use(*names):
                raise ChatError(Fault.FORBIDDEN, "This key may no longer use this model.")
        except ChatError as error:
            exchange.interrupt(error)


def _tokens(request: web.BaseRequest, key_in_query: bool) -> Iterator[str]:
    """Some clients fill several of these, not all with a key of ours."""
    headers = request.headers
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    if token and scheme.lower() == "bearer":
        yield token.strip()
    yield from (headers[name].strip() for name in _KEY_HEADERS if headers.get(name))
    if key_in_query and (token := request.query.get("key", "")):
        yield token


def _check_expiry(key: ClientKey) -> None:
    if key.expires and key.expires <= time.time():
        raise ChatError(Fault.UNAUTHENTICATED, "This API key has expired. Ask for a new one.")


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host.strip()}").hostname or "?"
    except ValueError:
        return "?"
