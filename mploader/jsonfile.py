"""Reads and writes a user's JSON file, with errors that name it."""

import json
import os
import shutil
from pathlib import Path
from typing import Any


def read_json(path: str | os.PathLike[str], encoding: str | None = None) -> Any:
    """Read a JSON file.

    Without ``encoding`` it is UTF-8, -16 or -32. Either way it may have a byte-order mark.
    """
    try:
        with open(path, "rb") as file:
            content = file.read()
        return json.loads(content.decode(encoding).lstrip("\ufeff") if encoding else content)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be read") from None
    except ValueError as error:
        within = f" in {encoding}" if encoding else ""
        raise ValueError(f"{path} is not valid JSON{within}: {error}") from None


def write_json(path: str | os.PathLike[str], content: object) -> None:
    """A file that is there already is replaced only once the new one is whole."""
    text, target = json.dumps(content, indent=2) + "\n", Path(os.path.realpath(path))
    if os.path.exists(path) and not target.is_file():  # a pipe or a terminal
        Path(path).write_text(text, encoding="utf-8")
        return
    unfinished = target.with_name(f".unfinished-{os.urandom(4).hex()}")
    try:
        with open(unfinished, "x", encoding="utf-8") as out:
            if target.exists():
                shutil.copymode(target, unfinished)
            out.write(text)
            out.flush()
            os.fsync(out.fileno())
        unfinished.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        unfinished.unlink(missing_ok=True)
