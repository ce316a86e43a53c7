"""Wires a session to the frontend that the flags and the terminal call for, and runs it."""

import asyncio
import os
import select
import signal
import stat
import sys
from collections.abc import AsyncIterable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from shepherd_svc import __version__
from shepherd_svc.agent.attachments import attached, read_attachment
from shepherd_svc.agent.cpp_session import cpp_messages
from shepherd_svc.agent.events import Notice
from shepherd_svc.agent.log import SessionLog, latest_in, sessions_at
from shepherd_svc.agent.session import Session
from shepherd_svc.chat.messages import Content
from shepherd_svc.cli.choices import Choices
from shepherd_svc.cli.common import FILE_FLAGS
from shepherd_svc.cli.setups import Setups
from shepherd_svc.cli.slash import Live
from shepherd_svc.commands.home import Home
from shepherd_svc.commands.tools import allow
from shepherd_svc.frontends import jsonl
from shepherd_svc.frontends.conversation import Conversation, View
from shepherd_svc.frontends.stdio import Lines
from shepherd_svc.frontends.terminal.approvals import approve
from shepherd_svc.frontends.terminal.view import TerminalView, is_screen
from shepherd_svc.system.errors import SetupError, nearest
from shepherd_svc.tools.access import Approver, Need
from shepherd_svc.tools.toolbox import matches

_PIPE_PATIENCE = 2
_INTERRUPTED = 128 + signal.SIGINT


class _Mode(Struct, frozen=True):
    # A person is typing the prompts.
    attended: bool
    # A person can be asked for approval.
    can_ask: bool
    # That person has a real terminal, which can edit lines.
    has_keyboard: bool


def chat(home: Home, flags: Mapping[str, Any]) -> int:
    """Returns the exit code."""
    if flags.get("resume") and "session" in flags:
        raise SetupError("Give --continue or --session, not both.")
    mode, choices = _mode(flags), Choices(home, flags)
    if mode.attended and not choices.has_provider():
        from shepherd_svc.cli.welcome import add_first_provider

        add_first_provider(home)
    try:
        choices.config()  # before any wait for input
        # Not uvloop, which would leave the terminal non-blocking, for us and for the user's shell.
        return asyncio.run(_run(home, choices, flags, mode, _attachments(flags)))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except SetupError as error:
        if flags.get("json_lines"):
            jsonl.JsonView().complain(str(error))
        raise


async def _run(
    home: Home, choices: Choices, flags: Mapping[str, Any], mode: _Mode, attachments: list[Content]
) -> int:
    ended_by = _end_on_signals()
    lines = Lines("\n> " if mode.attended else "")
    view, approver = _view(home, flags, mode, lines)
    try:
        async with AsyncExitStack() as stack:
            log = await _open_log(home, flags, view)
            stack.push_async_callback(log.close)
            earlier = choices.go_on_with(log.model)
            setups = Setups(home, choices, view.show, stack)
            session = Session(log, await setups.first(earlier), view.show, approver)
            session.attachments = attachments
            await _choose(session, earlier, setups.first_provider.name)
            _check_tool_names(choices, session, view)
            if isinstance(view, TerminalView):
                view.shows_reasoning = lambda: session.setup.assistant.settings.thinking
            files = {name: flags[name] for name in FILE_FLAGS if name in flags}
            live = Live(session, choices, files)
            if mode.attended:
                view.tell(_banner(session))
            conversation = Conversation(session, view, partial(setups.refresh, session), live.run)
            if "prompt" in flags:
                return await conversation.ask_once(flags["prompt"])
            inputs = _inputs(home, flags, mode, lines, live)
            return await conversation.hold(inputs, attended=mode.attended)
    except asyncio.CancelledError:
        return 128 + ended_by[0] if ended_by else _INTERRUPTED


def _mode(flags: Mapping[str, Any]) -> _Mode:
    forced = os.environ.get("SHEPHERD_INTERACTIVE", "").strip()
    present = (forced == "1" if forced else os.isatty(0)) and not flags.get("json_lines")
    has_keyboard = present and os.isatty(0) and is_screen(sys.stdout)
    can_ask = present and (bool(forced) or sys.stderr.isatty())
    return _Mode(present and "prompt" not in flags, can_ask, has_keyboard)


