"""The command line."""

from __future__ import annotations

import importlib
import os

import click

from mploader.version import __version__

# Each is the function of that name in the module of that name, which --help need not load.
_COMMANDS = {
    "index": "Count the rows of files that will be streamed, once for all machines.",
    "inspect": "Show the format, rows, columns and classes of a dataset.",
    "profile": "Say why a loader keeps its loop waiting, and what to change.",
    "run": "Run a script on our engine, and say how long its loaders kept it waiting.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f"mploader.cli.{cmd_name}"), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("MPLOADER_TRACEBACK"):
                raise
            words = " ".join([str(error), *getattr(error, "__notes__", ())]).split()
            raise click.ClickException(
                printable(f"{type(error).__name__}: {' '.join(words)}")
            ) from error


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


on_error_option = click.option(
    "--on-error",
    type=click.Choice(["raise", "replace", "skip"]),
    help="What to do with a sample that fails. [default: raise]",
)


def set_on_error(choice: str | None) -> None:
    if choice:
        from mploader import config

        config.set_error_samples_mode("return" if choice == "raise" else choice)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mploader")
def main() -> None:
    """A multiprocess shared-memory data loader.

    \b
    Examples:
      mploader inspect ~/data/imagenet/train
      mploader profile train.py:make_loader --step-ms 40
      mploader run train.py --epochs 3

    Errors take one line. Set MPLOADER_TRACEBACK=1 for their tracebacks.
    """
