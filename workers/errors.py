"""How a worker's exception or death reaches the coordinator."""

from __future__ import annotations

import contextlib
import pickle
import signal
import traceback
from collections.abc import Iterator
from typing import Any

from mploader.workers.status import Report


class WorkerTraceback(Exception):
    """The cause of an exception raised in a worker. Its text is the traceback there."""


class WorkerDied(RuntimeError):
    """A worker process ended without being asked to. ``report`` says what it was doing."""

    task: Any = None  # the one that it had in hand

    def __init__(self, worker: int, pid: int | None, exit_code: int | None, report: Report):
        self.worker, self.pid, self.exit_code, self.report = worker, pid, exit_code, report
        super().__init__(f"worker {worker} (pid {pid}) {_ending(exit_code)}")

    def elaborate(self, sentence: str) -> None:
        """Add to the message what the caller knows of the task, and then the worker's stack."""
        self.args = (f"{self}. {sentence}\n{self.report.stack}".rstrip(),)

    def __reduce__(self) -> Any:
        return RuntimeError, self.args


def _ending(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exited with status {exit_code}"
    name = {known.value: known.name for known in signal.Signals}.get(-exit_code, -exit_code)
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by signal {name}{hint}"


class Failure:
    """An exception in a form that always pickles."""

    def __init__(self, error: BaseException, worker: int) -> None:
        self.text = f"in worker {worker}:\n" + "".join(traceback.format_exception(error)).rstrip()
        self.lineage = [(id(kind), kind.__module__, kind.__name__) for kind in type(error).mro()]
        self.whole = _pickled(error)
        if self.whole is not None and str(pickle.loads(self.whole)) != str(error):
            self.whole = None  # its constructor does not take its own ``args``
        self.args = _pickled(error.args) or pickle.dumps((str(error),))
        self.attributes = {name: _pickled(value) for name, value in vars(error).items()}

    def rebuild(self) -> BaseException:
        """The exception, with its type, its attributes, and its traceback as the cause."""
        error: BaseException | None = None
        if self.whole is not None:
            with contextlib.suppress(Exception):
                error = pickle.loads(self.whole)
        if error is None:
            kind = self._nearest_known_type()
            error = kind.__new__(kind)
            error.args = pickle.loads(self.args)
        for name, value in self.attributes.items():
            with contextlib.suppress(Exception):
                vars(error)[name] = pickle.loads(value or b"")
        error.__cause__ = WorkerTraceback(self.text)
        return error

    def _nearest_known_type(self) -> type[BaseException]:
        """A class defined inside a function cannot be imported, but we hold it too."""
        known = list(_subclasses(BaseException))[::-1]  # the latest definition first
        for address, *name in self.lineage:
            named = [kind for kind in known if [kind.__module__, kind.__name__] == name]
            if named and not issubclass(named[0], BaseExceptionGroup):
                return next((kind for kind in named if id(kind) == address), named[0])
        return RuntimeError


def _subclasses(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _subclasses(subclass)


def _pickled(value: object) -> bytes | None:
    try:
        pickled = pickle.dumps(value)
        pickle.loads(pickled)
    except Exception:
        return None
    return pickled
