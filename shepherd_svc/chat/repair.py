"""Puts a history into the shape that every provider accepts, in one pass before it is sent.

Afterwards roles alternate, each tool call is answered at the head of the next message, ids are
legal and unique, no text is empty, and all reasoning was signed by the model about to read it.
"""

import hashlib
import re
import secrets
from collections import defaultdict, deque

from shepherd_svc.chat.errors import bad_request
from shepherd_svc.chat.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult
from shepherd_svc.chat.prompt import Prompt, ToolChoice

# Each pattern is the intersection of all providers' rules.
_LEGAL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")

NO_RESULT = "This tool call was interrupted and has no result."


def legal_name(name: str) -> str:
    """A stable alias. The digest keeps `a.b` and `a:b` apart."""
    if _LEGAL_NAME.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", name)[-54:]
    return f"{readable if readable[:1].isalpha() else '_' + readable}_{_digest(name)[:6]}"


def legal_id(call_id: str) -> str:
    """For a reply's ids, which the client may later send on a relay to a stricter provider."""
    return call_id if re.fullmatch(r"[A-Za-z0-9_-]+", call_id) else "call_" + secrets.token_hex(12)


def repair(prompt: Prompt, issuer: str | None, used_ids: set[str] | None = None) -> dict[str, str]:
    """Returns each tool's real name by its alias. No issuer, no reasoning.

    It changes the prompt and its tools, but none of the messages that it was given.
    """
    real_names = {}
    for tool in prompt.tools:
        alias = legal_name(tool.name)
        real_names[alias], tool.name = tool.name, alias
    if prompt.tool_choice and prompt.tool_choice.name:
        prompt.tool_choice = ToolChoice("required", legal_name(prompt.tool_choice.name))

    history = _History(issuer, set() if used_ids is None else used_ids)
    for message in prompt.messages:
        history.add(message)
    history.close_calls()
    ends_with_user = bool(prompt.messages) and prompt.messages[-1].role == "user"
    prompt.messages = messages = history.messages
    if ends_with_user and messages and messages[-1].role == "assistant":
        messages.append(Message("user", [Text("(empty)")]))  # or the answer would be continued
    if len(messages) == 1 and messages[0].role == "system":
        messages[0].role = "user"  # some providers must have one
    return real_names


class _History:
    def __init__(self, issuer: str | None, used_ids: set[str]) -> None:
        self.messages: list[Message] = []
        self._issuer = issuer
        self._used_ids = used_ids
        # The last assistant turn's results in call order, and those still owed, by client's id.
        self._results: list[Part] = []
        self._owed: defaultdict[str, deque[ToolResult]] = defaultdict(deque)
        # What was said since that turn. It has to wait behind the results.
        self._since: list[Message] = []

    def add(self, message: Message) -> None:
        if message.role == "assistant" and self._since:
            self.close_calls()
        kept: list[Part] = []
        for part in message.parts:
            if type(part) is Text:
                if part.text and not part.text.isspace():
                    kept.append(part)
            elif type(part) is ToolCall:
                if message.role != "assistant":
                    raise bad_request("Only an assistant message can hold a tool call.")
                kept.append(self._open_call(part))
            elif type(part) is ToolResult:
                kept += self._answer(part)
            elif type(part) is not Reasoning or (
                part.signature and part.signature.issuer == self._issuer
            ):
                kept.append(part)
        if message.role == "assistant":
            self._append(Message("assistant", kept))
        else:
            self._since.append(Message(message.role, kept))

    def close_calls(self) -> None:
        if self._results:
            self.messages.append(Message("user", self._results))
        for message in self._since:
            if message.parts:
                self._append(message)
        self._results, self._since = [], []
        self._owed.clear()

    def _open_call(self, given: ToolCall) -> ToolCall:
        call_id = given.id
        if call_id in self._used_ids or not _LEGAL_ID.fullmatch(call_id):
            call_id = "call_" + _digest(f"{len(self._used_ids)} {call_id}")
        self._used_ids.add(call_id)
        awaited = ToolResult(call_id, [Text(NO_RESULT)], True)
        self._owed[given.id].append(awaited)
        self._results.append(awaited)
        return ToolCall(call_id, legal_name(given.name), given.arguments or "{}", given.cache)

    def _answer(self, given: ToolResult) -> list[Part]:
        """Fills in the awaited result. One that nothing awaits stays, as plain content."""
        owed, content = self._owed.get(given.call_id), given.content
        if isinstance(content, list) or not owed:
            content = [item for item in given.parts() if type(item) is not Text or item.text]
            if not owed:
                return [Text(f"Result of the earlier tool call {given.call_id}:"), *content]
        result = owed.popleft()
        result.content, result.is_error, result.cache = content, given.is_error, given.cache
        return []

    def _append(self, message: Message) -> None:
        if self.messages and self.messages[-1].role == message.role:
            self.messages[-1].parts += message.parts
        elif message.parts:
            self.messages.append(message)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
