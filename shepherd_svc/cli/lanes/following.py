"""Shows a lane's work as it goes on. If no daemon runs, it is done in this process."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from shepherd_svc.cli.common import home
from shepherd_svc.cli.lanes.common import say
from shepherd_svc.cli.lanes.run import verdict
from shepherd_svc.lanes import views
from shepherd_svc.lanes.records import LIVE, Run
from shepherd_svc.lanes.runs import queue
from shepherd_svc.lanes.runs.journal import read_log
from shepherd_svc.lanes.runs.recovery import recover
from shepherd_svc.lanes.site import Site
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.terminal import printable_lines

_POLL_SECONDS = 0.1
_FAILED, _LIMITED, _INTERRUPTED = 2, 3, 130


def follow_run(site: Site, ask: Callable[[], Run], detach: bool, as_json: bool) -> None:
    if detach and not site.daemons.is_shown():
        raise SetupError("--detach needs the daemon. Start it with `shepherd --cliserver`.")
    run, tail = ask(), Tail(site, is_quiet=as_json)

    def is_over() -> bool:
        now = site.get(Run, run.id)
        tail.show(now)
        return now.state not in LIVE

    was_stopped = not detach and follow(site, run.lane, is_over, lambda: queue.stop(site, run))
    say(verdict(row := views.run(site, run)), row, as_json)
    kind = row["diagnosis"] and row["diagnosis"]["kind"]
    if kind not in (None, "asked"):
        sys.exit(_INTERRUPTED if was_stopped else _LIMITED if kind == "budget_cap" else _FAILED)


class Tail:
    def __init__(self, site: Site, *, is_quiet: bool) -> None:
        self._site = site
        self._is_quiet = is_quiet
        self._positions: dict[int, int] = {}

    def show(self, run: Run) -> None:
        text, self._positions[run.id] = read_log(self._site, run, self._positions.get(run.id, 0))
        if not self._is_quiet:
            print(end=printable_lines(text), file=sys.stderr, flush=True)


def follow(site: Site, lane: int, is_over: Callable[[], bool], stop: Callable[[], None]) -> bool:
    """Returns whether the person has stopped it, with Ctrl-C."""
    where, pressed = home(), asyncio.Event()

    def look() -> bool:
        recover(site)
        if pressed.is_set():
            with suppress(SetupError):
                stop()
        return is_over()

    async def watch() -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task
        loop.add_signal_handler(signal.SIGINT, pressed.set)
        async with AsyncExitStack() as stack:
            own_work = None
            if not site.daemons.is_shown():
                from shepherd_svc.cli.lanes.staging import own_foreman

                own_work = own_foreman(where, stack).attend(lane)
            for number in (signal.SIGTERM, signal.SIGHUP):
                loop.add_signal_handler(number, task.cancel)
            while not await asyncio.to_thread(look):
                if own_work and own_work.done() and not await asyncio.to_thread(look):
                    raise SetupError("Its work could not go on. See the error above.")
                await asyncio.sleep(_POLL_SECONDS)

    try:
        asyncio.run(watch())
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
    return pressed.is_set()
