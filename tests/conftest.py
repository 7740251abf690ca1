import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

from mploader import config

ROOT = Path(__file__).resolve().parent.parent
SUPPORT = ROOT / "tests" / "support"
CORPUS = ROOT.parent / "shared" / "corpus"

# A cloud client with no keys would ask the network for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# A shell starts background jobs with Ctrl-C ignored, which programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Datasets in tests are closures, which torch's loader cannot pickle. From Python 3.14 it would have
# to. Tests of other start methods name them, and the programs that tests start follow Python.
if sys.platform == "linux":
    multiprocessing.set_start_method("fork", force=True)


def workers_alive():
    """Our descendants, less multiprocessing's own helpers, which live as long as we do."""
    helpers = {
        getattr(sys.modules.get(f"multiprocessing.{module}"), holder, None) is not None
        and getattr(getattr(sys.modules[f"multiprocessing.{module}"], holder), attribute)
        for module, holder, attribute in [
            ("resource_tracker", "_resource_tracker", "_pid"),
            ("forkserver", "_forkserver", "_forkserver_pid"),
        ]
    }
    return [p for p in psutil.Process().children(recursive=True) if p.pid not in helpers]


def channels_open():
    links = []
    for name in os.listdir("/proc/self/fd") if sys.platform == "linux" else []:
        if os.path.exists(path := f"/proc/self/fd/{name}"):
            links.append(os.readlink(path))
    return {link for link in links if link.startswith(("socket:", "/memfd:mploader"))}


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Each collection would spend half a second on the objects of the imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def default_settings(nothing_left_behind, monkeypatch, tmp_path_factory):
    # In this order, patches are undone before the search for leftovers: they may hold a dataset.
    monkeypatch.setenv("MPLOADER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setattr(config, "_settings", config.Settings())


@pytest.fixture
def corpus():
    """Real files of every format, which are kept outside the project."""
    if not CORPUS.is_dir():
        pytest.skip("there is no corpus beside the checkout")
    return CORPUS / "data"


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Fails any test that leaves a process, a thread of ours or a descriptor."""
    before = channels_open()
    yield

    def leftovers():
        multiprocessing.active_children()
        threads = [t for t in threading.enumerate() if t.name.startswith("mploader")]
        # Other libraries keep listening sockets of their own for the life of the process.
        ours = "torch" not in sys.modules
        descriptors = [c for c in channels_open() - before if ours or c.startswith("/memfd")]
        return workers_alive() + threads + descriptors

    if leftovers():
        gc.collect()
        assert eventually(lambda: not leftovers(), 5), leftovers()


@pytest.fixture
def script(tmp_path):
    """Starts a Python program as its own process group, and kills what is left of it."""
    started = []

    def start(source, *arguments, env=None):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text(textwrap.dedent(source))
        process = subprocess.Popen(
            [sys.executable, path, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            stdin=subprocess.PIPE,
            text=True,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, SUPPORT, ROOT / "tests"]))}
            | (env or {}),
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        with process:
            pass


@pytest.fixture
def run_script(script):
    """Runs a Python program to its successful end, and returns what it printed."""

    def run(source, *arguments, env=None):
        process = script(source, *arguments, env=env)
        out, err = process.communicate(timeout=150)
        assert process.returncode == 0, err
        return out

    return run
