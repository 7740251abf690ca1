"""Says why a loader keeps its loop waiting, and what to change.

``recording``  a span of time in which ``probes`` and its fellows drive the ``recorder``
``watching``   the waits of every loader in a script; ``measure`` is a loop of our own
``analysis``   records into ``figures``; ``diagnosis`` and ``advice`` say what those mean
``variants``   a loader under other settings, for ``trials``, ``sweep``, ``against`` and ``ranks``
``report``     what the terminal and the page both say; ``page_export`` and ``exports`` write files
"""

from mploader.profiling.recording import Recording, record

__all__ = ["Recording", "record"]


def __dir__() -> list[str]:
    return __all__
