"""Says why a loader keeps its loop waiting, and what to change.

``recording``  a span of time in which ``probes`` and ``loader_probes`` drive the ``recorder``
``watching``   the waits of every loader in a script; ``measure`` is a loop of our own
``analysis``   records into figures; ``diagnosis`` figures into a bottleneck and advice
``variants``   a loader under other settings, for ``sweep``, ``against`` and ``ranks``
``exports``    the page and the trace
"""

from mploader.profiling.recording import Recording, record

__all__ = ["Recording", "record"]


def __dir__() -> list[str]:
    return __all__
