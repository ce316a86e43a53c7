"""One beat for everything that polls, so that an idle process wakes once for all of them."""

import asyncio

_SECONDS = 0.4


def until_tick(count: int = 1) -> float:
    now = asyncio.get_running_loop().time()
    # A timer may fire a moment early, which must not count as a tick of its own.
    return (int(now / _SECONDS + 0.1) + count) * _SECONDS - now


async def next_tick(count: int = 1) -> None:
    await asyncio.sleep(until_tick(count))
