"""Turns the probes on and off."""

from __future__ import annotations

import atexit
from collections.abc import Callable
from typing import Any, Self, cast

from mploader import tracing
from mploader.profiling import analysis, diagnosis, recorder
from mploader.profiling.figures import Figures
from mploader.profiling.recorder import Record
from mploader.profiling.traits import Traits, traits_of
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
        self._origins: dict[int, Callable[[int], str]] = {}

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

    def stats(self) -> list[Figures]:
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
        from mploader.profiling import probes

        probes.collect()
        found = self._log.records() if self._log else []
        return [record for record in found if loader in (None, record.loader)]

    def explain(
        self, waits: tracing.Waits, figures: Figures, loader: object, number: int = 0
    ) -> Figures:
        """Return the stages, workers, slowest samples, bottleneck and advice behind some figures.

        Args:
            waits: The times that the loop spent waiting for batches.
            figures: The summary of those waits.
            loader: The loader or the pipeline, whose settings the advice refers to.
            number: The number that its tasks were recorded under.
        """
        return self._explain(waits, figures, traits_of(loader), number)

    def _explain(
        self, waits: tracing.Waits, figures: Figures, traits: Traits, number: int
    ) -> Figures:
        found = analysis.analyse(self.records(number), waits, self._locator(number))
        found["image_kernels"] = traits.image_kernels
        return found | diagnosis.diagnose(figures | found, waits, traits)

    def _locator(self, number: int) -> Callable[[int], str]:
        return self._origins.get(number, str)

    def _stats_of(self, entry: Watched) -> Figures:
        figures = entry.figures()
        return figures | self._explain(entry.waits, figures, entry.traits(), entry.number)

    def _explain_iterator(
        self, iterator: object, waits: tracing.Waits, figures: dict[str, Any]
    ) -> dict[str, Any]:
        if (entry := Watcher.of(iterator)) is None:
            return {}
        return dict(self._explain(waits, cast(Figures, figures), entry.traits(), entry.number))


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
