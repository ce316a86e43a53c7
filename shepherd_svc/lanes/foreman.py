"""Does whatever work lanes are waiting for: all of it in the daemon, or one lane's elsewhere."""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable
from contextlib import closing

from shepherd_svc.lanes.book import After
from shepherd_svc.lanes.records import LIVE, Decision, Event, Lane, Run
from shepherd_svc.lanes.roles import Actor
from shepherd_svc.lanes.runs import queue
from shepherd_svc.lanes.runs.recovery import clear_up, recover
from shepherd_svc.lanes.runs.runner import Stage, execute
from shepherd_svc.lanes.site import Site
from shepherd_svc.system.errors import SetupError
from shepherd_svc.system.files import fingerprint, is_settled
from shepherd_svc.system.threads import end_task, in_thread
from shepherd_svc.system.ticks import next_tick

log = logging.getLogger(__name__)

# For a run whose process has died, which changes no file.
_LOOK_AGAIN_SECONDS = 30
_WORTH_TELLING = ("run", "asked", "report", "merged", "waiting")


class Foreman:
    def __init__(self, site: Site, stage: Stage, notify: Callable[[str], None]) -> None:
        self._site = site.acting_as(Actor.PIPELINE)
        self._stage = stage
        self._notify = notify
        self._attending: dict[int, asyncio.Task[None]] = {}
        self._told_to = time.time()
        self._troubled_until: dict[int, float] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._attending)

    async def follow(self) -> None:
        """Makes this process the daemon."""
        seen: tuple[int, ...] | None = None
        look_at = 0.0
        with self._site.daemons.shown():
            while True:
                mark = fingerprint(self._site.database)
                if mark != seen or time.time() >= look_at:
                    seen = mark if is_settled([mark]) else None
                    look_at = time.time() + _LOOK_AGAIN_SECONDS
                    await self._look()
                await next_tick()

    def attend(self, lane: int) -> asyncio.Task[None]:
        """The task ends when the lane has nothing more to do."""
        if lane not in self._attending:
            self._attending[lane] = asyncio.create_task(self._attend(lane))
        return self._attending[lane]

    async def finish(self) -> None:
        while self._attending:
            await asyncio.wait(self._attending.values())

    async def close(self) -> None:
        """What is at work is interrupted."""
        await asyncio.gather(*map(end_task, list(self._attending.values())))

    async def _look(self) -> None:
        try:
            lanes = await in_thread(lambda _: self._lanes_with_work())
            await self._tell_news()
        except (SetupError, OSError) as error:
            return log.error("Lanes: %s", error)
        for lane in lanes:
            if self._troubled_until.get(lane, 0) < time.time():
                self.attend(lane)
        return None

    def _lanes_with_work(self) -> list[int]:
        recover(self._site)
        with self._site.reading() as book:
            queued, answered = book.all(Run, state="queued"), book.all(Decision, state="answered")
        return [each.lane for each in queued] + [each.lane for each in answered]

    async def _tell_news(self) -> None:
        def news() -> list[tuple[Event, Lane]]:
            with self._site.reading() as book:
                events = book.all(Event, created=After(self._told_to), kind=_WORTH_TELLING)
                self._told_to = max([self._told_to, *(each.created for each in events)])
                return [(each, book.get(Lane, each.lane)) for each in events]

        for event, lane in await asyncio.to_thread(news):
            asks = " Its agent asks:" if event.kind == "asked" else ""
            self._notify(f"Lane {lane.name}:{asks} {event.text}")

    async def _attend(self, lane: int) -> None:
        try:
            while not (claim := self._site.claim(lane)):
                await next_tick()
            with closing(claim):
                await in_thread(lambda _: clear_up(self._site, self._site.get(Lane, lane)))
                while await self._work(lane):
                    await self._tell_news()
        except Exception as error:  # one lane's trouble must not stop the others
            self._troubled_until[lane] = time.time() + _LOOK_AGAIN_SECONDS
            is_expected = isinstance(error, SetupError | OSError)
            trace = "".join(traceback.format_exception(error))
            log.error("A lane's work failed. %s", error if is_expected else trace)
        finally:
            del self._attending[lane]

    async def _work(self, lane: int) -> bool:
        """Returns whether there may be more."""
        if not (run := await in_thread(lambda _: self._next_run(lane))):
            return False
        if run.state == "running":
            await execute(self._site, self._stage, run)
        else:
            await next_tick()
        return True

    def _next_run(self, lane: int) -> Run | None:
        """It is still queued if as many as may be are running."""
        site = self._site
        with site.reading() as book:
            run = book.latest(Run, lane=lane)
            asked = {each.state for each in book.all(Decision, lane=lane)}
            is_closed = book.get(Lane, lane).closed
        if run and run.state not in LIVE and "answered" in asked and "open" not in asked:
            run = None if is_closed else queue.go_on(site, run)
        if not (run and run.state == "queued"):
            return None
        most = site.settings().max_runs
        with site.reading() as book:
            if len(book.all(Run, state="running")) >= most:
                return run
        with site.changing(run) as book:
            if run.state == "queued" and len(book.all(Run, state="running")) < most:
                run.state, run.began = "running", time.time()
        return run
