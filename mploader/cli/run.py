"""``mploader run``: an unmodified script, on our engine or only watched.

The script runs in this very process, so its signals and its exit status need no passing on.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import multiprocessing
import multiprocessing.spawn
import os
import sys
import types
from dataclasses import dataclass
from typing import NoReturn, cast

import click

from mploader import ranks
from mploader.cli import on_error_option, report, set_on_error
from mploader.profiling import Recording, analysis
from mploader.profiling import report as sections
from mploader.profiling.watching import Watcher


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--observe", is_flag=True, help="Leave torch's engine in place, and only measure.")
@click.option("--stages", is_flag=True, help="Also split the time by stage, and give advice.")
@click.option("--no-repair", is_flag=True, help="Give torch's batches even where it repeats data.")
@click.option(
    "--fuse", is_flag=True, help="Give every loader fuse=True, with its own random draws."
)
@on_error_option
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    observe: bool,
    stages: bool,
    no_repair: bool,
    fuse: bool,
    on_error: str | None,
    is_module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run SCRIPT with its torch loaders on our engine, and say how long they kept it waiting.

    Everything after SCRIPT goes to the script. The report goes to standard error.

    \b
    Examples:
      mploader run train.py --epochs 3
      mploader run --fuse -m project.train --epochs 3
      mploader run --observe --stages train.py
      torchrun --nproc-per-node 8 -m mploader run train.py
    """
    for option, given in (("--on-error", on_error), ("--fuse", fuse)):
        if observe and given:
            raise click.UsageError(f"{option} needs our engine, so leave out --observe")
    if not is_module and not os.path.isfile(script):
        raise click.UsageError(f"{script!r} is not a file. For a module, give -m before it.")
    sys.argv = ["-m" if is_module else script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    supervision = _Supervision(observe, stages, on_error, not no_repair, fuse)
    supervision.begin()
    try:
        exec(_module_code(script, main) if is_module else _script_code(script, main), vars(main))
    except _NoSuchModule:
        atexit.unregister(supervision.report)
        raise
    except (Exception, KeyboardInterrupt) as error:
        _exit_as_python_would(error)


class _NoSuchModule(click.UsageError):
    """Unlike a script's own errors, it is reported as ours."""


def _exit_as_python_would(error: BaseException) -> NoReturn:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename == __file__:
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _script_code(script: str, main: types.ModuleType) -> types.CodeType:
    path = os.path.abspath(script)
    main.__file__, main.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def _module_code(name: str, main: types.ModuleType) -> types.CodeType:
    """Find the code that ``python -m`` would run.

    ``runpy.run_module`` would take ``__main__`` away before threads and atexit are done.
    """
    spec = _spec_of(name)
    if spec.submodule_search_locations is not None:
        spec = _spec_of(f"{name}.__main__")
    code = cast(importlib.abc.InspectLoader, spec.loader).get_code(spec.name)
    if code is None:
        raise _NoSuchModule(f"the module {name!r} has no Python code to run")
    # Spawned workers find the module again by its spec.
    main.__spec__, main.__package__, main.__loader__ = spec, spec.parent, spec.loader
    main.__file__ = sys.argv[0] = spec.origin or name
    return code


def _spec_of(name: str) -> importlib.machinery.ModuleSpec:
    """This imports the packages above it, whose own missing imports are the script's errors."""
    try:
        spec = importlib.util.find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise _NoSuchModule(f"there is no module named {name!r}")
    return spec


@dataclass
class _Supervision:
    observe: bool
    stages: bool
    on_error: str | None
    repair: bool
    fuse: bool

    def begin(self) -> None:
        set_on_error(self.on_error)
        self._pid, self._installed = os.getpid(), self.observe
        self._watcher = Watcher(self._install)
        self._recording = Recording(self._watcher) if self.stages else None
        (self._recording or self._watcher).start()
        atexit.register(self.report)
        # Ranks that the script spawns are supervised too, as this is unpickled in them.
        prepare = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"mploader": self}

    def __reduce__(self) -> tuple[object, ...]:
        return _supervise_child, (self.observe, self.on_error, self.repair, self.fuse)

    def _install(self) -> None:
        """Install at the script's first loader, so that the script decides when to import torch."""
        if not self._installed:
            self._installed = True
            importlib.import_module("mploader.loader").install(self.repair, self.fuse)

    def report(self) -> None:
        child = multiprocessing.parent_process() is not None
        if self._pid != os.getpid() or multiprocessing.current_process().daemon:
            return
        if self._recording:
            loaders = self._recording.stats()
        else:
            watched = [entry for entry in self._watcher.loaders if entry.waits.began]
            loaders = [entry.figures() for entry in watched]
        rank, world = ranks.place()
        who = f"rank {rank}, " if world > 1 else f"process {os.getpid()}, " * child
        lines = [f"mploader ({who}{'observing' if self.observe else 'on its engine'})"]
        for figures in loaders:
            lines += report.waited_lines(figures)
            if self.stages:
                lines += [
                    *report.lines_of([*sections.stages(figures), sections.verdict(figures)]),
                    "",
                ]
        if loaders:
            bad = sections.bad_samples(analysis.passed_over(), report.MOST_LISTED)
            report.echo(lines + report.lines_of(bad), err=True)
        elif not child:
            report.echo([*lines, "  This process used no loader."], err=True)


def _supervise_child(observe: bool, on_error: str | None, repair: bool, fuse: bool) -> None:
    _Supervision(observe, False, on_error, repair, fuse).begin()
