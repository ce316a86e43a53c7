"""One attempt's part in the books: reserved before it is sent, and settled however it ends."""

import time
from math import inf

from msgspec import Struct

from shepherd_svc.auth.runtime import LOCAL
from shepherd_svc.backends.backend import Call
from shepherd_svc.backends.factory import Connected
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.chat.events import Usage
from shepherd_svc.metering.meter import LiveAccount, Meter
from shepherd_svc.metering.records import CHAINED, Entry
from shepherd_svc.wire.body import TRUE, value_at
from shepherd_svc.wire.replies import Progress

# A token is never shorter than a byte, and no window is longer than this.
_MOST_INPUT = 1_000_000
# For a request that sets no limit, where the provider's settings give none.
_MOST_OUTPUT = 32_000
_MOST_CHOICES = 128
_NOTHING = Usage()


class UnpricedError(ChatError):
    """Another deployment's price may be known."""


class Bill(Struct, gc=False):
    meter: Meter
    call: Call
    connected: Connected
    model: str
    key: LiveAccount
    provider: LiveAccount
    progress: Progress
    began: float
    holds: list[tuple[LiveAccount, tuple[int, int]]] = []

    async def reserve(self, account: LiveAccount) -> None:
        call, price = self.call, self.connected.prices.of(self.model)
        if price is None and account.money.left < inf:
            raise self._unpriced()
        if "background" in call.body and call.body["background"] == TRUE:
            message = (
                f"{account.title} has a budget, and a background call never says what it used."
            )
            raise ChatError(Fault.FORBIDDEN, message, param="background")
        asked, written = min(call.size, _MOST_INPUT), self._most_output()
        cost = price.most(asked, written, time.time()) if price else 0
        held = account.reserve(cost, asked + written, self.meter.today)
        if held is None:
            held = await self.meter.wait_to_reserve(account, cost, asked + written)
            self.began = time.monotonic()
        self.holds.append((account, held))

    def settle(self, error: BaseException | None, started: bool) -> None:
        try:
            unreachable = isinstance(error, ChatError) and error.fault is Fault.OUTAGE
            if self.progress.requests or unreachable:
                self._record(error, started)
        finally:
            for account, held in self.holds:
                self.meter.release(account, held)

    def _most_output(self) -> int:
        body, limit = self.call.body, 0
        if self.call.operation == "embed":
            return 0
        for path in self.call.dialect.knobs["max_tokens"]:
            if (path in body or "." in path) and type(asked := value_at(body, path)) is int:
                limit = max(limit, min(asked, _MOST_INPUT))
        limit = limit or self.connected.provider.max_output_tokens or _MOST_OUTPUT
        if "n" in body or "generationConfig" in body:
            choices = value_at(body, "n") or value_at(body, "generationConfig.candidateCount")
            limit *= min(max(choices, 1), _MOST_CHOICES) if type(choices) is int else 1
        return limit

    def _record(self, error: BaseException | None, started: bool) -> None:
        call, progress, key = self.call, self.progress, self.call.key
        usage, ended = progress.usage, progress.done or progress.reason
        # SDKs hang up as soon as they have the last event.
        outcome = "ok" if error is None or progress.done else "cancelled"
        if isinstance(error, ChatError):
            outcome = error.fault.name.lower()
            # A refusal costs nothing. A provider that went silent may still have done the work.
            if not (started or usage or (error.status == 504 and progress.requests)):
                usage, ended = _NOTHING, True
        if not (ended and usage and (usage.input or usage is _NOTHING)):
            usage = call.estimated_usage(progress)

        now, price = time.time(), self.connected.prices.of(self.model, progress.model)
        entry = Entry(
            now,
            call.request_id,
            key.id,
            CHAINED if call.hops and key.id == LOCAL else key.name,
            self.connected.provider.name,
            self.model,
            outcome,
            usage.input,
            usage.cached,
            usage.reasoning,
            usage.output,
            usage.estimated,
            0 if usage is _NOTHING else price.cost(usage, now) if price else None,
            time.monotonic() - self.began,
        )
        self.meter.record(entry, self.key, self.provider, call.input_estimate)

    def _unpriced(self) -> UnpricedError:
        return UnpricedError(
            Fault.FORBIDDEN,
            f"A money budget applies, and the price of '{self.model}' is not known. The gateway's "
            "operator can set it, in dollars for a million tokens, with "
            f"`shepherd provider {self.connected.provider.name} price INPUT OUTPUT --model NAME`, "
            "once the provider is saved with `shepherd provider add`.",
            param="model",
        )
