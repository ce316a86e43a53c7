"""Wires the gateway together, runs it, and takes it down in order."""

import asyncio
import gc
import json
import logging
import shlex
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import uvloop

from shepherd_svc import __version__
from shepherd_svc.auth.keyring import Keyring
from shepherd_svc.auth.owners import Owners
from shepherd_svc.auth.runtime import ANYONE, RunningServer, published
from shepherd_svc.auth.usage import Meter
from shepherd_svc.backends.attempt import Shared
from shepherd_svc.backends.factory import Connected, connect
from shepherd_svc.backends.gateway import Gateway
from shepherd_svc.backends.routing import Router
from shepherd_svc.backends.signatures import SignatureMemory
from shepherd_svc.chat.errors import ChatError
from shepherd_svc.cli.choices import Choices
from shepherd_svc.commands.home import Home
from shepherd_svc.config.settings import Config
from shepherd_svc.frontends.api_server.guard import Guard
from shepherd_svc.frontends.api_server.server import ApiServer
from shepherd_svc.system.addresses import in_url, is_loopback
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.listen import allow_many_connections, bind
from shepherd_svc.system.paths import runtime_dir
from shepherd_svc.system.terminal import printable

log = logging.getLogger(__name__)

# For the printed request, where the client has to name a model. Elsewhere it lists them.
_EXAMPLE_MODELS = {
    "api.openai.com": "gpt-4o-mini",
    "api.anthropic.com": "claude-haiku-4-5",
    "generativelanguage.googleapis.com": "gemini-2.5-flash",
}


def serve(home: Home, choices: Choices) -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    settings = choices.config.settings
    allow_many_connections()
    with bind(settings.host, settings.port) as listener:
        if choices.keyless and not is_loopback(listener.getsockname()[0]):
            raise SetupError(
                "--auth-mode none would let any machine spend your provider's key. Leave out "
                "--host, or leave out --auth-mode and give clients keys: `shepherd apikey add`."
            )
        with suppress(asyncio.CancelledError):  # stopped before it had started
            uvloop.run(_run(home, choices, listener))


def list_models(home: Home, choices: Choices) -> None:
    async def listing() -> None:
        async with _gateway(home, choices.config) as gateway:
            for card in await gateway.router.cards(ANYONE, hops=0):
                print(printable(card.id))

    uvloop.run(listing())


async def _run(home: Home, choices: Choices, listener: socket.socket) -> None:
    settings = choices.config.settings
    address, port = listener.getsockname()[:2]
    everywhere = ip_address(address).is_unspecified
    running = RunningServer.new({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port)
    keyring = Keyring([home.key_file(settings.apikey_store), home.key_database], running.keys())
    loopback = is_loopback(address)
    guard = Guard(keyring, settings.allowed_hosts, loopback=loopback, keyless=choices.keyless)
    stop = _Stop()

    async with _gateway(home, choices.config) as gateway:
        if len(gateway.router.providers) == 1:
            await gateway.router.default.backend.start()
        server = ApiServer(gateway, keyring, guard, settings)
        await keyring.refresh()
        listener.listen()  # from here on the port is ours, so its keys can be published
        with published(running, runtime_dir()) as header_file:
            await server.start(listener)
            url = f"http://{in_url(running.address)}:{port}"
            print(f"Shepherd {__version__} is serving {_served(gateway.router)} at {url}")
            if loopback:
                print("It is reachable from this machine only. For others, add --host 0.0.0.0")
            else:
                where = "every address of this machine" if everywhere else address
                print(f"Other machines can reach it on {where}, over plain HTTP.")
            if choices.keyless:
                print("It asks for no key: any user or program on this machine can call it.")
            elif not keyring.stored:
                print("No client has a key yet. Make one with: shepherd apikey add NAME")
            print(f"Try it:\n{_example(url, header_file, gateway.router)}", flush=True)
            # What start-up made lives for ever, and requests leave almost no cycles.
            gc.freeze()
            gc.set_threshold(20_000)
            await stop.wait()
        await server.drain(stop.again)


class _Stop:
    """SIGTERM or Ctrl-C: cancels the start, or begins the drain. A second one ends the drain."""

    def __init__(self) -> None:
        self.again = asyncio.Event()
        self._asked = asyncio.Event()
        self._starting = asyncio.current_task()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)

    async def wait(self) -> None:
        self._starting = None
        await self._asked.wait()

    def _on_signal(self) -> None:
        if self._asked.is_set():
            self.again.set()
        elif self._starting:
            self._starting.cancel()
        self._asked.set()


@asynccontextmanager
async def _gateway(home: Home, config: Config) -> AsyncIterator[Gateway]:
    async with AsyncExitStack() as stack:
        owners = Owners(home.data / "objects.db")
        stack.push_async_callback(owners.close)
        shared = Shared(config.settings, owners, SignatureMemory())
        usable: list[Connected] = []
        for provider in config.providers:
            try:
                usable.append(connect(provider, home.secrets, shared))
                stack.push_async_callback(usable[-1].backend.close)
            except SetupError as error:
                if len(config.providers) == 1:
                    raise
                log.warning("Provider '%s' is left out. %s", provider.name, error)
        if not usable:
            raise SetupError("None of the providers can be served. Mend one of them.")
        try:
            router = Router(usable, config.aliases, alone=len(config.providers) == 1)
            yield Gateway(router, shared, Meter())
        except ChatError as error:
            raise SetupError(error.message) from None


def _served(router: Router) -> str:
    return ", ".join(
        f"{name} ({printable(each.model)})" if each.model else name
        for name, each in router.providers.items()
    )


def _example(url: str, header_file: Path, router: Router) -> str:
    curl = f"  curl -sS -H {shlex.quote(f'@{header_file}')} {url}"
    default = router.default
    model = default.model or _EXAMPLE_MODELS.get(default.host)
    if model is None:
        return f"{curl}/v1/models"
    if not router.sole:
        model = default.provider.name if default.model else f"{default.provider.name}/{model}"
    messages = [{"role": "user", "content": "Say hello in one short sentence."}]
    body = shlex.quote(json.dumps({"model": model, "messages": messages}))
    return f"{curl}/v1/chat/completions -H 'Content-Type: application/json' -d {body}"
