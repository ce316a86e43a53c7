"""Starts long-lived child processes, and ends any child whole."""

import asyncio
import ctypes
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

# A child sees these variables and no others, so that it inherits no provider key.
_INHERITED = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
)
_PR_SET_PDEATHSIG = 1
_OUTPUT_BLOCK = 4096
_BLOCKS_KEPT = 16


class Child:
    """A program in its own process group. Its output is always drained and its tail kept."""

    def __init__(self, process: asyncio.subprocess.Process, output: asyncio.StreamReader) -> None:
        self._process = process
        self._tail: deque[bytes] = deque(maxlen=_BLOCKS_KEPT)
        self._draining = asyncio.create_task(self._drain(output))

    @classmethod
    async def start(cls, command: Sequence[str]) -> "Child":
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            start_new_session=True,
            preexec_fn=_die_with_parent(),
        )
        assert process.stdout
        return cls(process, process.stdout)

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    def last_lines(self) -> list[str]:
        return b"".join(self._tail).decode(errors="replace").splitlines()

    async def wait(self) -> int:
        return await self._process.wait()

    async def stop(self, patience: float = 5) -> None:
        """Ends the whole group: TERM, then KILL for whatever is left."""
        self._signal(signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._draining, patience)
        self._signal(signal.SIGKILL)
        await self.wait()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    async def _drain(self, output: asyncio.StreamReader) -> None:
        while block := await output.read(_OUTPUT_BLOCK):
            self._tail.append(block)


def _die_with_parent() -> Callable[[], object] | None:
    """On Linux, a child does not outlive even a Shepherd that was killed."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def session_members(session: int) -> set[int]:
    """Empty where there is no /proc."""
    members = set()
    with suppress(FileNotFoundError):
        for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
            with suppress(ProcessLookupError, PermissionError):
                if os.getsid(int(name)) == session:
                    members.add(int(name))
    return members


def kill_session(leader: int) -> None:
    """Kills its process group, and then whatever has moved to a group of its own."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
    killed: set[int] = set()
    while others := session_members(leader) - killed:
        for process in others:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process, signal.SIGKILL)
        killed |= others
