from contextlib import suppress
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shepherd_svc.chat.errors import ChatError
from shepherd_svc.config.limits import Limits
from shepherd_svc.metering.accounts import Account, Hold, SharedWindows

TODAY = (date(2030, 1, 30) - date(1970, 1, 1)).days


@given(limit=st.integers(1, 8), gaps=st.lists(st.floats(0, 30), max_size=60))
def test_no_minute_holds_more_than_the_limit_and_retry_after_is_true(limit, gaps):
    account, limits, now, admitted = Account("It"), Limits(rpm=limit), 0, []
    for gap in gaps:
        now += gap
        try:
            account.check_rates(limits, now)
        except ChatError as refusal:
            wait = refusal.retry_after
            assert 0 < wait <= 60 + 1e-6
            assert len([at for at in admitted if at > now - 61]) >= limit
            now += wait + 1e-6
            account.check_rates(limits, now)
        account.count_request(limits, 0, now)
        admitted.append(now)
        assert len([at for at in admitted if at > now - 60]) <= limit


@given(
    budget=st.integers(0, 200),
    steps=st.lists(st.tuples(st.booleans(), st.integers(1, 50), st.floats(0, 1))),
)
def test_a_budget_is_overspent_by_less_than_one_call_and_nothing_stays_reserved(budget, steps):
    account, limits, open_calls = Account("It"), Limits(tokens_per_day=budget), []

    def settle(most, hold, part):
        account.charge(0, int(most * part))
        account.release(hold)

    for starts, most, part in steps:
        if starts:
            with suppress(ChatError):
                if account.has_room(limits, TODAY):
                    open_calls.append((most, account.reserve(Hold(0, most))))
        elif open_calls:
            settle(*open_calls.pop(most % len(open_calls)), part)
    for call in open_calls:
        settle(*call, 1)
    assert account.own.tokens_today < budget + 50
    assert account.reserved == Hold(0, 0)


def test_a_new_day_renews_the_days_budget_and_not_the_months():
    account = Account("It")
    account.charge(10**9, 5)
    account.start_day(new_month=False)
    assert account.has_room(Limits(usd_per_day=1), TODAY)
    with pytest.raises(ChatError, match=r"\$1 for the month. It renews 2030-02-01"):
        account.has_room(Limits(usd_per_month=1), TODAY)
    account.start_day(new_month=True)
    assert account.has_room(Limits(usd_per_month=1), TODAY)


def test_a_flooding_key_leaves_room_for_modest_ones():
    provider, shares, limits = Account("It"), SharedWindows(), Limits(rpm=100)

    def admits(key, now):
        try:
            provider.check_rates(limits, now)
            shares.check(key, provider.requests, 100, now)
        except ChatError:
            return False
        shares.add(key, 1, now)
        provider.count_request(limits, 0, now)
        return True

    flooded = 0
    for second in range(300):
        flooded += sum(admits("greedy", second) for _ in range(200))
        assert second % 5 or admits(f"modest {second % 3}", second + 0.5)
    assert flooded > 300
