"""Turns the probes on and off."""

from __future__ import annotations

import atexit
from typing import Any, Self

from mploader import tracing
from mploader.profiling import analysis, diagnosis, recorder
from mploader.profiling.recorder import Record
from mploader.profiling.watching import Watched, Watcher


class Recording:
    """The times of each stage of loading, which ``profiling.record()`` returns.

    It records from ``start`` to ``stop``, or within a ``with`` block. One runs at a time.

    Args:
        watcher: What notices the program's loaders, for ``stats``. ``record()`` supplies it.

    Example:
        >>> recording = ml.profiling.record().start()
        >>> epoch = list(ml.NumpySlicesDataset({"n": range(8)}).batch(2))
        >>> recording.stop()
        >>> [figures["batches"] for figures in recording.stats()]
        [4]
    """

    def __init__(self, watcher: Watcher | None = None) -> None:
        self._watcher = watcher
        self._log: recorder.Log | None = None
        self._origins: dict[int, Any] = {}

    def start(self) -> Self:
        """Start recording, and return this object. Epochs that begin from now on are timed.

        Raises:
            RuntimeError: If a recording is running already.
        """
        from mploader import config
        from mploader.profiling import probes

        if recorder.path is not None:
            raise RuntimeError("a recording is running already")
        self._log = recorder.Log()
        self._origins = probes.origins = {}
        recorder.write_to(self._log)
        atexit.register(self.stop)
        probes.install()
        if self._watcher:
            self._watcher.start()
        tracing.explain = self._explain_iterator
        config.change()  # idle workers have no probes
        return self

    def stop(self) -> None:
        """Stop recording. The figures remain."""
        from mploader import config
        from mploader.profiling import probes

        if self._log is None or recorder.path != self._log.path:
            return
        atexit.unregister(self.stop)
        tracing.explain = None
        if self._watcher:
            self._watcher.stop()
        probes.uninstall()
        recorder.write_to(None)
        self._log.close()
        config.change()

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stats(self) -> list[dict[str, Any]]:
        """Return a dict of figures for each loader that has given a batch, over its epochs here.

        Each has the keys of an iterator's ``stats()``, the loader's name as ``loader``, and its
        ``stages``, ``workers``, ``slowest_samples``, ``bottleneck`` and ``advice``.
        """
        watched = self._watcher.loaders if self._watcher else []
        return [self._stats_of(entry) for entry in watched if entry.waits.began]

    def records(self, loader: int | None = None) -> list[Record]:
        """Return each task so far, with its loader, its worker and its time in each stage.

        Args:
            loader: Give only this loader's tasks. Loaders are numbered from 1, in the order that
                they were first used.
        """
        found = self._log.records() if self._log else []
        return [record for record in found if loader in (None, record.loader)]

    def explain(
        self, waits: tracing.Waits, figures: dict[str, Any], loader: Any, number: int = 0
    ) -> dict[str, Any]:
        """Return the stages, workers, slowest samples, bottleneck and advice behind some figures.

        Args:
            waits: The times that the loop spent waiting for batches.
            figures: The summary of those waits.
            loader: The loader or the pipeline, whose settings the advice refers to.
            number: The number that its tasks were recorded under.
        """
        found = analysis.analyse(self.records(number), waits, self._origins.get(number, str))
        return found | diagnosis.diagnose(figures | found, waits, loader)

    def _stats_of(self, entry: Watched) -> dict[str, Any]:
        figures = {"loader": entry.label} | entry.waits.figures()
        return figures | self.explain(entry.waits, figures, entry.loader(), entry.number)

    def _explain_iterator(
        self, iterator: Any, waits: tracing.Waits, figures: dict[str, Any]
    ) -> dict[str, Any]:
        entry = Watcher.of(iterator)
        return self.explain(waits, figures, entry.loader(), entry.number) if entry else {}


def record() -> Recording:
    """Return a ``Recording`` for a ``with`` block, which times the epochs that begin in it.

    Its ``stats()``, and those of the iterators, then say which stage keeps a loop waiting.

    Example:
        >>> import time
        >>> def sharpen(image):
        ...     time.sleep(0.01)
        ...     return image
        >>> with ml.profiling.record() as recording:
        ...     epoch = list(ml.NumpySlicesDataset(np.zeros((8, 4))).map(sharpen).batch(2))
        >>> (figures,) = recording.stats()
        >>> figures["batches"], "sharpen" in [stage["name"] for stage in figures["stages"]]
        (4, True)
    """
    return Recording(Watcher())
