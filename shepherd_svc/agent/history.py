"""The messages that a model is shown. A session's are also stored; see log.py."""

from collections.abc import Iterable

from shepherd_svc.backends.earlier import EarlierTurns
from shepherd_svc.backends.tokens import message_tokens
from shepherd_svc.chat.messages import Message, Text, ToolCall, ToolResult

INTERRUPTED = "This call was interrupted. It may have run in part or in full, and was not repeated."


class History:
    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages = list(messages)
        # An estimate.
        self.tokens = sum(map(message_tokens, self.messages))
        self.earlier = EarlierTurns()

    async def add(self, message: Message) -> None:
        self._append(message)

    async def retract(self) -> None:
        """Takes the last message back."""
        self._pop()

    async def close_calls(self) -> None:
        """Answers the calls that a stop or a crash has left open."""
        answered = set()
        for message in reversed(self.messages):
            answered |= {part.call_id for part in message.parts if type(part) is ToolResult}
            if message.role == "assistant":
                for part in message.parts:
                    if type(part) is ToolCall and part.id not in answered:
                        result = ToolResult(part.id, [Text(INTERRUPTED)], is_error=True)
                        await self.add(Message("user", [result]))
                return

    def _append(self, message: Message) -> None:
        self.messages.append(message)
        self.tokens += message_tokens(message)

    def _pop(self) -> None:
        self.tokens -= message_tokens(self.messages.pop())
