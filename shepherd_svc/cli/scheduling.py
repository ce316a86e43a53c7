"""Wires a scheduler to a terminal's session, or runs one schedule with none."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from shepherd_svc.agent.asks import Ask
from shepherd_svc.agent.log import SessionLog
from shepherd_svc.agent.room import Room, Ticket
from shepherd_svc.agent.session import Session
from shepherd_svc.cli.choices import Choices
from shepherd_svc.cli.setups import Setups, terminal_setups
from shepherd_svc.commands.home import Home
from shepherd_svc.sched.scheduler import Begin, Scheduler, Stage
from shepherd_svc.sched.sets import ScheduleSet


def stage_for(
    home: Home,
    setups: Setups,
    session: Session,
    submit: Callable[[Ask, Begin], Ticket],
    notify: Callable[[str], None],
) -> Stage:
    return Stage(
        submit,
        lambda name: SessionLog(home.sessions, name, Path()),
        setups.current,
        setups.refresh,
        lambda: session.model,
        notify,
        home.secrets,
        setups.find_key,
    )


def run_in_foreground(home: Home, schedules: ScheduleSet, schedule: int) -> None:
    """With no shared session to run in, it has one of its own."""

    async def run() -> None:
        async with AsyncExitStack() as stack:
            setups = await terminal_setups(
                home, Choices(home, {"scheduler": schedules.name}), _unheard, stack
            )
            log = SessionLog(home.sessions, None, Path())
            stack.push_async_callback(log.close)
            room = Room(Session(log, setups.current, _unheard, None), _unheard)
            stack.push_async_callback(room.close)
            await Scheduler(
                schedules, stage_for(home, setups, room.session, room.submit, _unheard)
            ).run_now(schedule)

    asyncio.run(run())


def _unheard(*_: object) -> None:
    """The result is read from the history afterwards."""
