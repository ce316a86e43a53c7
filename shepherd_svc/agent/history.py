"""The messages of one conversation that are in its context. A session also stores them."""

import secrets
import time
from collections.abc import Iterable, Sequence
from datetime import datetime

from shepherd_svc.agent.eviction import Kept
from shepherd_svc.agent.gauge import Gauge
from shepherd_svc.agent.transcript import spoken
from shepherd_svc.backends.earlier import EarlierTurns
from shepherd_svc.chat.messages import Message, Text, ToolCall, ToolResult
from shepherd_svc.memory.entries import Entry
from shepherd_svc.memory.memory import Memory
from shepherd_svc.tools.memory import LOOK_UPS

INTERRUPTED = "This call was interrupted. It may have run in part or in full, and was not repeated."


class History:
    def __init__(self, source: str, name: str = "") -> None:
        # What the archive calls this conversation, and where it says that it came from.
        self.name = name or f"{source}-{secrets.token_hex(4)}"
        self.source = source
        self.kept: list[Kept] = []
        self.has_evicted = False
        self.gauge = Gauge()
        self.earlier = EarlierTurns()
        # The limits to which messages have been shortened, and the last that has been.
        self.shortened: tuple[object, int] = (None, 0)
        self._archived_to = 0

    async def add(self, message: Message) -> None:
        number = self.kept[-1].number + 1 if self.kept else 1
        self.kept.append(Kept.whole(number, time.time(), message))

    async def settle(self) -> None:
        """Called when an eviction has proved enough, and when a turn ends."""

    async def close_calls(self) -> None:
        """Answers the calls that a stop or a crash has left open."""
        answered = set()
        for message in (each.message for each in reversed(self.kept)):
            answered |= {part.call_id for part in message.parts if type(part) is ToolResult}
            if message.role == "assistant":
                for part in message.parts:
                    if type(part) is ToolCall and part.id not in answered:
                        result = ToolResult(part.id, [Text(INTERRUPTED)], is_error=True)
                        await self.add(Message("user", [result]))
                return

    async def archive(self, memory: Memory, leaving: Sequence[Kept] = ()) -> None:
        """Archives all that is new. What is `leaving` may be recalled unasked from now on."""
        if self.kept and (newest := self.kept[-1].number) > self._archived_to:
            entries = list(self._new_entries())
            await memory.write(lambda shelves: shelves.archive(entries, dormant=True))
            self._archived_to = newest
        if ids := [each.id for each in leaving]:
            await memory.write(lambda shelves: shelves.wake(self.name, ids))

    def _new_entries(self) -> Iterable[Entry]:
        start = len(self.kept)
        while start and self.kept[start - 1].number > self._archived_to:
            start -= 1
        while start and self.kept[start].is_result:
            start -= 1  # back to the calls, which name their results' tools
        tools: dict[str, str] = {}
        for each in self.kept[start:]:
            parts = each.message.parts
            tools |= {part.id: part.name for part in parts if type(part) is ToolCall}
            tool = next((tools.get(p.call_id) for p in parts if type(p) is ToolResult), None)
            # A copy of what memory holds would outlive its being forgotten.
            own = [p for p in parts if type(p) is not ToolCall or p.name not in LOOK_UPS]
            speaker, text = spoken(Message(each.message.role, own))
            if each.number > self._archived_to and text and tool not in LOOK_UPS:
                when = datetime.fromtimestamp(each.time).astimezone().isoformat(timespec="seconds")
                source = f"{self.source}, from {tool}" if tool else self.source
                yield Entry(each.id, self.name, speaker, text, when, source)
