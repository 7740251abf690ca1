"""What users can name is documented and listed, and a new source or transform is one file."""

import importlib
import inspect
import runpy
import shutil
import textwrap

import pytest
from conftest import ROOT

import mploader as ml

pytest.importorskip("torch")
STUBS = runpy.run_path(str(ROOT / "scripts/stubs.py"))


def public_names():
    for package in [*STUBS["PACKAGES"], "mploader.config", "mploader.criteo", "mploader.profiling"]:
        module = importlib.import_module(package)
        own = [name for name, v in vars(module).items() if getattr(v, "__module__", "") == package]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_"):
                yield f"{package}.{name}", getattr(module, name)
    for name in STUBS["ON_REQUEST"]:
        yield f"mploader.{name}", getattr(ml, name)
    rows = ml.NumpySlicesDataset([1])
    returned = (
        iter(rows),
        rows.create_dict_iterator(),
        rows.to_device("cpu"),
        iter(ml.DataLoader([])),
    )
    returned += (iter(rows.to_device("cpu")),)
    yield from ((type(value).__name__, type(value)) for value in returned)


def undocumented_members(kind):
    """A method that overrides another may leave its docstring to that one."""
    for base in kind.__mro__:
        for name, value in vars(base).items() if base.__module__.startswith("mploader.") else ():
            is_method = inspect.isroutine(value) and getattr(value, "__name__", name) == name
            if not name.startswith("_") and (is_method or isinstance(value, property)):
                holders = [holder for holder in base.__mro__ if name in vars(holder)]
                if not any(getattr(holder, name).__doc__ for holder in holders):
                    yield f"{holders[-1].__module__}.{holders[-1].__name__}.{name}"


def test_every_public_name_method_and_property_has_a_docstring():
    names = dict(public_names())
    assert {"mploader.Cifar10Dataset", "mploader.config.set_seed"} <= set(names)
    missing = {name for name, value in names.items() if not value.__doc__}
    for kind in filter(inspect.isclass, names.values()):
        missing.update(undocumented_members(kind))
    assert not missing, "\n".join(sorted(missing))


@pytest.mark.parametrize("package", STUBS["PACKAGES"])
def test_the_stubs_list_every_public_name(package):
    assert STUBS["path_of"](package).read_text() == STUBS["stub"](package), "run scripts/stubs.py"


NEW_SOURCE = """
    import numpy as np

    from mploader.pipeline.source import SourceDataset


    class _Digits:
        def __init__(self, path):
            self.digits = np.array([*open(path).read()], int)

        def __len__(self):
            return len(self.digits)

        def open(self):
            return lambda rows: {"digit": self.digits[rows]}


    class DigitsDataset(SourceDataset):
        def __init__(self, path, shuffle=None):
            super().__init__(_Digits(path), "digit", shuffle=shuffle)

        @classmethod
        def from_path(cls, path):
            return cls(path) if path.suffix == ".digits" else None
"""
NEW_TRANSFORM = """
    from mploader.transforms.base import ArrayTransform


    class Times(ArrayTransform):
        def __init__(self, factor):
            self.factor = factor

        def arrays(self, draws, values):
            return values * self.factor
"""
USE_THEM = """
    import os, runpy, sys

    import mploader as ml
    from mploader.cli import main

    os.chdir(sys.argv[1])
    rows = ml.DigitsDataset("pi.digits", shuffle=False).map(ml.transforms.Times(2))
    ml.serialize(rows.batch(3), "pipeline.json")
    print(*next(iter(ml.deserialize(json_filepath="pipeline.json")))[0])
    for target in ("pi.digits", "pipeline.json"):
        main(["inspect", target], standalone_mode=False)
    print(runpy.run_path(sys.argv[2])["stub"]("mploader.transforms"))
"""


def test_a_new_source_or_transform_is_one_file(tmp_path, run_script):
    package = tmp_path / "mploader"
    shutil.copytree(ROOT / "mploader", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "sources/digits.py").write_text(textwrap.dedent(NEW_SOURCE))
    (package / "transforms/times.py").write_text(textwrap.dedent(NEW_TRANSFORM))
    (tmp_path / "pi.digits").write_text("31415")
    lines = run_script(USE_THEM, tmp_path, ROOT / "scripts/stubs.py").splitlines()
    assert {
        "6 2 8",
        "Format: DigitsDataset",
        "Rows: 5",
        "Format: DigitsDataset > Map > Batch",
        "from mploader.transforms.times import Times as Times",
    } <= set(lines)
