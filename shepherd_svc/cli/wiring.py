"""Builds the gateway from the chosen configuration, and again whenever that changes."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from shepherd_svc.auth.keyring import Keyring
from shepherd_svc.auth.owners import Owners
from shepherd_svc.backends.attempt import Shared
from shepherd_svc.backends.factory import Connected, connect
from shepherd_svc.backends.gateway import Gateway
from shepherd_svc.backends.routing import Router
from shepherd_svc.backends.signatures import SignatureMemory
from shepherd_svc.commands.home import Home
from shepherd_svc.config.providers import Provider
from shepherd_svc.config.settings import Config
from shepherd_svc.metering.ledger import Ledger
from shepherd_svc.metering.meter import Meter
from shepherd_svc.system import logs
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import fingerprint

if TYPE_CHECKING:
    from shepherd_svc.agent.assistant import Assistant
    from shepherd_svc.memory.memory import MemoryFile

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.4
_CATCH_UP_SECONDS = 2


class Wiring:
    """What outlives a reload, and the gateways that come and go around it."""

    def __init__(
        self,
        home: Home,
        choose: Callable[[], Config],
        keyring: Keyring,
        *,
        for_sessions: bool = False,
    ) -> None:
        """For sessions, a provider's trouble is told when that provider is wanted."""
        # By name, why a provider can't be used.
        self.left_out: dict[str, str] = {}
        self._for_sessions = for_sessions
        self._home = home
        self._choose = choose
        self._marks = self._fingerprints()
        self.config = config = choose()
        self.on_reload: Callable[[], None] = lambda: None
        self._reloading = asyncio.Lock()
        self._keyring = keyring
        self._owners = Owners(home.data / "objects.db")
        self._signatures = SignatureMemory()
        self._ledger = Ledger(home.ledger, config.settings.ledger_days)
        self._meter = Meter(self._ledger, config.settings, lambda: keyring.stored)
        # The last is the one in use. The others still have calls open.
        self._gateways: list[Gateway] = []
        self._secret_files: list[Path] = []
        self._memories: dict[Path, MemoryFile] = {}
        self._reload_asked = False

    @property
    def gateway(self) -> Gateway:
        return self._gateways[-1]

    async def start(self) -> None:
        await self._build(self.config)
        await self._keyring.refresh()
        await self._meter.catch_up()

    def assistant(self) -> "Assistant":
        from shepherd_svc.agent.assistant import Assistant
        from shepherd_svc.memory.memory import MemoryFile

        home, settings, memory = self._home, self.config.assistant, None
        if settings.memory:
            path = home.memory_file(settings.memory_database)
            memory = self._memories.setdefault(path, MemoryFile(path))
        return Assistant(self.gateway, settings, home.secrets, self._secret_files, memory)

    async def reload(self) -> None:
        """Raises if the new configuration is bad. The old one then stays."""
        async with self._reloading:
            self._reload_asked, self._marks = False, self._fingerprints()
            await self._build(await asyncio.to_thread(self._choose))
            self.on_reload()
            await self._retire_the_idle()

    async def reload_if_edited(self) -> None:
        await self._meter.catch_up()
        if self._marks != self._fingerprints():
            await self.reload()

    def ask_for_reload(self) -> None:
        self._reload_asked = True

    async def follow_config(self) -> None:
        """Reloads on request, or once an edit has been left alone for a moment."""
        latest = self._marks
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            before, latest = latest, self._fingerprints()
            if self._reload_asked or self._marks != latest == before:
                try:
                    await self.reload()
                except Exception as error:  # whatever is wrong, the next edit must still be seen
                    log.error(
                        "The configuration was not reloaded, and the old one stays. %s", error
                    )
                else:
                    log.info("The configuration was reloaded.")
            await self._retire_the_idle()

    async def follow_spending(self) -> None:
        while True:
            await asyncio.sleep(_CATCH_UP_SECONDS)
            try:
                await self._meter.catch_up()
            except (SetupError, OSError) as error:
                log.error("%s", error)

    async def close(self) -> None:
        while self._gateways:
            await self._retire(self._gateways[0])
        for memory in self._memories.values():
            await memory.close()
        await self._owners.close()
        await self._ledger.close()

    async def _build(self, config: Config) -> None:
        """Changes nothing unless it succeeds."""
        settings = config.settings
        key_file = self._home.key_file(settings.apikey_store)
        assistant = config.assistant
        if assistant.memory and (
            self._for_sessions or assistant.server_tools or assistant.use_tools
        ):
            self._home.memory_file(assistant.memory_database)
        secret_files = self._home.secret_files(config)  # now, while the file is known to be good
        shared = Shared(settings, self._owners, self._signatures)
        alone = len(config.providers) == 1 and not self._for_sessions
        self.left_out = {}
        usable: list[Connected] = []
        try:
            for provider in config.providers:
                usable += self._connect(provider, shared, alone)
            if not usable:
                name, reason = next(iter(self.left_out.items()))
                raise SetupError(f"None of the providers can be served. '{name}': {reason}")
            if alone:
                await usable[0].start()
        except BaseException:
            await self._close_unused(usable)
            raise
        router = Router(usable, config.aliases, alone)
        self._gateways.append(Gateway(router, shared, self._meter))
        self._secret_files = secret_files
        if (settings.host, settings.port) != (
            self.config.settings.host,
            self.config.settings.port,
        ):
            log.warning("A new host or port takes effect at the next start.")
        self.config, self._meter.settings = config, settings
        self._ledger.days_kept = settings.ledger_days
        self._keyring.read_from([key_file, self._home.key_database])
        logs.configure(settings.log_format, settings.log_level)

    def _connect(self, provider: Provider, shared: Shared, alone: bool) -> list[Connected]:
        running = self.gateway.router.providers.get(provider.name) if self._gateways else None
        try:
            return [connect(provider, self._home.secrets, shared, running)]
        except SetupError as error:
            self.left_out[provider.name] = str(error)
            if self._for_sessions:
                return []
            # On a reload, only a provider that was left out already may be left out.
            if alone or running or (self._gateways and provider not in self.config.providers):
                raise SetupError(f"Provider '{provider.name}': {error}") from None
            log.warning("Provider '%s' is left out. %s", provider.name, error)
            return []

    async def _retire_the_idle(self) -> None:
        while idle := next((each for each in self._gateways[:-1] if not each.open_calls), None):
            await self._retire(idle)

    async def _retire(self, gateway: Gateway) -> None:
        self._gateways.remove(gateway)
        await self._close_unused(list(gateway.router.providers.values()))

    async def _close_unused(self, providers: list[Connected]) -> None:
        used = [each.backend for one in self._gateways for each in one.router.providers.values()]
        for connected in providers:
            if connected.backend not in used:
                await connected.backend.close()

    def _fingerprints(self) -> list[tuple[int, ...]]:
        return [fingerprint(self._home.config.path), fingerprint(self._home.secrets.path)]
