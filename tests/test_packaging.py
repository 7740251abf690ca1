import configparser
import os
import shutil
import subprocess
import sys
import zipfile

from conftest import ROOT


def test_the_wheel_holds_every_module_and_runs_on_its_own(tmp_path, run_script):
    checkout = tmp_path / "checkout"
    shutil.copytree(
        ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build")
    )
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = {name for name in archive.namelist() if ".dist-info" not in name}
    assert packed == {
        os.path.relpath(os.path.join(folder, name), checkout)
        for folder, _, names in os.walk(checkout / "mploader", followlinks=True)
        for name in names
    }
    shutil.rmtree(checkout)
    source = """
        import mploader as ml
        rows = ml.NumpySlicesDataset([1, 2], shuffle=False).map(abs)
        print(ml.workers.__file__, *[x for x, in rows])
    """
    assert run_script(source, env={"PYTHONPATH": str(tmp_path / "site")}).split() == [
        str(tmp_path / "site/mploader/workers/__init__.py"),
        "1",
        "2",
    ]


def test_the_all_extra_holds_every_extra_for_users():
    parser = configparser.ConfigParser()
    parser.read(ROOT / "setup.cfg")
    extras = {name: set(value.split()) for name, value in parser["options.extras_require"].items()}
    assert extras.pop("all") == set().union(*(v for name, v in extras.items() if name != "dev"))
