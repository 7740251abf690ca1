"""Each process's own fsspec file systems, since their connections do not survive a fork."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mploader.extras import require

if TYPE_CHECKING:
    from ftplib import FTP

    from fsspec import AbstractFileSystem

Options = dict[str, Any]  # the arguments of a file system

OBJECTS_AT_ONCE = 32
S3 = "s3", "s3a"
_ONE_REQUEST_AT_A_TIME = "ftp", "sftp", "ssh"
_MOST_LOGINS = 4  # such servers allow each client only a few


class _Pool:
    def __init__(self, most: int) -> None:
        self.idle: list[AbstractFileSystem] = []
        self.turns = threading.Semaphore(most)


# A forked worker keeps its parent's too, unused: collecting one would close shared sockets.
_pools: dict[tuple[int, str], _Pool] = {}


@contextlib.contextmanager
def connected(protocol: str, options: Options) -> Iterator[AbstractFileSystem]:
    """A file system for this thread to use. Threads share one where its protocol allows that."""
    is_shared = protocol not in _ONE_REQUEST_AT_A_TIME
    name = os.getpid(), repr((protocol, options))
    pool = _pools.setdefault(name, _Pool(1 if is_shared else _MOST_LOGINS))
    with pool.turns:
        if not is_shared:
            try:
                system = pool.idle.pop()
            except IndexError:
                system = _connect(protocol, options)
            try:
                yield system
            except BaseException:
                pool.idle.clear()  # its state is unknown, and the others may have timed out too
                raise
            pool.idle.append(system)
            return
        if not pool.idle:
            pool.idle.append(_connect(protocol, options))
    yield pool.idle[0]


def _connect(protocol: str, options: Options) -> AbstractFileSystem:
    options = options | {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol in S3:  # botocore would allow ten connections, and multiply our attempts by five
        ours = {"max_pool_connections": OBJECTS_AT_ONCE, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = ours | (options.get("config_kwargs") or {})
    elif protocol in ("http", "https"):
        options["headers"] = {**(options.get("headers") or {}), "Accept-Encoding": "identity"}
    system = require("fsspec", "remote").filesystem(protocol, **options)
    if protocol in S3:  # or each thread's first request makes a client
        system.connect()
    elif protocol == "ftp":
        _show_temporary_failures(system.ftp)
    return system


def _show_temporary_failures(ftp: FTP) -> None:
    """Raise them as ``ConnectionError``. fsspec takes ftplib's errors for an empty folder."""
    import ftplib

    read_reply = ftp.getresp

    def getresp() -> str:
        try:
            return read_reply()
        except (ftplib.error_temp, ftplib.error_proto) as error:
            raise ConnectionError(str(error)) from None

    vars(ftp)["getresp"] = getresp


def read_ftp(ftp: FTP, path: str, start: int, stop: int) -> bytes:
    """A range of a file. fsspec would list the folder first, and fetch 5 MB more than this."""
    import ftplib

    ftp.voidcmd("TYPE I")
    try:
        link = ftp.transfercmd(f"RETR {path}", start or None)
    except ftplib.error_perm as error:
        raise PermissionError(str(error)) from None
    with link, link.makefile("rb") as stream:
        data = stream.read(stop - start)
    ftp.getmultiline()  # which says that the transfer was complete, or that we cut it short
    return data
