"""Finds the CPUs on the NUMA node of this rank's GPU, whose memory that GPU reads quickest."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

from mploader import ranks

_DEVICES = Path("/sys/bus/pci/devices")


def cpus_for(workers: int) -> set[int] | None:
    """The CPUs to keep a rank's workers on, or None to leave them wherever they may run."""
    address = _gpu_address()
    if address is None or sys.platform != "linux":
        return None
    return near(_DEVICES / address, os.sched_getaffinity(0), workers * ranks.local_count())


def near(device: Path, allowed: set[int], workers_in_all: int) -> set[int] | None:
    """Return the ``allowed`` CPUs that are near a PCI device, if its workers fit on them."""
    cpus: set[int] = set()
    with contextlib.suppress(OSError, ValueError):  # a container may hide it
        for span in (device / "local_cpulist").read_text().split(","):
            first, _, last = span.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
    cpus &= allowed
    # Ranks are taken to be spread over the nodes as the CPUs are.
    nodes = min(round(len(allowed) / max(len(cpus), 1)), ranks.local_count())
    return cpus if cpus != allowed and len(cpus) * max(nodes, 1) >= workers_in_all else None


def _gpu_address() -> str | None:
    """Return the PCI address of the GPU that this process uses. Asking never starts CUDA."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    index = cuda.current_device()
    if not index and cuda.device_count() > 1 and ranks.place().rank % ranks.local_count():
        return None  # this rank has not called set_device, so its GPU is not known
    gpu = cuda.get_device_properties(index)
    if not hasattr(gpu, "pci_bus_id"):  # as in torch 2.6
        return None
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
