"""Puts a tool's need to the clients that can answer it. The first answer counts."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.tools.access import Answer, Need

_PATIENCE_SECONDS, _SECONDS_TO_COME_BACK = 300, 6


class Questions:
    def __init__(
        self, publish: Callable[[str, dict[str, Any]], None], remember: Callable[[Need], None]
    ) -> None:
        # How many viewers have said that they will answer.
        self.listeners = 0
        self._is_closed = False
        self._publish = publish
        self._remember = remember
        self._open: dict[str, tuple[Need, asyncio.Future[Answer]]] = {}

    async def ask(self, need: Need, call: str) -> Answer:
        if self._is_closed or not self.listeners:
            return Answer.NOBODY
        name, answer = secrets.token_hex(8), Answer.NOBODY
        waiting: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._open[name] = need, waiting
        self._publish(
            "approval_request", {"id": name, "call": call, "kind": need.kind, "target": need.target}
        )
        try:
            alone = 0
            for _ in range(_PATIENCE_SECONDS):
                if (await asyncio.wait([waiting], timeout=1))[0]:
                    answer = waiting.result()
                    break
                if (alone := 0 if self.listeners else alone + 1) >= _SECONDS_TO_COME_BACK:
                    break
        finally:
            del self._open[name]
            self._publish("approval_closed", {"id": name, "answer": answer.name.lower()})
        return answer

    def close(self) -> None:
        """A server that is stopping takes no more requests, so no answer could come."""
        self._is_closed = True
        for _, waiting in self._open.values():
            if not waiting.done():
                waiting.set_result(Answer.NOBODY)

    def answer(self, name: str, answer: Answer, key: ClientKey) -> Answer:
        """Returns the answer as it was taken: only an admin's "always" changes the settings."""
        need, waiting = self._open.get(name, (None, None))
        if not need or not waiting or waiting.done():
            raise ChatError(Fault.NOT_FOUND, "That question has been answered, or has lapsed.")
        if need.kind == "unconfined" and answer is not Answer.NO:
            key.require("admin", "let a command run with no sandbox")
        if answer is Answer.ALWAYS and key.has("admin"):
            self._remember(need)
        elif answer is Answer.ALWAYS:
            answer = Answer.ONCE
        waiting.set_result(answer)
        return answer
