"""Sends any picklable object to one other process, with its large buffers in shared slots.

The sender owns the slots that it fills. The receiver views them until its arrays die, and then
names them in its next message, after which the sender fills them again.
"""

from __future__ import annotations

import copyreg
import io
import marshal
import os
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mploader.workers import system
from mploader.workers.transport.channel import Channel
from mploader.workers.transport.slots import MAX_LEASES, SMALL_BYTES, ReaderSlots, SharedPool, Slot

# What has arrived but is not yet unpickled: the pickle, or None if it is the last buffer,
# and each buffer as (slot, start, stop).
Parcel = tuple[bytes | None, list[tuple[Slot, int, int]]]
STATUS_SLOT = 0
_TRIM_INTERVAL_S = 1.0
_FEW_KEYS = 32
_LARGE_PICKLE_BYTES = 64 << 10  # two of these fit a socket's buffer


def buffer_of(array: Any) -> pickle.PickleBuffer:
    """Return a buffer of the array itself.

    Python before 3.13 crashes when it collects a buffer of a memoryview in a cycle.
    """
    return pickle.PickleBuffer(array)


def _reduce_array(array: np.ndarray) -> str | tuple[object, ...]:
    """Quicker to load than NumPy's own form, and always writable."""
    if array.dtype.kind not in "biufcSU" or not array.size or not array.itemsize:
        return array.__reduce__()
    if not array.flags.writeable or not array.flags.forc:
        array = array.copy()
    layout = () if array.flags.c_contiguous else (0, array.strides)
    return np.ndarray, (array.shape, array.dtype.str, buffer_of(array), *layout)


# Exact types with a better way to travel. A reducer hands over its bytes as a PickleBuffer.
REDUCERS: dict[type, Callable[[Any], Any]] = {np.ndarray: _reduce_array}


class Link:
    """One end of the connection between the coordinator and a worker."""

    def __init__(
        self, connection: socket.socket, reader: ReaderSlots, inherited: Sequence[Slot] = ()
    ):
        self.channel = channel = Channel(connection)
        self.reader = reader
        self.status: Slot | None = None

        def announce(number: int, size: int, descriptor: int) -> None:
            channel.send(marshal.dumps((number, size)), descriptor)

        self.announce = announce
        self.pool = SharedPool(announce, inherited)
        self._dropped: list[int] = []
        self._next_trim = 0.0

    def send(self, value: Any) -> None:
        """Send a value. If it cannot be pickled, nothing is sent."""
        kind = type(value)
        if (kind is bytearray and len(value) < SMALL_BYTES) or (
            kind is list
            and 0 < len(value) <= _FEW_KEYS
            and type(value[0]) is int
            and set(map(type, value)) == {int}
        ):
            return self._post(pickle.dumps(value, 5), [])  # a batch's keys need no pickler
        buffers: list[memoryview] = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) < SMALL_BYTES:
                return True
            buffers.append(raw)
            return False

        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5, buffer_callback=keep_in_band)
        pickler.dispatch_table = copyreg.dispatch_table | REDUCERS
        pickler.dump(value)
        if file.tell() > _LARGE_PICKLE_BYTES:
            return self._post(None, self._place([*buffers, file.getvalue()]))
        return self._post(file.getvalue(), self._place(buffers) if buffers else [])

    def hand_back(self) -> None:
        """Name the slots that are free again now, and not only with the next message."""
        self.reader.returned += [slot.number for slot in self.reader.leases.ended()]
        if self.reader.returned:
            self._post(None, [])

    def receive(self, wait: bool) -> list[Parcel]:
        """Read once, and return the parcels that it brought."""
        parcels: list[Parcel] = []
        slots = self.reader.slots
        for frame in self.channel.receive(wait):
            message = marshal.loads(frame)
            if len(message) == 2:
                self._map(*message)
                continue
            pickled, places, returned, retired, dropped = message
            for number in returned:
                self.pool.take_back(number)
            for number in retired:
                self.pool.forget(number)
            for number in dropped:
                slots.pop(number, None)
            if pickled or places:
                parcels.append((pickled, [(slots[n], start, stop) for n, start, stop in places]))
        return parcels

    def unpack(self, parcel: Parcel) -> Any:
        """The object in a parcel. Its arrays view the slots, and are the caller's to keep."""
        pickled, places = parcel
        if pickled and not places:
            return pickle.loads(pickled)
        leases = self.reader.leases
        lent: dict[Slot, np.ndarray] = {}
        buffers = []
        crowded = len(leases) >= MAX_LEASES
        for slot, start, stop in places:
            if slot not in lent:
                lent[slot] = leases.lend(slot)
            slot.filled = max(slot.filled, stop)
            view = lent[slot][start:stop]
            buffers.append(view.copy() if crowded else view)
        return pickle.loads(buffers.pop().data if pickled is None else pickled, buffers=buffers)

    def discard(self, parcel: Parcel) -> None:
        self.reader.returned += {slot.number for slot, _, _ in parcel[1]}

    def trim(self) -> None:
        """Unmap the slots that have long been idle, here and at the other end."""
        if (now := time.monotonic()) < self._next_trim:
            return
        self._next_trim = now + _TRIM_INTERVAL_S
        for slot in self.pool.trim():
            self.pool.forget(slot.number)
            self._dropped.append(slot.number)

    def _place(self, buffers: Sequence[memoryview | bytes]) -> list[tuple[int, int, int]]:
        """Find each buffer in a slot, or copy it to one, and mark those slots as sent."""
        places, used, copies = [], set(), []
        for buffer in buffers:
            size = len(buffer)
            slot = self.pool.find(address := system.address(buffer), size)
            # A small view must not keep a large slot from being reused.
            if slot is None or slot.away or size * 4 < slot.size:
                copies.append(copy := self.pool.take(size))
                copy[:size] = np.frombuffer(buffer, np.uint8)
                address = system.address(copy)
                slot = self.pool.find(address, size)
                assert slot is not None
            used.add(slot)
            places.append((slot.number, address - slot.address, address - slot.address + size))
        for slot in used:
            self.pool.send(slot)
        return places

    def _post(self, pickled: bytes | None, places: list[tuple[int, int, int]]) -> None:
        reader = self.reader
        returned, reader.returned = reader.returned, []
        retired, reader.retired = reader.retired, []
        dropped, self._dropped = self._dropped, []
        for slot in reader.leases.ended():
            returned.append(slot.number)
        self.channel.send(marshal.dumps((pickled, places, returned, retired, dropped)))

    def _map(self, number: int, size: int) -> None:
        descriptor = self.channel.descriptors.popleft()
        try:
            slot = Slot(number, system.map_file(descriptor, size))
        finally:
            os.close(descriptor)
        if number == STATUS_SLOT:
            self.status = slot
        else:
            self.reader.slots[number] = slot
            self.reader.largest = max(self.reader.largest, size)
