"""Lets one user's processes on this machine agree on a value and a descriptor, by name.

The first to ask makes them, and gives them to later ones from a thread. Its socket has no file, so
nothing is left behind.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

Offer = tuple[Any, list[int]]  # a small JSON value, and descriptors
_TIMEOUT_S = 10.0
_ATTEMPTS = 3
_servers: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def agree(name: object, owner: object, make: Callable[[], Offer]) -> Offer | None:
    """Another process's offer, or None after calling ``make``, whose offer then stands while
    ``owner`` lives. Where no other can be reached, each process makes its own."""
    address = address_of(name)
    for _ in range(_ATTEMPTS if sys.platform == "linux" else 0):
        server = socket.socket(socket.AF_UNIX)
        try:
            server.bind(address)
        except OSError:
            server.close()
            with contextlib.suppress(OSError, ValueError):  # it has just gone, or is not ours
                return _ask(address)
        else:
            _offer(server, owner, make)
            return None
    make()
    return None


def address_of(name: object) -> str:
    """Anybody can connect to it or take it, so both ends check who the other is."""
    return "\0mploader-" + hashlib.sha256(repr((os.geteuid(), name)).encode()).hexdigest()


def _offer(server: socket.socket, owner: object, make: Callable[[], Offer]) -> None:
    server.listen(socket.SOMAXCONN)
    _servers.add(server)
    stop = weakref.finalize(owner, _stop, server, os.getpid())
    try:
        threading.Thread(None, _serve, "mploader-offer", (server, make()), daemon=True).start()
    except BaseException:
        stop()  # or the others would wait for an answer
        raise


def _is_ours(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("3I", credentials)[1] == os.geteuid())


def _ask(address: str) -> Offer:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_S)
        try:
            connection.connect(address)
        except ConnectionRefusedError:  # bound, and about to listen
            time.sleep(0.1)
            raise
        if not _is_ours(connection):
            raise PermissionError(address)
        message, descriptors, _, _ = socket.recv_fds(connection, 4096, 4)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return json.loads(message), descriptors


def _serve(server: socket.socket, offer: Offer) -> None:
    with contextlib.suppress(OSError):  # until it is stopped
        while True:
            with server.accept()[0] as connection, contextlib.suppress(ConnectionError):
                if _is_ours(connection):
                    socket.send_fds(connection, [json.dumps(offer[0]).encode()], offer[1])


def _stop(server: socket.socket, pid: int) -> None:
    if pid == os.getpid():
        server.shutdown(socket.SHUT_RDWR)
    server.close()


def _in_child() -> None:
    """A forked child has no thread to answer with, so it must not keep the name taken."""
    for server in list(_servers):
        server.close()


os.register_at_fork(after_in_child=_in_child)
