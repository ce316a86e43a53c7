"""The TUI: the conversation above, a status line, and the prompt below."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, ClassVar, TypeVar, assert_never

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Static

from shepherd_svc.agent.events import (
    Event,
    Notice,
    Outcome,
    PromptTaken,
    ReplyEnded,
    ToolEnded,
    ToolStarted,
    TurnEnded,
)
from shepherd_svc.chat.events import ReasoningDelta, TextDelta
from shepherd_svc.frontends.conversation import FAREWELLS, Conversation, Partner, Seat
from shepherd_svc.frontends.tui.widgets import Editor, Folded, Question, Reply, ToolCallFold, plain
from shepherd_svc.frontends.wording import prompt_line, status_line
from shepherd_svc.system.errors import SetupError
from shepherd_svc.tools.access import Answer, Need

# Each is laid out again when the window changes its size.
_SCROLLBACK = 500
_STATUS_PADDING = 2

Speaking = TypeVar("Speaking", Reply, Folded)


class Tui(App[SetupError | None]):
    ENABLE_COMMAND_PALETTE = False
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "stop", priority=True),
        Binding("ctrl+d", "leave", priority=True),
        Binding("ctrl+o", "fold", priority=True),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]

    def __init__(self, connect: Callable[[Seat, AsyncExitStack], Awaitable[Partner]]) -> None:
        super().__init__(ansi_color=True)
        self._connect = connect
        self._thread = VerticalScroll(id="thread", can_focus=False)
        self._entries: deque[Widget] = deque()
        self._status, self._editor = Static(id="status"), Editor()
        self._typed: asyncio.Queue[str] = asyncio.Queue()
        self._partner: Partner | None = None
        self._talking: asyncio.Task[None] | None = None
        self._speaking: Reply | Folded | None = None
        self._calls: dict[int, ToolCallFold] = {}
        self._taking: set[asyncio.Task[int]] = set()
        self._is_open = True

    async def hold(self) -> int:
        try:
            problem = await self.run_async()
        finally:
            self._is_open = False
            if self._talking:
                self._talking.cancel()
                await asyncio.wait([self._talking])
        if problem:
            raise problem
        return self.return_code or 0

    def compose(self) -> ComposeResult:
        yield from (self._thread, self._status, self._editor)

    def on_mount(self) -> None:
        self._thread.anchor()
        self._editor.focus()
        self._talking = asyncio.create_task(self._talk())
        self._talking.add_done_callback(self._leave_with)

    def on_resize(self) -> None:
        self.call_later(self._update_status)

    def on_editor_sent(self, sent: Editor.Sent) -> None:
        if sent.text.strip() in FAREWELLS:
            return self.exit()
        self._thread.anchor()
        return self._typed.put_nowait(sent.text)

    async def action_stop(self) -> None:
        if self._partner and await self._partner.stop():
            return
        if not self._taking:
            self._editor.clear()
            return
        for task in self._taking:
            task.cancel()
        self._add(plain("No longer waiting. What the server had not taken is dropped.", "notice"))

    def action_leave(self) -> None:
        if not self._editor.text:
            self.exit()

    def action_fold(self) -> None:
        folds = list(self._thread.query(Folded))
        close = not any(each.collapsed for each in folds)
        for each in folds:
            each.collapsed = close

    def action_page(self, direction: int) -> None:
        lines = direction * (self._thread.size.height - 1)
        self._thread.scroll_relative(y=lines, animate=False, immediate=True)

    def show(self, event: Event) -> None:
        if not self._is_open:
            return
        match event:
            case PromptTaken():
                self._add(plain(prompt_line(event), "prompt"))
            case TextDelta():
                reply = (
                    self._speaking if isinstance(self._speaking, Reply) else self._begin(Reply())
                )
                reply.feed(event.text)
                return
            case ReasoningDelta():
                fold = (
                    self._speaking
                    if isinstance(self._speaking, Folded)
                    else self._begin(Folded("Reasoning"))
                )
                fold.collapsed = not (self._partner and self._partner.shows_reasoning)
                fold.add(event.text)
                return
            case ReplyEnded():
                self._end_words()
            case ToolStarted():
                self._calls[id(event.call)] = fold = ToolCallFold(event)
                self._add(fold)
            case ToolEnded():
                if started := self._calls.pop(id(event.call), None):
                    started.end(event)
            case Notice():
                self._add(plain(event.text, "notice"))
            case TurnEnded():
                self._end_turn(event)
            case _:
                assert_never(event)
        self.call_later(self._update_status)

    def tell(self, text: str) -> None:
        if text.strip():
            self._add(plain(text.rstrip(), "quiet"))

    def complain(self, problem: str) -> None:
        self._add(plain(f"Error: {problem}", "problem"))

    async def _talk(self) -> None:
        async with AsyncExitStack() as stack:
            self._partner = await self._connect(
                Seat(self.show, self.tell, self._approve, True, False), stack
            )
            self._editor.completions = self._partner.completions
            conversation = Conversation(self._partner, self)
            self._update_status()
            try:
                while True:
                    line = await self._typed.get()
                    self._add(plain(prompt_line(PromptTaken(line, "")), "prompt"))
                    self._taking.add(task := asyncio.create_task(conversation.take(line)))
                    task.add_done_callback(self._taken)
                    self.call_later(self._update_status)
            finally:
                for task in self._taking:
                    task.cancel()

    def _taken(self, task: asyncio.Task[int]) -> None:
        self._taking.discard(task)
        if self._is_open:
            self._leave_with(task)
            self._update_status()

    def _leave_with(self, talking: asyncio.Task[Any]) -> None:
        if not talking.cancelled() and (error := talking.exception()):
            self.exit(error if isinstance(error, SetupError) else SetupError(str(error)))

    async def _approve(self, need: Need, call: str) -> Answer:
        await self.push_screen(question := Question(need, call))
        try:
            return await question.answered
        finally:
            if self._is_open and self.screen is question:
                self.pop_screen()

    def _begin(self, widget: Speaking) -> Speaking:
        self._add(widget)
        self._speaking = widget
        return widget

    def _end_words(self) -> None:
        if isinstance(self._speaking, Reply):
            self._speaking.close()
        self._speaking = None

    def _end_turn(self, ended: TurnEnded) -> None:
        self._end_words()
        self._calls.clear()
        if ended.problem:
            self.complain(ended.problem)
        elif ended.outcome is Outcome.STOPPED:
            self._add(plain("Stopped.", "notice"))

    def _add(self, widget: Widget) -> None:
        self._end_words()
        self._thread.mount(widget)
        self._entries.append(widget)
        if len(self._entries) > _SCROLLBACK:
            self._entries.popleft().remove()

    def _update_status(self) -> None:
        if partner := self._partner:
            waiting = f", {count} waiting" if (count := len(self._taking) - 1) > 0 else ""
            state = (
                f"working{waiting}, Ctrl-C stops"
                if self._taking or partner.is_busy
                else "Ctrl-O unfolds, Ctrl-D leaves"
            )
            line = status_line(partner.status, state, self.size.width - _STATUS_PADDING)
            self._status.update(Text(line))
