"""Builds the gateway from the chosen configuration, and again whenever that changes."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shepherd_svc.auth.key_store import CppKeys, KeyDatabase, KeyTable
from shepherd_svc.auth.keyring import Keyring, KeySource
from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.auth.owners import Owners
from shepherd_svc.auth.remote_keys import RemoteKeys
from shepherd_svc.backends.attempt import Shared
from shepherd_svc.backends.factory import Connected, connect
from shepherd_svc.backends.gateway import Gateway
from shepherd_svc.backends.routing import Router
from shepherd_svc.backends.signatures import SignatureMemory
from shepherd_svc.commands.home import Home
from shepherd_svc.config.presets import LOCAL_TYPES
from shepherd_svc.config.providers import Provider
from shepherd_svc.config.settings import Config
from shepherd_svc.metering.ledger import Ledger
from shepherd_svc.metering.meter import Meter
from shepherd_svc.system import logs
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import fingerprint
from shepherd_svc.system.ticks import next_tick

if TYPE_CHECKING:
    from shepherd_svc.agent.assistant import Assistant
    from shepherd_svc.memory.memory import MemoryFile
    from shepherd_svc.metering.quota import Quota
    from shepherd_svc.smcp.servers import McpServers

log = logging.getLogger(__name__)

_CATCH_UP_TICKS = 5
_LISTENER = attrgetter("host", "port", "tls", "ssl_cert", "ssl_key", "workers", "store")


class Wiring:
    """What outlives a reload, and the gateways that come and go around it."""

    def __init__(
        self,
        home: Home,
        choose: Callable[[], Config],
        keyring: Keyring,
        *,
        for_sessions: bool = False,
        is_worker: bool = False,
    ) -> None:
        """For sessions, a provider's trouble is told when that provider is wanted."""
        self._is_worker = is_worker
        # By name, why a provider can't be used.
        self.left_out: dict[str, str] = {}
        self._for_sessions = for_sessions
        self._home = home
        self._in_use = home.in_use()
        self._choose = choose
        self._marks = self._fingerprints()
        self.config = config = choose()
        self.on_reload: Callable[[], None] = lambda: None
        self._reloading = asyncio.Lock()
        self._keyring = keyring
        is_shared = home.store.is_remote or config.settings.workers > 1 or is_worker
        self._owners = Owners(home.store, is_shared=is_shared)
        self._signatures = SignatureMemory()
        self._ledger = Ledger(home.store, home.unsent, config.settings.ledger_days)
        quota = _quota(home, self._ledger) if is_shared else None
        self._meter = Meter(self._ledger, config.settings, lambda: len(keyring.stored), quota)
        self._remote_keys: dict[tuple[str, str], RemoteKeys] = {}
        self._covered: Sequence[ClientKey] = ()
        # The last is the one in use. The others still have calls open.
        self._gateways: list[Gateway] = []
        self._secret_files: list[Path] = []
        self._mcp: McpServers | None = None
        self._memories: dict[Path, MemoryFile] = {}
        self._reload_asked = False
        # The last reload failed.
        self.is_behind = False
        self._refreshing = asyncio.Lock()

    @property
    def gateway(self) -> Gateway:
        return self._gateways[-1]

    async def start(self) -> None:
        await self._build(self.config)
        await self._keyring.refresh()
        await self._meter.start()

    def assistant(self, *, with_mcp: bool = True) -> "Assistant":
        """The first one starts the MCP servers."""
        from shepherd_svc.agent.assistant import Assistant
        from shepherd_svc.memory.memory import MemoryFile
        from shepherd_svc.smcp.servers import McpServers

        home, settings, memory = self._home, self.config.assistant, None
        if settings.memory:
            path = home.memory_file(settings.memory_database)
            memory = self._memories.setdefault(path, MemoryFile(path))
        if with_mcp and not self._mcp:
            self._mcp = McpServers()
            self._follow_mcp()
        mcp = self._mcp or McpServers()
        return Assistant(self.gateway, settings, home.secrets, self._secret_files, memory, mcp)

    async def reload(self) -> None:
        """Raises if the new configuration is bad. The old one then stays."""
        async with self._reloading:
            self._reload_asked = False
            await self._refresh_vaults()
            self._marks, self.is_behind = self._fingerprints(), True
            await self._build(await asyncio.to_thread(self._choose))
            self.is_behind = False
            self._follow_mcp()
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
            await next_tick()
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

    async def follow_vaults(self) -> None:
        """What has changed is taken up as an edit of a file would be."""
        while True:
            await asyncio.sleep(self.config.settings.vault_refresh)
            await self._refresh_vaults()
            # The last reload may have lacked a secret that is there by now.
            self._reload_asked |= self.is_behind and self._home.vaults.are_used

    async def find_key(self, key_id: str) -> ClientKey | None:
        await self._keyring.refresh()
        return self._keyring.with_id(key_id)

    def status(self, key: ClientKey) -> dict[str, Any]:
        vaults = self._home.vaults
        status: dict[str, Any] = {"config_ok": not self.is_behind}
        if vaults.are_used:
            status["vault"] = vaults.status(with_causes=key.has("metrics"))
        if self._mcp and self.config.mcp_servers and key.has("metrics"):
            status["mcp"] = self._mcp.states()
        return status

    def _follow_mcp(self) -> None:
        if self._mcp:
            from shepherd_svc.commands.mcp import follow

            follow(self._mcp, self._home, self.config, self._secret_files)

    async def _refresh_vaults(self) -> None:
        if self._home.vaults.are_used:
            async with self._refreshing:  # or an older answer could overwrite a newer
                for problem in await asyncio.to_thread(self._home.vaults.refresh):
                    log.error("The last good copy stays. %s", problem)

    async def follow_spending(self) -> None:
        while True:
            self._take_quota_ahead()
            await next_tick(_CATCH_UP_TICKS)
            try:
                await self._meter.catch_up()
            except (SetupError, OSError) as error:
                log.error("%s", error)

    def _take_quota_ahead(self) -> None:
        if self._meter.quota:
            for name, connected in self.gateway.router.providers.items():
                self._meter.provider(name, connected.limits)
            if self._covered is not self._keyring.stored:
                self._covered = self._keyring.stored
                for key in self._covered:
                    self._meter.take_ahead(key)

    async def _followed(self, keys: CppKeys | KeyDatabase) -> KeySource:
        if not (isinstance(keys, KeyTable | KeyDatabase) and keys.place.is_remote):
            return keys
        if (name := (str(keys.where), keys.table)) not in self._remote_keys:
            self._remote_keys[name] = await asyncio.to_thread(RemoteKeys, keys)
        return self._remote_keys[name]

    async def close(self) -> None:
        with self._in_use:
            await self._close()

    async def _close(self) -> None:
        if self._mcp:
            await self._mcp.close()
        while self._gateways:
            await self._retire(self._gateways[0])
        for memory in self._memories.values():
            await memory.close()
        closing = [each.close() for each in self._remote_keys.values()]
        await asyncio.gather(self._meter.close(), self._owners.close(), *closing)

    async def _build(self, config: Config) -> None:
        """Changes nothing unless it succeeds."""
        settings = config.settings
        in_vaults = await asyncio.to_thread(self._home.fetch_from_vaults, config)
        stores = (self._home.key_file(settings.apikey_store), self._home.key_database)
        key_sources = [await self._followed(each) for each in stores]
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
            if alone and not (self._is_worker and usable[0].provider.type in LOCAL_TYPES):
                await usable[0].start()
        except BaseException:
            await self._close_unused(usable)
            raise
        router = Router(usable, config.aliases, alone)
        self._gateways.append(Gateway(router, shared, self._meter))
        self._secret_files = secret_files
        self._home.vaults.keep_only(in_vaults)
        if _LISTENER(settings) != _LISTENER(self.config.settings):
            log.warning(
                "A new host, port, store, workers or TLS setting takes effect at the next start."
            )
        self.config, self._meter.settings = config, settings
        self._ledger.days_kept = settings.ledger_days
        self._keyring.read_from(key_sources)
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
        home = self._home
        return [*map(fingerprint, (home.config.path, home.secrets.path)), (home.vaults.version,)]


def _quota(home: Home, ledger: Ledger) -> "Quota":
    from shepherd_svc.metering.quota import Quota

    return Quota(home.store, ledger.run)
