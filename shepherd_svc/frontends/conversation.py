"""Feeds a session with whatever a frontend reads, until that ends."""

import asyncio
import signal
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine
from typing import Protocol

from msgspec import Struct

from shepherd_svc.agent.events import Event, Outcome
from shepherd_svc.agent.session import Session
from shepherd_svc.system.errors import SetupError

EXIT_CODES = {Outcome.ANSWERED: 0, Outcome.FAILED: 2, Outcome.LIMITED: 3, Outcome.STOPPED: 130}
_FAREWELLS = ("exit", "quit", "/exit", "/quit")


class View(Protocol):
    def show(self, event: Event) -> None: ...

    def tell(self, text: str) -> None:
        """Shows what a command has printed."""

    def complain(self, problem: str) -> None: ...


class Conversation(Struct):
    session: Session
    view: View
    # Takes in any change to the configuration.
    refresh: Callable[[], Awaitable[None]]
    # Runs a slash command and returns its output, or None if the line is no command.
    command: Callable[[str], Awaitable[str | None]]

    async def hold(self, inputs: AsyncIterable[str | SetupError], *, attended: bool) -> int:
        """Returns the exit code: for a script, that of the first thing that went wrong."""
        first_failure = 0
        async for given in inputs:
            if isinstance(given, str) and given.strip() in _FAREWELLS:
                break
            code = await self._stoppable(self._take(given))
            first_failure = first_failure or code
            if code == EXIT_CODES[Outcome.STOPPED] and not attended:
                return code
        return 0 if attended else first_failure

    async def ask_once(self, prompt: str) -> int:
        """It is never a command, since a script may have it from anywhere."""

        async def ask() -> int:
            return EXIT_CODES[await self.session.ask(prompt)]

        return await self._stoppable(ask())

    async def _stoppable(self, job: Coroutine[None, None, int]) -> int:
        loop, work = asyncio.get_running_loop(), asyncio.create_task(job)
        loop.add_signal_handler(signal.SIGINT, lambda: work.cancelling() or work.cancel())
        try:
            return await work
        except asyncio.CancelledError:
            if (ours := asyncio.current_task()) and ours.cancelling():
                raise
            return EXIT_CODES[Outcome.STOPPED]
        finally:
            loop.remove_signal_handler(signal.SIGINT)

    async def _take(self, given: str | SetupError) -> int:
        try:
            if isinstance(given, SetupError):
                raise given
            if not given.strip():
                return 0
            await self.refresh()
            if (printed := await self.command(given)) is None:
                return EXIT_CODES[await self.session.ask(given)]
        except SetupError as error:
            self.view.complain(str(error))
            return 1
        self.view.tell(printed)
        return 0
