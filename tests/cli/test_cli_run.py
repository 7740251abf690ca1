import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from conftest import ROOT

from mploader.cli import main
from mploader.plan.bad_samples import log as bad_samples

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
TRAINING = """
import os, sys
assert "torch" not in sys.modules or __name__ != "__main__"
import torch

def train(rank=0):
    for epoch in range(2):
        batches = iter(torch.utils.data.DataLoader(range(40), 4, num_workers=1))
        total = sum(int(batch.sum()) for batch in batches)
    os.write(1, f"{type(batches).__module__.split('.')[0]} {total}\\n".encode())

if __name__ == "__main__":
    torch.multiprocessing.spawn(train) if "spawn" in sys.argv else train()
"""


def start(folder, source, *options, arguments=(), launcher=()):
    (folder / "train.py").write_text(source)
    command = [
        sys.executable,
        *launcher,
        "-m",
        "mploader",
        "run",
        *options,
        folder / "train.py",
        *arguments,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=ENVIRONMENT, text=True, **pipes)


def finish(process):
    out, err = process.communicate(timeout=150)
    return process.returncode, out, err


@pytest.mark.parametrize(("options", "same"), [([], False), (["--no-repair"], True)])
def test_a_scripts_repeated_order_is_repaired_unless_it_is_told_not_to(tmp_path, options, same):
    pytest.importorskip("torch")
    source = (
        "from torch.utils.data import DataLoader, DistributedSampler\n"
        "loader = DataLoader(range(9), None, sampler=DistributedSampler(range(9), 1, 0))\n"
        "print(list(loader) == list(loader))"
    )
    assert finish(start(tmp_path, source, *options))[:2] == (0, f"{same}\n")


@pytest.mark.parametrize(
    ("options", "arguments", "engine"),
    [([], [], "mploader"), (["--observe", "--stages"], [], "torch"), ([], ["spawn"], "mploader")],
)
def test_a_script_runs_on_the_chosen_engine_and_is_reported(tmp_path, options, arguments, engine):
    pytest.importorskip("torch")
    status, out, err = finish(start(tmp_path, TRAINING, *options, arguments=arguments))
    assert (status, out) == (0, f"{engine} 780\n"), err
    assert err.count("DataLoader of range (40 samples, batch_size=4, num_workers=1)") == 1
    assert "for 20 batches" in err and "2 epoch(s)" in err
    assert ("collation" in err) == ("--stages" in options)


def test_each_rank_under_torchrun_reports(tmp_path):
    pytest.importorskip("torch")
    import socket

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    status, out, err = finish(start(tmp_path, TRAINING, launcher=launcher))
    assert (status, out) == (0, "mploader 780\n" * 2), err
    assert "mploader (rank 0," in err and "mploader (rank 1," in err


def test_arguments_imports_and_the_exit_status_are_the_scripts(tmp_path):
    (tmp_path / "beside.py").write_text(
        "import mploader as ml\nrows = ml.NumpySlicesDataset([1, 2, 3])"
    )
    source = (
        "import sys, beside\nprint(__name__, sys.argv[1:], len(list(beside.rows)))\nsys.exit(7)"
    )
    status, out, err = finish(start(tmp_path, source, arguments=["--observe", "-h", "a b"]))
    assert (status, out) == (7, "__main__ ['--observe', '-h', 'a b'] 3\n")
    assert "NumpySlicesDataset" in err and "for 3 batches" in err


def test_a_module_runs_as_with_python_and_its_loaders_fuse(tmp_path):
    pytest.importorskip("torch")
    (package := tmp_path / "project").mkdir()
    (package / "__init__.py").write_text("SIZE = 4")
    (package / "__main__.py").write_text(
        "import atexit, sys, torch\n"
        "from mploader.loader.epoch_progress import fuses\n"
        "from . import SIZE\n"
        "loader = torch.utils.data.DataLoader(range(8), SIZE)\n"
        "print(__name__, sys.argv, len(list(loader)), fuses(loader))\n"
        "atexit.register(lambda: print(sys.modules['__main__'].__spec__.name))"
    )

    def run(*arguments):
        command = [sys.executable, "-m", "mploader", "run", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=ENVIRONMENT, text=True, capture_output=True
        )

    done = run("--fuse", "-m", "project", "-m", "--fuse")
    argv = [str(package / "__main__.py"), "-m", "--fuse"]
    assert done.stdout == f"__main__ {argv} 2 True\nproject.__main__\n", done.stderr
    assert "for 2 batches" in done.stderr and "off, because it did too little" in done.stderr
    for arguments, message in [
        (["-m", "project.absent.train"], "no module named 'project.absent.train'"),
        (["project"], "give -m"),
        (["--observe", "--fuse", "-m", "project"], "--fuse needs our engine"),
    ]:
        done = run(*arguments)
        assert done.returncode == 2 and message in done.stderr
        assert "used no loader" not in done.stderr


def test_an_error_has_the_scripts_own_traceback(tmp_path):
    status, _, err = finish(start(tmp_path, "def train():\n    1 / 0\ntrain()"))
    assert status == 1 and "ZeroDivisionError" in err
    assert err.count("  File ") == err.count("train.py") == 2


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGUSR1, 3), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)],
)
def test_signals_reach_the_script(tmp_path, number, status):
    source = """import signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
signal.signal(signal.SIGINT, signal.default_int_handler)
print(flush=True)
for _ in range(1000):  # a signal that comes just before a sleep does not end it
    time.sleep(0.1)"""
    process = start(tmp_path, source)
    process.stdout.readline()
    process.send_signal(number)
    assert finish(process)[0] == status


@pytest.mark.parametrize("command", [[], ["profile"], ["run"]])
def test_help_has_examples_and_loads_nothing_slow(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "mploader", *command, "--help"]
    done = subprocess.run(arguments, env=ENVIRONMENT, text=True, capture_output=True, check=True)
    assert "Examples:" in done.stdout
    assert "numpy" not in done.stderr


DAMAGED = """
import torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 7:
            raise OSError("cut\\x1b short")
        return index

if __name__ == "__main__":
    print(sum(map(len, torch.utils.data.DataLoader(Rows(), 4))))
"""


def test_bad_samples_are_passed_over_on_request_and_listed(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    status, out, err = finish(start(tmp_path, DAMAGED, "--on-error", "replace"))
    assert (status, out) == (0, "40\n"), err
    report = err.partition("Bad samples: 1, met 1 time(s)")[2]
    assert "replaced index 7 of Rows" in report and r"cut\x1b short" in report

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(bad_samples, "_everything", bad_samples.Log())
    arguments = f"profile {tmp_path}/train.py:Rows --workers 0 --epochs 2 --on-error skip --json"
    found = json.loads(CliRunner().invoke(main, arguments).stdout)["bad_samples"]
    assert (found["total"], [s["index"] for s in found["samples"]]) == (2, ["7"])
    del sys.modules["train"]
