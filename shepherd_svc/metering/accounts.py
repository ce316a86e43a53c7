"""The rules for rates and budgets. They keep no clock and touch no database."""

from collections import deque
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.config.limits import Limits
from shepherd_svc.metering.prices import NANO

DAY = 86400
_SLOTS = 60
# The part of a shared limit that a key which already has its share may not take.
_KEPT_FOR_OTHERS = 0.2


class Window:
    """How much was used in the last `span` seconds, in slots that each end with their last use."""

    def __init__(self, span: float) -> None:
        self.span = span
        self._total = 0
        # When each slot was opened, when it was last added to, and its amount.
        self._slots: deque[list[float]] = deque()

    def used(self, now: float) -> float:
        slots = self._slots
        while slots and slots[0][1] + self.span <= now:
            self._total -= int(slots.popleft()[2])
        return self._total

    def add(self, amount: int, now: float) -> None:
        self._total += amount
        if self._slots and now - (slot := self._slots[-1])[0] < self.span / _SLOTS:
            slot[1] = now
            slot[2] += amount
        else:
            self._slots.append([now, now, amount])

    def wait_until_below(self, level: float, now: float) -> float:
        left, wait = self.used(now), 0.0
        for _, last, amount in self._slots:
            if left < level:
                break
            left, wait = left - amount, last + self.span - now
        return wait


class Spend(Struct):
    """Costs are in billionths of a dollar."""

    cost_today: int = 0
    cost_this_month: int = 0
    tokens_today: int = 0
    tokens_this_month: int = 0


class Hold(Struct, frozen=True):
    """The most that a call can use."""

    cost: int
    tokens: int


