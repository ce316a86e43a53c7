"""Lets a command serve on 127.0.0.1, and reach its own servers and no one else's.

Each socket is made here and put in the place of the command's, so that the address that was
checked is the one that is used.
"""

import errno
import os
import socket
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

HOST = "127.0.0.1"
_MOST_UNUSED = 256
_LISTENING = "0A"
_CONNECT_SECONDS = 2


class Loopback:
    def __init__(self, open_ports: Collection[int]) -> None:
        """`open_ports` are ours, and the command may reach them too."""
        self._open_ports = open_ports
        # By inode. A copy is kept only until it listens, so that the command's close is the last.
        self._bound: dict[int, socket.socket] = {}
        self._listening: set[int] = set()

    def bind(self, port: int) -> socket.socket:
        """Whatever address was asked for. The caller closes what it is given."""
        with ExitStack() as unless_bound:
            bound = unless_bound.enter_context(socket.socket())
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind((HOST, port))
            unless_bound.pop_all()
        if len(self._bound) >= _MOST_UNUSED:
            self._bound.pop(next(iter(self._bound))).close()
        self._bound[os.fstat(bound.fileno()).st_ino] = bound
        return bound.dup()

    def listen(self, inode: int, backlog: int) -> None:
        if inode in self._bound:
            with self._bound.pop(inode) as bound:
                bound.listen(backlog)
            self._listening.add(inode)
        elif inode not in self._listening:  # it would take a port on every address
            raise OSError(errno.EACCES, "")

    def connect(self, port: int) -> socket.socket:
        if port not in self._open_ports and not self._is_its_own(port):
            raise OSError(errno.ECONNREFUSED, "")
        return socket.create_connection((HOST, port), _CONNECT_SECONDS)

    def close(self) -> None:
        for bound in self._bound.values():
            bound.close()

    def _is_its_own(self, port: int) -> bool:
        with Path("/proc/self/net/tcp").open() as table:
            for _, local, _, state, _, _, _, _, _, inode, *_ in map(str.split, table):
                if state == _LISTENING and local == f"0100007F:{port:04X}":
                    return int(inode) in self._listening
        return False
