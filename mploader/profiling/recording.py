"""Turns the probes on and off."""

from __future__ import annotations

import atexit
from typing import Any, Self

from mploader import tracing
from mploader.profiling import analysis, diagnosis, recorder
from mploader.profiling.recorder import Record
from mploader.profiling.watching import Watched, Watcher


class Recording:
    """Stage times, from ``start`` to ``stop`` or within a ``with`` block. One runs at a time."""

    def __init__(self, watcher: Watcher | None = None) -> None:
        self._watcher = watcher
        self._log: recorder.Log | None = None
        self._origins: dict[int, Any] = {}

    def start(self) -> Self:
        """Put the probes in place. Epochs that begin from now on are timed."""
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
        """Take the probes out again. The figures remain."""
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
        """The figures of each loader that has given a batch, over all its recorded epochs."""
        watched = self._watcher.loaders if self._watcher else []
        return [self._stats_of(entry) for entry in watched if entry.waits.began]

    def records(self, loader: int = 0) -> list[Record]:
        """Each task of the loader of that number, with its time in each stage."""
        return [r for r in self._log.records() if r.loader == loader] if self._log else []

    def explain(
        self, waits: tracing.Waits, figures: dict[str, Any], loader: Any, number: int = 0
    ) -> dict[str, Any]:
        """The stages, workers, slowest samples, bottleneck and advice behind ``figures``."""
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
    """For a ``with`` block. Epochs that begin in it are timed by stage, for ``stats()``."""
    return Recording(Watcher())
