"""What users can name is documented and listed, and a new source or transform is one file."""

import doctest
import enum
import importlib
import inspect
import re
import runpy
import shutil
import textwrap

import numpy as np
import pytest
from conftest import ROOT

import mploader as ml

torch = pytest.importorskip("torch")
# The packages whose docstrings must name every argument and have examples that run.
DOCUMENTED = ("mploader.text", "mploader.transforms", "mploader.vision")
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
    yield from ((f"mploader.{type(value).__name__}", type(value)) for value in returned)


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


def names_in(package):
    """The classes and functions of a package, without those of the packages inside it."""
    found = {name: value for name, value in public_names() if name.rpartition(".")[0] == package}
    assert found, f"{package} has no public names"
    return {name: value for name, value in found.items() if callable(value)}


def docstrings_in(package):
    """Those of a package's classes and functions, and of the methods that its classes offer.

    Each name has its docstring, and the function that takes its arguments if there is one.
    """
    found = {}
    for name, value in names_in(package).items():
        if not inspect.isclass(value):
            found[name] = value.__doc__, value
            continue
        is_ours = getattr(value.__init__, "__module__", "").startswith("mploader.")
        takes_arguments = is_ours and not issubclass(value, enum.Enum)
        found[name] = value.__doc__, value.__init__ if takes_arguments else None
        for base in (base for base in value.__mro__ if base.__module__.startswith("mploader.")):
            for key, member in vars(base).items():
                function = member.fget if isinstance(member, property) else member
                function = getattr(function, "__func__", function)
                is_public = key == "__call__" or not key.startswith("_")
                is_method = inspect.isfunction(function) and function.__name__ == key
                if is_public and is_method and function.__doc__:
                    found[f"{base.__module__}.{base.__name__}.{key}"] = function.__doc__, function
    return {
        name: (inspect.cleandoc(doc or ""), function) for name, (doc, function) in found.items()
    }


def arguments_described(docstring):
    """The names under ``Args:``. One entry may describe several, as in ``width, height: ...``."""
    section = re.search(r"^Args:\n((?: .*\n?)+)", docstring, re.M)
    entries = re.findall(r"^ {4}(\S[^:\n]*):\s+\S", section[1] if section else "", re.M)
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


@pytest.mark.parametrize("package", DOCUMENTED)
def test_docstrings_describe_every_argument_and_no_other(package):
    wrong = []
    for name, (docstring, function) in docstrings_in(package).items():
        parameters = inspect.signature(function).parameters if function else {}
        taken, described = set(parameters) - {"self", "cls"}, arguments_described(docstring)
        wrong += [f"{name} does not describe {missing}" for missing in sorted(taken - described)]
        if function and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            wrong += [f"{name} does not take {extra}" for extra in sorted(described - taken)]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("package", DOCUMENTED)
def test_every_class_and_function_has_an_example_that_shows_a_result(package):
    def has_example(value):
        example = (value.__doc__ or "").partition("Example:")[2]
        return any(step.want for step in doctest.DocTestParser().get_examples(example))

    missing = [name for name, value in names_in(package).items() if not has_example(value)]
    assert not missing, "\n".join(missing)


EXAMPLES = {
    name: docstring
    for package in DOCUMENTED
    for name, (docstring, _) in docstrings_in(package).items()
    if ">>>" in docstring
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "torch": torch, "ml": ml}
    names |= {"text": ml.text, "transforms": ml.transforms, "vision": ml.vision}
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], names, name, None, 0)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    assert not runner.run(example, out=report.append).failed, "".join(report)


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
