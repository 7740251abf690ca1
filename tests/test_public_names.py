"""What users can name is documented and listed, and a new source or transform is one file."""

import doctest
import enum
import importlib
import inspect
import re
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

import mploader as ml
from mploader import declared

torch = pytest.importorskip("torch")
# The packages whose docstrings must name every argument and have examples that run.
DOCUMENTED = (
    "mploader",
    "mploader.audio",
    "mploader.config",
    "mploader.criteo",
    "mploader.profiling",
    "mploader.text",
    "mploader.transforms",
    "mploader.video",
    "mploader.vision",
)
TRANSFORMS = ("audio", "text", "transforms", "video", "vision")
PACKAGES = ("mploader", *(f"mploader.{name}" for name in TRANSFORMS))
NOT_IN_STAR = ("DataLoader", "criteo", "install", "profiling", "uninstall")


def public_names():
    for package in [*PACKAGES, "mploader.config", "mploader.criteo", "mploader.profiling"]:
        module = importlib.import_module(package)
        own = [name for name, v in vars(module).items() if getattr(v, "__module__", "") == package]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_"):
                yield f"{package}.{name}", getattr(module, name)
    for name in NOT_IN_STAR:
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
    names |= {package: getattr(ml, package) for package in TRANSFORMS}
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], names, name, None, 0)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    assert not runner.run(example, out=report.append).failed, "".join(report)


def test_every_source_transform_and_option_is_listed_in_its_stub():
    kinds = {*declared.REGISTRY.values(), *declared.Option.__subclasses__()}
    exported = [value for _, value in public_names()]
    unlisted = {kind.__name__ for kind in kinds if kind not in exported}
    assert unlisted == {"CriteoDataset"}, "add a line to __init__.pyi"  # create_dataset makes it


@pytest.mark.parametrize("package", PACKAGES)
def test_dir_lists_the_public_names_and_no_others(package):
    module = importlib.import_module(package)
    listed = re.findall(r" as (\w+)$", Path(module.__file__).with_suffix(".pyi").read_text(), re.M)
    assert all(getattr(module, name) is not None for name in listed)
    assert dir(module) == sorted(listed)
    assert set(module.__all__) == set(listed) - set(NOT_IN_STAR)


def test_help_and_a_star_import_work_without_torch(run_script):
    source = """
        import pydoc, sys
        sys.modules["torch"] = None
        import mploader
        from mploader import *
        print("DataLoader" in dir(mploader), CSVDataset.__name__ in pydoc.render_doc(mploader))
    """
    assert run_script(source) == "False True\n"


def test_any_name_can_be_the_first_that_is_used(run_script):
    """Its module is then the first of ours to be imported, which would show up an import cycle."""
    source = """
        import importlib, sys
        import numpy, psutil

        for module in sys.argv[1:]:
            for name in [name for name in sys.modules if name.startswith("mploader")]:
                del sys.modules[name]
            print(importlib.import_module(module).__name__)
    """
    values = [getattr(ml, name) for name in ml.__all__ if callable(getattr(ml, name))]
    modules = sorted({value.__module__ for value in values})
    assert run_script(source, *modules).split() == modules


def test_a_pipeline_file_finds_classes_that_were_never_imported(tmp_path, run_script):
    (tmp_path / "lines.txt").write_text("Cat\n")
    words = ml.TextFileDataset(tmp_path / "lines.txt").map(ml.text.CaseFold())
    images = ml.FakeImageDataset(1, (4, 4, 3)).map([ml.vision.HWC2CHW()], "image")
    ml.serialize(words.zip(images).map(ml.transforms.OneHot(10), "label"), tmp_path / "saved.json")
    source = """
        import sys, mploader as ml
        ((word, image, label),) = ml.deserialize(json_filepath=sys.argv[1])
        print(word, image.shape, label.shape)
    """
    assert run_script(source, tmp_path / "saved.json") == "cat (3, 4, 4) (10,)\n"


def test_mindspores_inner_modules_are_the_packages_themselves(run_script):
    source = """
        import mploader.text.transforms as text
        from mploader.transforms.transforms import OneHot
        from mploader.vision.utils import Inter
        from mploader import vision
        print(text.__name__, OneHot.__name__, vision.transforms.Inter is Inter)
    """
    assert run_script(source) == "mploader.text OneHot True\n"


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
    import os, sys

    import mploader as ml
    from mploader.cli import main

    os.chdir(sys.argv[1])
    rows = ml.DigitsDataset("pi.digits", shuffle=False).map(ml.transforms.Times(2))
    ml.serialize(rows.batch(3), "pipeline.json")
    print(*next(iter(ml.deserialize(json_filepath="pipeline.json")))[0])
    for target in ("pi.digits", "pipeline.json"):
        main(["inspect", target], standalone_mode=False)
"""


def test_a_new_source_or_transform_is_one_file_and_one_line(tmp_path, run_script):
    package = tmp_path / "mploader"
    shutil.copytree(ROOT / "mploader", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "sources/digits.py").write_text(textwrap.dedent(NEW_SOURCE))
    (package / "transforms/times.py").write_text(textwrap.dedent(NEW_TRANSFORM))
    with open(package / "__init__.pyi", "a") as stub:
        stub.write("from .sources.digits import DigitsDataset as DigitsDataset\n")
    with open(package / "transforms/__init__.pyi", "a") as stub:
        stub.write("from .times import Times as Times\n")
    (tmp_path / "pi.digits").write_text("31415")
    lines = run_script(USE_THEM, tmp_path).splitlines()
    assert {
        "6 2 8",
        "Format: DigitsDataset",
        "Rows: 5",
        "Format: DigitsDataset > Map > Batch",
    } <= set(lines)