class Account:
    """What one key or one provider is using and has used."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.open_calls = 0
        self.reserved = Hold(0, 0)
        # This process's spending, and that of the other and earlier processes on the same ledger.
        self.own, self.others = Spend(), Spend()
        self.last_call = Hold(0, 0)
        self.requests_each_second, self.requests, self.tokens = Window(1), Window(60), Window(60)

    def check_rates(self, limits: Limits, now: float) -> None:
        if limits.concurrency is not None and self.open_calls >= limits.concurrency:
            raise self._too_fast(f"{limits.concurrency:g} calls at once", 1)
        if limits.rps is not None:
            self._check_window(self.requests_each_second, limits.rps, "requests a second", now)
        if limits.rpm is not None:
            self._check_window(self.requests, limits.rpm, "requests a minute", now)
        if limits.tpm is not None:
            self._check_window(self.tokens, limits.tpm, "tokens a minute", now)

    def count_request(self, limits: Limits, tokens: int, now: float) -> None:
        if limits.rps is not None:
            self.requests_each_second.add(1, now)
        if limits.rpm is not None:
            self.requests.add(1, now)
        if limits.tpm is not None:
            self.tokens.add(tokens, now)

    def has_room(self, limits: Limits, today: int) -> bool:
        """False if only reservations are in the way. Raises if a budget is spent.

        A call's own size plays no part, so that a huge max_tokens alone refuses nothing.
        """
        room = True
        for spent, reserved, budget, what in self._budgets(limits):
            if spent >= budget:
                raise self._spent(budget, what, today)
            room = room and spent + reserved < budget
        return room

    def reserve(self, hold: Hold) -> Hold:
        """A call can use more than its size suggests, as with a stored context or an image's URL.

        So it is taken to need no less than the call before it did.
        """
        hold = Hold(max(hold.cost, self.last_call.cost), max(hold.tokens, self.last_call.tokens))
        self.reserved = Hold(self.reserved.cost + hold.cost, self.reserved.tokens + hold.tokens)
        return hold

    def release(self, hold: Hold) -> None:
        self.reserved = Hold(self.reserved.cost - hold.cost, self.reserved.tokens - hold.tokens)

    def charge(self, cost: int, tokens: int) -> None:
        own = self.own
        own.cost_today += cost
        own.cost_this_month += cost
        own.tokens_today += tokens
        own.tokens_this_month += tokens
        self.last_call = Hold(cost, tokens)

    def fullest_budget(self, limits: Limits) -> float:
        """The largest part that is spent of any budget."""
        return max(
            (spent / (budget or 1) for spent, _, budget, _ in self._budgets(limits)), default=0
        )

    def start_day(self, *, new_month: bool) -> None:
        for spend in (self.own, self.others):
            spend.cost_today = spend.tokens_today = 0
            if new_month:
                spend.cost_this_month = spend.tokens_this_month = 0

    def _budgets(self, limits: Limits) -> list[tuple[int, int, float, str]]:
        own, others, reserved, found = self.own, self.others, self.reserved, []
        if limits.usd_per_day is not None:
            spent = own.cost_today + others.cost_today
            found.append((spent, reserved.cost, round(limits.usd_per_day * NANO, 0), "$ day"))
        if limits.usd_per_month is not None:
            spent = own.cost_this_month + others.cost_this_month
            found.append((spent, reserved.cost, round(limits.usd_per_month * NANO, 0), "$ month"))
        if limits.tokens_per_day is not None:
            spent = own.tokens_today + others.tokens_today
            found.append((spent, reserved.tokens, limits.tokens_per_day, "tokens day"))
        if limits.tokens_per_month is not None:
            spent = own.tokens_this_month + others.tokens_this_month
            found.append((spent, reserved.tokens, limits.tokens_per_month, "tokens month"))
        return found

    def _check_window(self, window: Window, limit: float, unit: str, now: float) -> None:
        if window.used(now) >= limit:
            raise self._too_fast(f"{limit:g} {unit}", window.wait_until_below(limit, now))

    def _too_fast(self, limit: str, wait: float) -> ChatError:
        return ChatError(Fault.RATE_LIMIT, f"{self.title} is limited to {limit}.", retry_after=wait)

    def _spent(self, budget: float, what: str, today: int) -> ChatError:
        unit, period = what.split()
        amount = f"${budget / NANO:g}" if unit == "$" else f"{budget:,.0f} tokens"
        renewal = datetime.fromtimestamp((today + 1) * DAY, UTC)
        while period == "month" and renewal.day != 1:
            renewal += timedelta(days=1)
        message = (
            f"{self.title} has spent its {amount} for the {period}. It renews {renewal:%F} UTC."
        )
        return ChatError(Fault.QUOTA, message, status=402)


def takes_more_than_its_share(own: float, total: float, limit: float, users: int) -> bool:
    """The last of a shared limit is kept for light users, a newcomer among them."""
    return total >= limit * (1 - _KEPT_FOR_OTHERS) and own >= limit / (users + 1)


class SharedWindows:
    """Each key's part in one of a provider's per-minute limits."""

    def __init__(self) -> None:
        self._by_key: dict[str, Window] = {}
        self._tidied_at = 0.0

    def add(self, key: str, amount: int, now: float) -> None:
        if key not in self._by_key:
            self._by_key[key] = Window(60)
        self._by_key[key].add(amount, now)

    def check(self, key: str, whole: Window, limit: float, now: float) -> None:
        if now - self._tidied_at > 1:
            self._by_key = {name: each for name, each in self._by_key.items() if each.used(now)}
            self._tidied_at = now
        own, users = self._by_key.get(key), len(self._by_key)
        if own and takes_more_than_its_share(own.used(now), whole.used(now), limit, users):
            wait = min(
                own.wait_until_below(limit / (users + 1), now),
                whole.wait_until_below(limit * (1 - _KEPT_FOR_OTHERS), now),
            )
            message = "The provider is near its rate limit, and the rest is kept for other keys."
            raise ChatError(Fault.RATE_LIMIT, message, retry_after=wait)


def first_day_of_month(day: int) -> int:
    return day - datetime.fromtimestamp(day * DAY, UTC).day + 1
