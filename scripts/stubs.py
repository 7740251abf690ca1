"""Lists the public names for type checkers, which cannot follow how they are gathered.

``scripts/test`` runs this, so the lists never need an edit.
"""

import importlib
import inspect
from pathlib import Path

PACKAGES = ("mploader", "mploader.text", "mploader.transforms", "mploader.vision")
# These are slow to load or need torch, so `from mploader import *` leaves them out.
ON_REQUEST = ("DataLoader", "criteo", "install", "profiling", "uninstall")


def stub(package: str) -> str:
    module = importlib.import_module(package)
    names, lines = list(module.__all__), []
    if package == "mploader":
        names += ON_REQUEST
        lines.append("from mploader.version import __version__ as __version__")
    for name in names:
        value = getattr(module, name)
        home = package if inspect.ismodule(value) else value.__module__
        lines.append(f"from {home} import {name} as {name}")
    head = f'"""{inspect.getdoc(module).splitlines()[0]}"""\n\n# Written by scripts/stubs.py.\n'
    return head + "\n".join(sorted(lines)) + "\n"


def path_of(package: str) -> Path:
    return Path(inspect.getfile(importlib.import_module(package))).with_suffix(".pyi")


if __name__ == "__main__":
    for package in PACKAGES:
        path_of(package).write_text(stub(package))
