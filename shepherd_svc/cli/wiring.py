"""Builds the gateway from the chosen configuration, and again whenever that changes."""

import asyncio
import logging
from collections.abc import Callable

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

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.4
_CATCH_UP_SECONDS = 2


class Wiring:
    """What outlives a reload, and the gateways that come and go around it."""

    def __init__(self, home: Home, config: Config, keyring: Keyring) -> None:
        self._home = home
        self._config = config
        self._keyring = keyring
        self._marks = self._fingerprints()
        self._owners = Owners(home.data / "objects.db")
        self._signatures = SignatureMemory()
        self._ledger = Ledger(home.ledger, config.settings.ledger_days)
        self._meter = Meter(self._ledger, config.settings, lambda: keyring.stored)
        # The last is the one in use. The others still have calls open.
        self._gateways: list[Gateway] = []
        self._reload_asked = False

    @property
    def gateway(self) -> Gateway:
        return self._gateways[-1]

    async def start(self) -> None:
        await self._build(self._config)
        await self._keyring.refresh()
        await self._meter.catch_up()

    def ask_for_reload(self) -> None:
        self._reload_asked = True

    async def follow_config(
        self, choose: Callable[[], Config], use: Callable[[Gateway], None]
    ) -> None:
        """Reloads on request, or once an edit has been left alone for a moment."""
        latest = self._marks
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            before, latest = latest, self._fingerprints()
            if self._reload_asked or self._marks != latest == before:
                self._reload_asked, self._marks = False, latest
                try:
                    await self._build(await asyncio.to_thread(choose))
                except Exception as error:  # whatever is wrong, the next edit must still be seen
                    log.error(
                        "The configuration was not reloaded, and the old one stays. %s", error
                    )
                else:
                    use(self.gateway)
                    log.info("The configuration was reloaded.")
            for idle in [each for each in self._gateways[:-1] if not each.open_calls]:
                await self._retire(idle)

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
        await self._owners.close()
        await self._ledger.close()

    async def _build(self, config: Config) -> None:
        """Changes nothing unless it succeeds."""
        settings = config.settings
        key_file = self._home.key_file(settings.apikey_store)
        shared = Shared(settings, self._owners, self._signatures)
        alone = len(config.providers) == 1
        usable: list[Connected] = []
        try:
            for provider in config.providers:
                usable += self._connect(provider, shared, alone)
            if not usable:
                raise SetupError("None of the providers can be served. Mend one of them.")
            if alone:
                await usable[0].start()
        except BaseException:
            await self._close_unused(usable)
            raise
        router = Router(usable, config.aliases, alone)
        self._gateways.append(Gateway(router, shared, self._meter))
        if (settings.host, settings.port) != (
            self._config.settings.host,
            self._config.settings.port,
        ):
            log.warning("A new host or port takes effect at the next start.")
        self._config, self._meter.settings = config, settings
        self._ledger.days_kept = settings.ledger_days
        self._keyring.read_from([key_file, self._home.key_database])
        logs.configure(settings.log_format, settings.log_level)

    def _connect(self, provider: Provider, shared: Shared, alone: bool) -> list[Connected]:
        running = self.gateway.router.providers.get(provider.name) if self._gateways else None
        try:
            return [connect(provider, self._home.secrets, shared, running)]
        except SetupError as error:
            # On a reload, only a provider that was left out already may be left out.
            if alone or running or (self._gateways and provider not in self._config.providers):
                raise SetupError(f"Provider '{provider.name}': {error}") from None
            log.warning("Provider '%s' is left out. %s", provider.name, error)
            return []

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
