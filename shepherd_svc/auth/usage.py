"""What each key has used since the server started."""

from msgspec import Struct

from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.chat.events import Usage


class Tally(Struct):
    calls: int = 0
    estimated_calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Meter:
    def __init__(self) -> None:
        self.by_key: dict[str, Tally] = {}

    def record(self, key: ClientKey, usage: Usage) -> None:
        tally = self.by_key.get(key.name) or self.by_key.setdefault(key.name, Tally())
        tally.calls += 1
        tally.estimated_calls += usage.estimated
        tally.input_tokens += usage.input
        tally.cached_tokens += usage.cached
        tally.output_tokens += usage.output
