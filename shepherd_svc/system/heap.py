"""Tunes memory for a process that has started up, and will serve for long."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 32 << 20


def settle_in() -> None:
    # What start-up made lives for ever, and requests leave almost no cycles.
    gc.freeze()
    gc.set_threshold(20_000)
    # glibc would hand each long request's memory back to the kernel, and fault it in again for the
    # next. That was a fifth of such a request's CPU time.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES // 2)
