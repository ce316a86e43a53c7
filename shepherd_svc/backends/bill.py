"""One attempt's part in the books: reserved before it is sent, and settled however it ends."""

import time

from shepherd_svc.auth.runtime import LOCAL
from shepherd_svc.backends.backend import Call
from shepherd_svc.backends.routing import Deployment
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.chat.events import Usage
from shepherd_svc.config.limits import Limits
from shepherd_svc.metering.accounts import Hold
from shepherd_svc.metering.meter import LiveAccount, Meter
from shepherd_svc.metering.records import CHAINED, Entry
from shepherd_svc.wire.body import TRUE, value_at
from shepherd_svc.wire.replies import Progress

# A token is never shorter than a byte, and no window is longer than this.
_MOST_INPUT = 1_000_000
# For a request that sets no limit, where the provider's settings give none.
_MOST_OUTPUT = 32_000
_NOTHING = Usage()


class Bill:
    def __init__(
        self, meter: Meter, call: Call, account: LiveAccount, deployment: Deployment
    ) -> None:
        self.progress = Progress()
        self._meter = meter
        self._call = call
        self._account = account
        self._deployment = deployment
        self._provider = meter.provider(deployment.connected.provider.name)
        self._holds: list[tuple[LiveAccount, Limits, Hold]] = []
        self._began = time.monotonic()

    def unpriced(self, limits: Limits) -> ChatError | None:
        connected, model = self._deployment.connected, self._deployment.model
        if not limits.has_money_budget or connected.prices.of(model):
            return None
        return ChatError(
            Fault.FORBIDDEN,
            f"A money budget applies, and the price of '{model}' is not known. The gateway's "
            "operator can set it, in dollars for a million tokens, with "
            f"`shepherd provider {connected.provider.name} price INPUT OUTPUT --model NAME`, "
            "once the provider is saved with `shepherd provider add`.",
            param="model",
        )

    async def reserve_for_key(self, limits: Limits) -> None:
        await self._reserve(self._account, limits)

    async def reserve_for_provider(self, limits: Limits) -> None:
        if unpriced := self.unpriced(limits):
            raise unpriced
        if limits.has_budget:
            await self._reserve(self._provider, limits)
        self._meter.visit(self._provider, limits, self._call.key, self._call.estimated_input())

    def settle(self, error: BaseException | None, started: bool) -> None:
        try:
            if self.progress.requests or (
                isinstance(error, ChatError) and error.status in (502, 504)
            ):
                self._record(error, started)
        finally:
            for account, limits, hold in self._holds:
                account.release(hold)
                own = account is self._account
                name = self._call.key.name if own else self._deployment.connected.provider.name
                self._meter.warn_if_low(account, limits, name)

    async def _reserve(self, account: LiveAccount, limits: Limits) -> None:
        call, deployment = self._call, self._deployment
        if call.body.get("background") == TRUE:
            message = (
                f"{account.title} has a budget, and a background call never says what it used."
            )
            raise ChatError(Fault.FORBIDDEN, message, param="background")
        price = deployment.connected.prices.of(deployment.model)
        input_tokens, output_tokens = min(call.size, _MOST_INPUT), self._most_output()
        cost = price.most(input_tokens, output_tokens, time.time()) if price else 0
        hold = await self._meter.reserve(account, limits, Hold(cost, input_tokens + output_tokens))
        self._holds.append((account, limits, hold))
        self._began = time.monotonic()

    def _most_output(self) -> int:
        call, provider = self._call, self._deployment.connected.provider
        if call.operation == "embed":
            return 0
        asked = 0
        for path in call.dialect.knobs["max_tokens"]:
            if isinstance(limit := value_at(call.body, path), int):
                asked = max(asked, min(limit, _MOST_INPUT))
        choices = value_at(call.body, "n") or value_at(call.body, "generationConfig.candidateCount")
        each = asked or provider.max_output_tokens or _MOST_OUTPUT
        return each * min(max(choices, 1), 128) if isinstance(choices, int) else each

    def _record(self, error: BaseException | None, started: bool) -> None:
        call, progress, deployment = self._call, self.progress, self._deployment
        usage, ended = progress.usage, progress.done or progress.reason
        if isinstance(error, ChatError):
            outcome = error.fault.name.lower()
            # A refusal costs nothing. A provider that went silent may still have done the work.
            if not (started or usage or (error.status == 504 and progress.requests)):
                usage, ended = _NOTHING, True
        else:  # SDKs hang up as soon as they have the last event
            outcome = "ok" if error is None or progress.done else "cancelled"
        if not (ended and usage and (usage.input or usage is _NOTHING)):
            usage = call.estimated_usage(progress)

        now, connected = time.time(), deployment.connected
        price = connected.prices.of(deployment.model, progress.model)
        cost = 0 if usage is _NOTHING else price.cost(usage, now) if price else None
        key = call.key
        entry = Entry(
            now,
            call.request_id,
            key.id,
            CHAINED if call.hops and key.id == LOCAL else key.name,
            connected.provider.name,
            deployment.model,
            outcome,
            usage.input,
            usage.cached,
            usage.reasoning,
            usage.output,
            usage.estimated,
            cost,
            time.monotonic() - self._began,
        )
        self._meter.record(entry, self._account, self._provider)
        if (late := usage.input + usage.output - call.estimated_input()) and usage is not _NOTHING:
            if key.limits and key.limits.tpm is not None:
                self._meter.count_late_tokens(self._account, key, late)
            if connected.limits and connected.limits.tpm is not None:
                self._meter.count_late_tokens(self._provider, key, late)