def _view(
    home: Home, flags: Mapping[str, Any], mode: _Mode, lines: Lines
) -> tuple[View, Approver | None]:
    if flags.get("json_lines"):
        return jsonl.JsonView(), None
    with_figures = mode.attended or "stats" in flags
    view = TerminalView(
        attended=mode.attended, with_figures=with_figures, colour="no_colors" not in flags
    )
    if not mode.can_ask:
        return view, None

    async def read_line(question: str) -> str | None:
        if not mode.has_keyboard:
            return await lines.answer_to(question, view.aside)
        from shepherd_svc.frontends.terminal.prompt import answer_to

        return await answer_to(question)

    return view, partial(approve, view, read_line, partial(_remember, home))


def _remember(home: Home, need: Need) -> None:
    allow(home, need.kind, "" if need.kind == "unconfined" else need.target)


def _inputs(
    home: Home, flags: Mapping[str, Any], mode: _Mode, lines: Lines, live: Live
) -> AsyncIterable[str | SetupError]:
    if flags.get("json_lines"):
        return jsonl.prompts()
    if not mode.has_keyboard:
        return lines
    from shepherd_svc.frontends.terminal.prompt import Keyboard

    return Keyboard(home.data / "history", live.completions)


def _attachments(flags: Mapping[str, Any]) -> list[Content]:
    parts = list(map(attached, flags.get("attach", ())))
    if "prompt" not in flags:
        return parts
    if _has_piped_input():
        with os.fdopen(0, "rb", closefd=False) as piped:
            parts += [read_attachment("standard input", piped)] if piped.peek(1) else []
    if not (parts or flags["prompt"].strip()):
        raise SetupError("The prompt after -e is empty. Is the variable that you gave it set?")
    return parts


def _has_piped_input() -> bool:
    kind = os.fstat(0).st_mode
    if stat.S_ISCHR(kind) or os.environ.get("SHEPHERD_INTERACTIVE") == "1":
        return False
    if select.select([0], [], [], _PIPE_PATIENCE)[0]:
        return True
    # Programs leave a socket open for a child whether or not they have anything for it.
    waits = not stat.S_ISSOCK(kind)
    doing = "Waiting for piped input" if waits else "Going on without piped input, as none came"
    print(f"{doing}. If there is none, add </dev/null", file=sys.stderr)
    return waits


async def _open_log(home: Home, flags: Mapping[str, Any], view: View) -> SessionLog:
    name, folder = flags.get("session"), Path.cwd()
    if not flags.get("resume"):
        return SessionLog(home.sessions, name, folder)
    with sessions_at(home.sessions) as db:
        name = latest_in(db, folder)
    earlier = [] if name else cpp_messages(folder)
    if not (name or earlier):
        view.show(Notice("This folder has no session to continue, so this is a new one."))
    log = SessionLog(home.sessions, name, folder)
    for message in earlier:
        await log.add(message)
    return log


async def _choose(session: Session, earlier: str | None, default: str) -> None:
    """A conversation never goes to another provider unless the user says so."""
    try:
        await session.use(earlier or default)
    except SetupError:
        if not earlier:
            raise
        raise SetupError(
            f"This session used '{earlier}', which can't be used now. Give the flags that it "
            "had, or name a provider with -p."
        ) from None


def _check_tool_names(choices: Choices, session: Session, view: View) -> None:
    names = [tool.name for tool in session.tools()]
    for pattern in (rule.lstrip("!") for rule in choices.tool_rules):
        if not any(matches(name, pattern) for name in names):
            if guess := nearest(pattern, names, 0.8):
                raise SetupError(f"There is no tool '{pattern}'. Did you mean '{guess}'?")
            view.show(Notice(f"No tool is named '{pattern}'."))


def _banner(session: Session) -> str:
    provider, tools = session.provider.provider, session.agent().all_tools().tools
    where = (
        "on the server"
        if session.setup.assistant.settings.server_tools
        else f"in {session.setup.workspace}"
    )
    earlier = f", after {len(session.log.kept)} messages" if session.log.kept else ""
    lines = [
        f"Shepherd v{__version__}",
        f"Provider: {provider.name} ({provider.type})",
        f"Model: {session.model_name}",
        provider.context_size and f"Context: {provider.context_size} tokens",
        f"Tools: {len(tools)} available, {where}" if tools else "Tools: none",
        f"Session: {session.log.name}{earlier}. /help lists the commands.",
    ]
    return "\n".join(line for line in lines if line)


def _end_on_signals() -> list[int]:
    """Returns the list in which the signal will be noted."""
    received: list[int] = []
    task = asyncio.current_task()

    def end(number: int) -> None:
        if task and not received:
            task.cancel()
        received.append(number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, end, number)
    return received
