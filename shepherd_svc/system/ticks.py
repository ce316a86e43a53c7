"""One beat for everything that polls, so that an idle process wakes once for all of them."""

import asyncio

_SECONDS = 0.4


async def next_tick(count: int = 1) -> None:
    now = asyncio.get_running_loop().time()
    # A timer may fire a moment early, which must not count as a tick of its own.
    await asyncio.sleep((int(now / _SECONDS + 0.1) + count) * _SECONDS - now)
