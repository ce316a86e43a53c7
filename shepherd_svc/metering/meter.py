"""Lets calls in within their limits, and enters what they used."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.config.limits import Limits
from shepherd_svc.config.settings import Settings
from shepherd_svc.metering.accounts import (
    DAY,
    Account,
    Hold,
    SharedWindows,
    first_day_of_month,
    takes_more_than_its_share,
)
from shepherd_svc.metering.ledger import Ledger
from shepherd_svc.metering.metrics import Metrics
from shepherd_svc.metering.records import REFUSED, AuditEvent, Entry

log = logging.getLogger(__name__)


class LiveAccount(Account):
    """An account, with the calls that wait for its reservations to settle."""

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self.queue = asyncio.Lock()
        self.settled: asyncio.Future[None] | None = None
        self.warned = False
        # For a provider: each key's part in its limits.
        self.request_shares, self.token_shares = SharedWindows(), SharedWindows()

    def release(self, hold: Hold) -> None:
        super().release(hold)
        if self.settled and not self.settled.done():
            self.settled.set_result(None)


class Meter:
    def __init__(self, ledger: Ledger, settings: Settings, keys_stored: Callable[[], int]) -> None:
        self.ledger = ledger
        self.settings = settings
        self.metrics = Metrics()
        self.open_calls = 0
        self._keys_stored = keys_stored
        self._busy_keys = 0
        self._today = int(time.time() // DAY)
        self._keys: dict[str, LiveAccount] = {}
        self._providers: dict[str, LiveAccount] = {}

    def enter(self, key: ClientKey, tokens: int) -> LiveAccount:
        """Starts a call, which must `leave`. `tokens` is its input, as far as can be told yet."""
        account = self._keys.get(key.id) or self._account(f"key {key.id}")
        if self.open_calls * 2 >= self.settings.max_open_calls:
            self._check_crowding(account)
        if limits := key.limits:
            now = time.monotonic()
            account.check_rates(limits, now)
            account.count_request(limits, tokens, now)
        self._busy_keys += not account.open_calls
        account.open_calls += 1
        self.open_calls += 1
        return account

    def leave(self, account: Account) -> None:
        account.open_calls -= 1
        self.open_calls -= 1
        self._busy_keys -= not account.open_calls

    def provider(self, name: str) -> LiveAccount:
        return self._providers.get(name) or self._account(f"provider {name}")

    def visit(self, provider: LiveAccount, limits: Limits, key: ClientKey, tokens: int) -> None:
        """Counts one request against a provider's rates."""
        now = time.monotonic()
        provider.check_rates(limits, now)
        if self._keys_stored() > 1:
            if limits.rpm:
                provider.request_shares.check(key.id, provider.requests, limits.rpm, now)
            if limits.tpm:
                provider.token_shares.check(key.id, provider.tokens, limits.tpm, now)
                provider.token_shares.add(key.id, tokens, now)
            if limits.rpm:
                provider.request_shares.add(key.id, 1, now)
        provider.count_request(limits, tokens, now)

    def count_late_tokens(self, account: LiveAccount, key: ClientKey, tokens: int) -> None:
        """What a call used beyond the estimate that it was let in with."""
        now = time.monotonic()
        account.tokens.add(tokens, now)
        if self._keys.get(key.id) is not account and self._keys_stored() > 1:
            account.token_shares.add(key.id, tokens, now)

    async def reserve(self, account: LiveAccount, limits: Limits, hold: Hold) -> Hold:
        """Returns what was reserved, which must be released."""
        if not account.has_room(limits, self._day()):
            with suppress(TimeoutError):
                async with asyncio.timeout(self.settings.budget_wait), account.queue:
                    while not account.has_room(limits, self._day()):
                        account.settled = asyncio.get_running_loop().create_future()
                        await account.settled
            if not account.has_room(limits, self._day()):
                message = f"{account.title} has the rest of its budget held for calls in progress."
                error = ChatError(Fault.RATE_LIMIT, message, retry_after=1)
                error.final = True  # the wait has been made
                raise error
        return account.reserve(hold)

    def record(self, entry: Entry, key: LiveAccount, provider: LiveAccount) -> None:
        if tokens := entry.input + entry.output:
            self._day()
            key.charge(entry.cost or 0, tokens)
            provider.charge(entry.cost or 0, tokens)
        self.metrics.count(entry)
        self.ledger.add(entry)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("call", extra={"fields": entry._asdict()})

    def warn_if_low(self, account: LiveAccount, limits: Limits, name: str) -> None:
        low = account.fullest_budget(limits) >= limits.warn_at
        if low and not account.warned:
            log.warning("'%s' has used %.0f%% of a budget.", name, limits.warn_at * 100)
        account.warned = low

    def refused(self, error: ChatError, key: str, peer: str, request_id: str) -> None:
        """The audit log gets the status and fault. The message may quote the request."""
        self.metrics.refusals[error.status] += 1
        detail = f"{error.status} {error.fault.name.lower()}"
        self.ledger.add(AuditEvent(time.time(), REFUSED, key, peer, detail, request_id))

    async def catch_up(self) -> None:
        """Takes in what earlier and other servers have spent."""
        today = self._day()
        spending = await self.ledger.others_spending(today)
        for name, spend in spending.items() if spending and today == self._day() else ():
            self._account(name).others = spend

    def _account(self, name: str) -> LiveAccount:
        kind, _, owner = name.partition(" ")
        accounts = self._keys if kind == "key" else self._providers
        if owner not in accounts:
            accounts[owner] = LiveAccount("This key" if kind == "key" else f"Provider '{owner}'")
        return accounts[owner]

    def _day(self) -> int:
        today = int(time.time() // DAY)
        if today > self._today:
            new_month = first_day_of_month(today) > self._today
            for account in (*self._keys.values(), *self._providers.values()):
                account.start_day(new_month=new_month)
            self._today = today
        return self._today

    def _check_crowding(self, account: Account) -> None:
        most = self.settings.max_open_calls
        greedy = self._keys_stored() > 1 and takes_more_than_its_share(
            account.open_calls, self.open_calls, most, self._busy_keys
        )
        if greedy or self.open_calls >= most:
            message = f"The gateway is at or near its {most} open calls (max_open_calls)."
            raise ChatError(Fault.RATE_LIMIT, message, retry_after=1)
