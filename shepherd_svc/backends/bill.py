"""One attempt's part in the books: reserved before it is sent, and settled however it ends."""

import re
import time
from math import inf

from msgspec import Struct

from shepherd_svc.auth.runtime import LOCAL
from shepherd_svc.backends.backend import Call
from shepherd_svc.backends.factory import Connected
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.chat.events import Usage
from shepherd_svc.metering.accounts import Hold, SliceUsedError
from shepherd_svc.metering.live import LiveAccount
from shepherd_svc.metering.meter import Meter
from shepherd_svc.metering.records import CHAINED, Entry
from shepherd_svc.wire.body import TRUE, value_at
from shepherd_svc.wire.replies import Progress

# A token is never shorter than a byte, and no window is longer than this.
_MOST_INPUT = 1_000_000
# These can bring in far more tokens than they have bytes. From the size below, the gap between
# bytes and tokens is room enough for a few, and the history is not searched.
_ATTACHMENT = re.compile(
    rb'"(?:type"\s*:\s*"(?:(?:input_)?(?:image|file)|image_url|document)|(?:file|inline)_?[dD]ata)"'
)
_STORED_CONTEXT = {"previous_response_id", "conversation", "prompt", "cachedContent"}
_MOST_PER_ATTACHMENT = 30_000
_MOST_STORED = 200_000
_ROOMY_SIZE = 64 * 1024
# Where the provider's settings give no limit: for a request that sets none, and for any.
_USUAL_OUTPUT = 32_000
_MOST_OUTPUT = 256_000
_MOST_CHOICES = 128
_NUMBER = (int, float)
# A provider's count beyond this, or below zero, is a fault of its own and no count.
_BELIEVABLE = 10**9
_MOST_COST = 10**15
_MAY_BE_NO_MODEL = (Fault.NOT_FOUND, Fault.BAD_REQUEST)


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
    holds: list[tuple[LiveAccount, Hold]] = []
    visited: bool = False

    async def reserve(self, account: LiveAccount, holder: str = "") -> None:
        call, price = self.call, self.connected.prices.of(self.model)
        if price is None and account.money.left < inf:
            raise self._unpriced()
        if "background" in call.body and call.body["background"] == TRUE:
            message = (
                f"{account.title} has a budget, and a background call never says what it used."
            )
            raise ChatError(Fault.FORBIDDEN, message, param="background")
        asked, written = self._most_input(), self._most_output()
        cost = price.most(asked, written, call.service, time.time()) if price else 0
        held = account.reserve(cost, asked + written, self.meter.today, holder)
        if held is None:
            held = await self.meter.wait_to_reserve(account, cost, asked + written, holder)
            self.began = time.monotonic()
        self.holds.append((account, held))

    async def visit_provider(self) -> None:
        if self.provider.has_budget:
            await self.reserve(self.provider, holder=self.call.key.id)
        try:
            self._visit()
        except SliceUsedError:
            await self.meter.with_a_larger_slice(self.provider.name, self._visit)

    def settle(self, error: BaseException | None) -> None:
        try:
            unreachable = isinstance(error, ChatError) and error.fault is Fault.OUTAGE
            if self.progress.requests or unreachable:
                self._record(error)
        finally:
            if self.visited:
                self.meter.end_visit(
                    self.provider, self.call.key, self.call.input_estimate, self.began
                )
            for account, held in self.holds:
                self.meter.release(account, held)

    def _visit(self) -> None:
        self.began = time.monotonic()
        self.meter.visit(self.provider, self.call.key, self.call.input_estimate, self.began)
        self.visited = True

    def _most_input(self) -> int:
        call = self.call
        tokens, history = call.size, call.body.get(call.dialect.history)
        if history and tokens < _ROOMY_SIZE:
            tokens += len(_ATTACHMENT.findall(history)) * _MOST_PER_ATTACHMENT
        if not _STORED_CONTEXT.isdisjoint(call.body):
            tokens += _MOST_STORED
        return min(tokens, _MOST_INPUT)

    def _most_output(self) -> int:
        body, limit = self.call.body, 0
        if self.call.operation == "embed":
            return 0
        for path in self.call.dialect.knobs["max_tokens"]:
            if (path in body or "." in path) and isinstance(asked := value_at(body, path), _NUMBER):
                limit = max(limit, int(asked))
        most = self.connected.provider.max_output_tokens
        limit = min(limit or most or _USUAL_OUTPUT, most or _MOST_OUTPUT)
        if "n" in body or "generationConfig" in body:
            choices = value_at(body, "n") or value_at(body, "generationConfig.candidateCount")
            limit *= min(max(choices, 1), _MOST_CHOICES) if type(choices) is int else 1
        return limit

    def _usage(self, error: BaseException | None) -> Usage | None:
        """None for a call that cost nothing."""
        progress, usage = self.progress, self.progress.usage
        if usage and not (
            0 <= usage.cached <= _BELIEVABLE
            and 0 <= usage.reasoning <= _BELIEVABLE
            and 0 <= usage.cache_written <= _BELIEVABLE
            and 0 <= usage.input <= _BELIEVABLE
            and 0 <= usage.output <= _BELIEVABLE
        ):
            usage = progress.usage = None
        if usage and usage.input and (progress.done or progress.reason):
            return usage
        if isinstance(error, ChatError) and not (usage or progress.events):
            # A provider that began its answer, or went silent, may well have done the work.
            may_have_worked = progress.accepted or (error.status == 504 and progress.requests)
            if error.quoted or not may_have_worked:
                return None
        return self.call.estimated_usage(progress)

    def _record(self, error: BaseException | None) -> None:
        call, key, model = self.call, self.call.key, self.model
        now, used = time.time(), self._usage(error)
        price = self.connected.prices.of(model, self.progress.model)
        cost = 0 if used is None else min(price.cost(used, now), _MOST_COST) if price else None
        usage = used or Usage()
        # SDKs hang up as soon as they have the last event.
        outcome = "ok" if error is None or self.progress.done else "cancelled"
        if isinstance(error, ChatError):
            outcome = error.fault.name.lower()
            # A name that the provider refused could be any text, and totals are kept for good.
            if error.fault in _MAY_BE_NO_MODEL and not price and model != self.connected.model:
                model = "(refused)"
        entry = Entry(
            now,
            call.request_id,
            key.id,
            CHAINED if call.hops and key.id == LOCAL else key.name,
            self.connected.provider.name,
            model,
            outcome,
            usage.input,
            usage.cached,
            usage.reasoning,
            usage.output,
            usage.estimated,
            cost,
            time.monotonic() - self.began,
        )
        self.meter.record(entry, self.key, self.provider)
        if call.on_entry:
            call.on_entry(entry)

    def _unpriced(self) -> UnpricedError:
        return UnpricedError(
            Fault.FORBIDDEN,
            f"A money budget applies, and the price of '{self.model}' is not known. The gateway's "
            "operator can set it, in dollars for a million tokens, with "
            f"`shepherd provider {self.connected.provider.name} price INPUT OUTPUT --model NAME`. "
            "A provider that is given by flags has to be saved first.",
            param="model",
        )
