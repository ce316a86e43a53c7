"""A Chat provider with a small window, which counts for itself and forgives nothing."""

import json
import re
from itertools import count

from tests.support.replies import chat_chunk, data

OPENAI = (
    "This model's maximum context length is {limit} tokens. However, your messages resulted in "
    "{sent} tokens."
)
WITHOUT_NUMBERS = "Context size has been exceeded."


class Strict:
    """Makes the calls that a prompt lists, as `CALL name {...}` lines, one a round."""

    def __init__(self, mock, window, *, listed=True, wording=OPENAI, bytes_a_token=3.5):
        self.window, self.listed, self.wording = window, listed, wording
        self.bytes_a_token = bytes_a_token
        self.faults, self.accepted, self.overflows = [], [], 0
        self._serial = count()
        mock.always(self._serve)

    @property
    def last(self):
        return self.accepted[-1]

    def cache_misses(self):
        """How many requests did not begin with all of the one before."""
        pairs = zip(self.accepted, self.accepted[1:], strict=False)
        return sum(later[: len(earlier)] != earlier for earlier, later in pairs)

    def _serve(self, seen):
        seen.server.mock.requests.clear()
        if seen.command == "GET":
            card = {"id": "main-1", "max_model_len": self.window if self.listed else None}
            return seen.send(200, {"data": [card]})
        messages = seen.body["messages"]
        self.faults += _faults(messages)
        sent = int(
            len(json.dumps([messages, seen.body.get("tools")], ensure_ascii=False).encode())
            / self.bytes_a_token
        )
        if sent > self.window:
            self.overflows += 1
            return seen.refuse(400, self.wording.format(limit=self.window, sent=sent))
        self.accepted.append(messages)
        usage = {"prompt_tokens": sent, "completion_tokens": 9}
        ending = [
            chat_chunk({}, "stop"),
            data({"choices": [], "usage": usage}),
            b"data: [DONE]\n\n",
        ]
        return seen.stream([b"".join([chat_chunk(self._reply(messages)), *ending])])

    def _reply(self, messages):
        last = messages[-1]
        if last["role"] == "tool":
            number, _, _ = last["tool_call_id"].removeprefix("call_").partition("_")
            step = int(number) + 1
        else:
            step = 0
        prompt = next(each["content"] for each in reversed(messages) if each["role"] == "user")
        asked = prompt.partition("<recalled_memory>")[0].rpartition("Turn ")[2]
        calls = re.findall(r"^CALL (\w+) (.*)$", asked, re.MULTILINE)
        if step >= len(calls):
            return {"content": f"Answer to {asked.split()[0]}"}
        function = dict(zip(("name", "arguments"), calls[step], strict=True))
        call_id = f"call_{step}_{next(self._serial)}x"
        return {"tool_calls": [{"index": 0, "id": call_id, "function": function}]}


def turn(number, text="", *calls):
    lines = [f"CALL {name} {json.dumps(arguments)}" for name, arguments in calls]
    return "\n".join([f"Turn {number} {text}", *lines])


def _faults(messages):
    faults, owed, used = [], [], set()
    if [each["role"] for each in messages[:2]] != ["system", "user"]:
        faults.append("It does not open with the system prompt and a question.")
    for message in messages:
        if message["role"] == "tool":
            if not owed or owed.pop(0) != message["tool_call_id"]:
                faults.append("A result has no call.")
        elif owed:
            faults.append("A call has no result.")
        for call in message.get("tool_calls", ()):
            owed.append(call["id"])
            json.loads(call["function"]["arguments"])
            faults += ["An id recurs."] * (call["id"] in used)
            used.add(call["id"])
        # The gateway mends a history in these words. A session must not need that.
        if re.search("has no result|Result of the earlier tool call", message["content"] or ""):
            faults.append("A call was parted from its result.")
    if owed or messages[-1]["role"] == "assistant":
        faults.append("There is nothing to answer.")
    return faults
