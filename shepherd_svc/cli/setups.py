"""Keeps a terminal's session on the configuration as it stands."""

import logging
from contextlib import AsyncExitStack
from pathlib import Path

from shepherd_svc.agent.events import Emit, Notice
from shepherd_svc.agent.session import Session, Setup
from shepherd_svc.auth.keyring import Keyring
from shepherd_svc.backends.endpoints import endpoints_of
from shepherd_svc.backends.factory import link_to
from shepherd_svc.cli.choices import Choices
from shepherd_svc.cli.wiring import Wiring
from shepherd_svc.commands.home import Home
from shepherd_svc.system.errors import SetupError
from shepherd_svc.tools.memory import MEMORY_TOOLS
from shepherd_svc.tools.remote import remote_tools
from shepherd_svc.tools.tool import Tool


class Setups:
    def __init__(self, home: Home, choices: Choices, emit: Emit, stack: AsyncExitStack) -> None:
        config = choices.for_terminal()
        self.first_provider = config.providers[0]
        self._home = home
        self._choices = choices
        self._emit = emit
        self._stack = stack
        self._wiring = Wiring(home, config, Keyring(()), in_terminal=True)
        self._workspace = self._folder = Path.cwd()
        self._upstream_tools: list[Tool] | None = None
        stack.push_async_callback(self._wiring.close)
        # The turn's own error says the same, and says it better.
        for chatty in ("gateway", "link"):
            logging.getLogger(f"shepherd_svc.backends.{chatty}").setLevel(logging.CRITICAL)

    async def first(self, model: str | None) -> Setup:
        """`model` is the one that a resumed session had."""
        await self._wiring.start()
        if resumed := self._wiring.gateway.router.providers.get((model or "").partition("/")[0]):
            self.first_provider = resumed.provider
        if self._wiring.config.assistant.server_tools:
            self._upstream_tools = await self._fetch_tools()
        return self._setup()

    async def refresh(self, session: Session) -> None:
        try:
            if not await self._wiring.reload_if_edited(self._choices.for_terminal):
                return
        except (SetupError, OSError) as error:
            self._emit(Notice(f"The configuration was not reloaded. {error}"))
            return
        session.setup = self._setup()

    def _setup(self) -> Setup:
        assistant = self._wiring.assistant()
        tools = assistant.tools
        if self._upstream_tools is not None:
            # What this session evicts is in this machine's memory.
            tools = self._upstream_tools + [each for each in tools if each in MEMORY_TOOLS]
        before, workspace = self._workspace, assistant.places.workspace_for(self._folder)
        if self._upstream_tools is None and assistant.offers_any(tools):
            self._workspace = workspace
            workspace.mkdir(exist_ok=True)
            if workspace != before:
                obstacle = assistant.places.obstacle_in(self._folder)
                self._emit(Notice(f"Tools work in {workspace}, to keep them from {obstacle}."))
        return Setup(assistant, tools, workspace, self._choices.sampling(), self._wiring.left_out)

    async def _fetch_tools(self) -> list[Tool]:
        provider, settings = self.first_provider, self._wiring.config.settings
        if provider.type == "llamacpp":
            raise SetupError("--server-tools needs a provider that is a Shepherd server.")
        link = link_to(provider, self._home.secrets, settings, as_owner=True)
        self._stack.push_async_callback(link.close)
        root = endpoints_of(provider).models.rpartition("/models")[0].removesuffix("beta")
        return await remote_tools(link, f"{root or '/v1'}/tools")
