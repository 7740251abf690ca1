"""Frames and descriptors over one socket, with no lock that a dying process could keep."""

from __future__ import annotations

import array
import errno
import os
import socket
import struct
import time
from collections import deque

from mploader.workers import system

_HEADER = struct.Struct("<Q")
_READ_BYTES = 1 << 17
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(16 * 4)
_TRUNCATED = int(socket.MSG_CTRUNC)
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))
_WAIT = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))  # no program that we run gets our memory
_DONT_WAIT = _WAIT | int(socket.MSG_DONTWAIT)
_CROWDED_WAIT_S = 30.0


class Channel:
    """One end of a socket pair. If the socket does not block, neither does ``send``."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: deque[int] = deque()  # received, in the order of their frames
        self.unsent: deque[tuple[bytes, int | None]] = deque()
        self.ended = False
        self.unheard = False  # the other end has stopped reading
        self._partial = b""

    def send(self, frame: bytes, descriptor: int | None = None) -> None:
        """Queue a frame. ``descriptor`` goes with it, and is then closed here."""
        self.unsent.append((_HEADER.pack(len(frame)) + frame, descriptor))
        self.flush()

    def flush(self) -> None:
        while self.unsent:
            data, descriptor = self.unsent[0]
            try:
                if descriptor is None:
                    sent = self.socket.send(data, _NO_SIGPIPE)
                else:
                    sent = self._send_with(data, descriptor)
            except BlockingIOError:
                return
            except ConnectionError:  # the next read finds out, after what was sent to us
                sent, self.unheard = len(data), True
            self.unsent.popleft()
            if descriptor is not None:
                os.close(descriptor)
            if sent < len(data):
                self.unsent.appendleft((data[sent:], None))

    def _send_with(self, data: bytes, descriptor: int) -> int:
        """All of a user's unread descriptors, in any socket, count against the sender's limit."""
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
        deadline = time.monotonic() + _CROWDED_WAIT_S
        while True:
            try:
                return self.socket.sendmsg([data], [rights], _NO_SIGPIPE)
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                if time.monotonic() > deadline:
                    problem = "more shared memory is on its way than `ulimit -n` allows"
                    raise OSError(errno.EMFILE, problem) from None
            system.allow_more_descriptors()
            time.sleep(0.01)

    def receive(self, wait: bool) -> list[bytes]:
        """Read once, and return the frames completed by it. Sets ``ended`` at the end."""
        try:
            data, controls, flags, _ = self.socket.recvmsg(
                _READ_BYTES, _DESCRIPTOR_SPACE, _WAIT if wait else _DONT_WAIT
            )
        except BlockingIOError:
            return []
        except ConnectionError:
            data, controls, flags = b"", [], 0
        for _, _, rights in controls:
            self.descriptors.extend(array.array("i", rights))
        if flags & _TRUNCATED:
            raise OSError(errno.EMFILE, "no free descriptor to receive shared memory with")
        self.ended = not data
        data = self._partial + data
        frames, start = [], 0
        while (body := start + _HEADER.size) <= len(data):
            end = body + _HEADER.unpack_from(data, start)[0]
            if end > len(data):
                break
            frames.append(data[body:end])
            start = end
        self._partial = data[start:]
        return frames

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())
        while self.unsent:
            if (descriptor := self.unsent.pop()[1]) is not None:
                os.close(descriptor)
