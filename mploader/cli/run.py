"""``mploader run``: an unmodified script, on our engine or only watched.

The script runs in this very process, so its signals and its exit status need no passing on.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.machinery
import multiprocessing
import multiprocessing.spawn
import os
import sys
import types
from dataclasses import dataclass
from typing import Any

import click

from mploader import ranks
from mploader.cli import on_error_option, report, set_on_error
from mploader.profiling import Recording, analysis
from mploader.profiling.watching import Watcher


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--observe", is_flag=True, help="Leave torch's engine in place, and only measure.")
@click.option("--stages", is_flag=True, help="Also split the time by stage, and give advice.")
@click.option("--no-repair", is_flag=True, help="Give torch's batches even where it repeats data.")
@on_error_option
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    observe: bool,
    stages: bool,
    no_repair: bool,
    on_error: str | None,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run SCRIPT with its torch loaders on our engine, and say how long they kept it waiting.

    Everything after SCRIPT goes to the script. The report goes to standard error.

    \b
    Examples:
      mploader run train.py --epochs 3
      mploader run --observe --stages train.py
      torchrun --nproc-per-node 8 -m mploader run train.py
    """
    if observe and on_error:
        raise click.UsageError("--on-error needs our engine, so leave out --observe")
    path = os.path.abspath(script)
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, main.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    _Supervision(observe, stages, on_error, not no_repair).begin()
    try:
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))
    except (Exception, KeyboardInterrupt) as error:  # shown as Python would, without our frame
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


@dataclass
class _Supervision:
    observe: bool
    stages: bool
    on_error: str | None
    repair: bool

    def begin(self) -> None:
        set_on_error(self.on_error)
        self._pid, self._installed = os.getpid(), self.observe
        self._watcher = Watcher(self._install)
        self._recording = Recording(self._watcher) if self.stages else None
        (self._recording or self._watcher).start()
        atexit.register(self._report)
        # Ranks that the script spawns are supervised too, as this is unpickled in them.
        prepare = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"mploader": self}

    def __reduce__(self) -> Any:
        return _supervise_child, (self.observe, self.on_error, self.repair)

    def _install(self) -> None:
        """Not before the script's first loader, so that torch is imported on its terms."""
        if not self._installed:
            self._installed = True
            importlib.import_module("mploader.loader").install(self.repair)

    def _report(self) -> None:
        child = multiprocessing.parent_process() is not None
        if self._pid != os.getpid() or multiprocessing.current_process().daemon:
            return
        if self._recording:
            loaders = self._recording.stats()
        else:
            watched = [entry for entry in self._watcher.loaders if entry.waits.began]
            loaders = [{"loader": entry.label} | entry.waits.figures() for entry in watched]
        rank, world = ranks.place()
        who = f"rank {rank}, " if world > 1 else f"process {os.getpid()}, " * child
        lines = [f"mploader ({who}{'observing' if self.observe else 'on its engine'})"]
        for figures in loaders:
            lines += [f" {figures['loader']}", report.waited_line(figures)]
            if self.stages:
                lines += [*report.stage_lines(figures), "", *report.verdict_lines(figures), ""]
        if loaders:
            report.echo(lines + report.bad_sample_lines(analysis.passed_over()), err=True)
        elif not child:
            report.echo([*lines, "  This process used no loader."], err=True)


def _supervise_child(observe: bool, on_error: str | None, repair: bool) -> None:
    _Supervision(observe, False, on_error, repair).begin()
