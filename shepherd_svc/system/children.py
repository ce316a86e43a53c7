"""Starts long-lived child processes, and ends any child whole."""

import asyncio
import fcntl
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

# A child sees these variables and no others, so that it inherits no provider key.
_INHERITED = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
)
_OUTPUT_KEPT = 64 * 1024
_REST_SECONDS = 0.005


class Talking(Struct, frozen=True):
    """For a child that is spoken to, in lines, over its standard input and output."""

    variables: Mapping[str, str]
    folder: Path
    longest_line: int


class _Pipes(asyncio.subprocess.SubprocessStreamProtocol):
    """asyncio's own `wait` also waits for the pipes, which a child's children can hold open."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit, asyncio.get_running_loop())
        self.exited = asyncio.Event()

    def process_exited(self) -> None:
        super().process_exited()
        self.exited.set()


class Child:
    """A program in its own session. What it logs is always drained, and the tail is kept."""

    def __init__(
        self, transport: asyncio.SubprocessTransport, pipes: _Pipes, lifeline: Sequence[int]
    ) -> None:
        self._transport, self._pipes, self._pid = transport, pipes, transport.get_pid()
        self._lifeline = lifeline
        self._tail = b""
        log = pipes.stderr or pipes.stdout
        assert log
        self._draining = asyncio.create_task(self._drain(log))

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        talking: Talking | None = None,
        before_exec: Callable[[], object] | None = None,
    ) -> "Child":
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        lifeline = os.pipe()
        try:
            transport, pipes = await asyncio.get_running_loop().subprocess_exec(
                lambda: _Pipes(talking.longest_line if talking else _OUTPUT_KEPT),
                *command,
                stdin=PIPE if talking else DEVNULL,
                stdout=PIPE,
                stderr=PIPE if talking else STDOUT,
                cwd=talking.folder if talking else None,
                env={**inherited, **talking.variables} if talking else inherited,
                pass_fds=lifeline[:1],
                preexec_fn=lambda: _prepare(before_exec),
            )
        except BaseException:
            for end in lifeline:
                os.close(end)
            raise
        with suppress(ProcessLookupError):
            kill_on_hang_up(lifeline[0], transport.get_pid())
        os.close(lifeline[0])
        return cls(transport, pipes, lifeline[1:])

    @property
    def pipes(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        assert self._pipes.stdout
        assert self._pipes.stdin
        return self._pipes.stdout, self._pipes.stdin

    @property
    def exit_code(self) -> int | None:
        return self._transport.get_returncode()

    def last_lines(self) -> list[str]:
        return self._tail.decode(errors="replace").splitlines()

    async def wait(self) -> int:
        await self._pipes.exited.wait()
        return self.exit_code or 0

    async def ends_within(self, seconds: float) -> bool:
        """By when all that it logged has been read too, unless its own children go on."""
        waiting = asyncio.ensure_future(self.wait())
        await asyncio.wait([self._draining, waiting], timeout=seconds)
        waiting.cancel()
        return self.exit_code is not None

    async def stop(self, patience: float = 5) -> None:
        """Ends all that it has started: TERM, then KILL for whatever is left."""
        try:
            if self._pipes.stdin:
                self._pipes.stdin.close()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGTERM)
            await self.ends_within(patience)
        finally:
            kill_session(self._pid)
            self._draining.cancel()
            ends, self._lifeline = self._lifeline, ()
            for end in ends:
                os.close(end)
        await self.ends_within(patience)
        self._transport.close()

    async def _drain(self, log: asyncio.StreamReader) -> None:
        while block := await log.read(_OUTPUT_KEPT):
            self._tail = (self._tail + block)[-_OUTPUT_KEPT:]
            await asyncio.sleep(_REST_SECONDS)  # so that a flood costs its writer, and not us


def _prepare(before_exec: Callable[[], object] | None) -> None:
    os.setsid()  # here, since uvloop would do it after a fence has been put up
    if before_exec:
        before_exec()


def kill_on_hang_up(lifeline: int, group: int) -> None:
    """If Shepherd is killed, its end of the pipe closes, and the kernel kills the group."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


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
