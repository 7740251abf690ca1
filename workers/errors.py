"""How a worker's exception or death reaches the coordinator."""

from __future__ import annotations

import contextlib
import pickle
import signal
import traceback
from collections.abc import Iterator

from mploader.workers.status import Report
from mploader.workers.terminal import escape_error, escaped


class WorkerTraceback(Exception):
    """The cause of an exception raised in a worker. Its text is the traceback there."""


class WorkerDied(RuntimeError):
    """The ``RuntimeError`` for a worker process that died, or was killed after a timeout.

    Its message names the worker, how it ended and the sample that it was working on.

    Args:
        worker: The worker's number, from 0.
        pid: Its process id.
        exit_code: Its exit status, or minus the number of the signal that killed it.
        report: What it was doing, and its stack where there is one.
        timeout_s: The seconds after which it was killed, if that is how it ended.

    Example:
        >>> import os
        >>> try:
        ...     list(ml.DataLoader(range(4), num_workers=1, collate_fn=lambda _: os._exit(3)))
        ... except ml.WorkerDied as error:
        ...     print(error.worker, error.exit_code)
        0 3
    """

    task: object = None  # the one that it had in hand
    forked = True  # otherwise it had to import the main script
    repeated = False  # another worker had died on that task before

    def __init__(
        self,
        worker: int,
        pid: int | None,
        exit_code: int | None,
        report: Report,
        timeout_s: float | None = None,
    ) -> None:
        self.worker, self.pid, self.exit_code, self.report = worker, pid, exit_code, report
        ending = f"timed out after {timeout_s:g} seconds" if timeout_s else _ending(exit_code)
        super().__init__(f"worker {worker} (pid {pid}) {ending}")

    def elaborate(self, doing: str) -> None:
        """Add to the message what the worker was doing, and then its stack.

        Args:
            doing: The words that complete the sentence "It was ...".
        """
        text = f"{self}. It was {doing}."
        if self.repeated:
            text += " Another had died at this point before."
        if self.exit_code == 1 and self.report == Report():
            text += " Its own error is printed above."
            if not self.forked:
                text += ' A script must keep its loop under `if __name__ == "__main__":`.'
        self.args = (escaped(f"{text}\n{self.report.stack}".rstrip()),)

    def __reduce__(self) -> tuple[object, ...]:
        return RuntimeError, self.args


_HINTS = {
    "SIGKILL": ", as happens when memory runs out",
    "SIGBUS": ", as happens when shared memory cannot be filled or a mapped file is cut short",
}


def _ending(exit_code: int | None) -> str:
    if exit_code is None:
        return "has ended"  # somebody else took its status
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    name = {known.value: known.name for known in signal.Signals}.get(-exit_code, str(-exit_code))
    return f"was killed by signal {name}{_HINTS.get(name, '')}"


class Failure:
    """An exception in a form that always pickles."""

    def __init__(self, error: BaseException, worker: int) -> None:
        escape_error(error)
        trace = escaped("".join(traceback.format_exception(error)).rstrip())
        self.text = f"in worker {worker}:\n{trace}"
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
