import configparser
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from conftest import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    checkout = folder / "checkout"
    shutil.copytree(
        ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build")
    )
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(folder)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    shutil.rmtree(checkout)
    return folder / "site"


def files_of(package):
    return {
        os.path.relpath(os.path.join(folder, name), package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


def test_the_wheel_holds_every_module_and_its_types(site):
    packed = files_of(site / "mploader")
    assert packed == files_of(ROOT / "mploader")
    assert {"py.typed", "__init__.pyi", "vision/__init__.pyi"} <= packed


def test_the_wheel_runs_on_its_own_and_with_no_extra(site, run_script):
    source = """
        import sys

        extras = "torch cv2 PIL simplejpeg xxhash pyarrow regex sentencepiece tokenizers ray fsspec"
        sys.modules.update(dict.fromkeys(extras.split()))
        import mploader as ml

        rows = ml.NumpySlicesDataset([1, 2], shuffle=False, num_parallel_workers=1).map(abs)
        print(ml.workers.__file__, *[x for x, in rows])
        try:
            ml.DataLoader
        except ModuleNotFoundError as error:
            print("[torch]" in str(error))
    """
    printed = run_script(source, env={"PYTHONPATH": str(site)}).split()
    assert printed == [str(site / "mploader/workers/__init__.py"), "1", "2", "True"]


USER = """
from typing import assert_type

import mploader as ml
from mploader import DataLoader, text, vision

rows = ml.Cifar10Dataset("data", shuffle=True).shard().map([vision.Resize(8)], "image").batch(4)
assert_type(rows, ml.Dataset)
assert_type((rows + rows).cache().repeat(2), ml.Dataset)
assert_type(rows.split([0.5, 0.5]), tuple[ml.Dataset, ...])
assert_type(rows.build_vocab(), text.Vocab)
assert_type(ml.config.get_seed(), int)
assert_type(ml.profiling.record(), ml.profiling.Recording)
rows.take("3")  # arg-type
rows.batch(4, drop_last=True)  # call-arg
rows.shufle(4)  # attr-defined
ml.Cifar1ODataset  # attr-defined
ml.CSVDataset()  # call-arg
vision.RandomCrop("32")  # arg-type
ml.transforms.OneHot()  # call-arg
ml.criteo.create_dataset("data", batch_size="1")  # arg-type
ml.install(True, True, 3)  # call-arg
DataLoader([1], num_workers="all")  # arg-type
"""


def test_mypy_sees_the_real_signatures_from_a_users_script(site, tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(USER)
    skipped = "torch torchvision numba llvmlite h5py pyarrow ray cv2 PIL rich click psutil"  # slow
    patterns = ",".join(f"{name}.*" for name in skipped.split())
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{patterns}]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "user.py"]
    env = os.environ | {"PYTHONPATH": str(site)}
    found = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    errors = re.findall(r"^\S+:(\d+): error: .*\[([\w-]+)\]$", found, re.MULTILINE)
    marked = [(str(n), line.partition("  # ")[2]) for n, line in enumerate(USER.split("\n"), 1)]
    assert errors == [(number, code) for number, code in marked if code], found


def test_the_all_extra_holds_every_extra_for_users():
    parser = configparser.ConfigParser()
    parser.read(ROOT / "setup.cfg")
    extras = {name: set(value.split()) for name, value in parser["options.extras_require"].items()}
    for_users = extras.keys() - {"all", "dev", "docs", "test"}
    assert extras["all"] == set().union(*(extras[name] for name in for_users))
