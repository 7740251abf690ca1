import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from cifar_files import write_cifar
from click.testing import CliRunner
from conftest import ROOT

import mploader as ml
from mploader.cli import main

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm"}
TRAINING = """
import time, numpy as np, mploader as ml

def slow():
    print("built")
    rows = ml.NumpySlicesDataset(np.zeros((40, 250), np.float32))
    return rows.map(lambda x: time.sleep(0.002) or x).batch(10)

def failing():
    return ml.NumpySlicesDataset([1, 0], shuffle=False).map(lambda x: 1 // int(x))
"""


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def start(folder, *arguments, **options):
    (folder / "training.py").write_text(TRAINING)
    command = [sys.executable, "-m", "mploader", "profile", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, text=True, **options)


def test_with_no_target_the_data_is_generated_and_said_to_be():
    result = run("profile", "--epochs", 1, "--workers", 2, "--no-trials")
    assert result.exit_code == 0
    for part in (
        "generated CIFAR-format data",
        "RandomCrop",
        "samples/s",
        "MB/s",
        "p99",
        "196 batches",
    ):
        assert part in result.stdout
    assert "Worker processes  2" in result.stdout


@pytest.mark.parametrize(("flags", "image_bytes"), [([], 4 * 3072), (["--raw"], 3072)])
def test_a_data_path_is_batched_and_counted(tmp_path, flags, image_bytes):
    write_cifar(tmp_path, {"data_batch_1.bin": 50})
    figures = json.loads(
        run("profile", tmp_path, "--batch-size", 20, "--epochs", 2, "--json", *flags).stdout
    )
    assert [figures[key] for key in ("samples", "batches", "epochs", "generated")] == [
        100,
        6,
        2,
        False,
    ]
    assert figures["mb_per_s"] * 1e6 / figures["samples_per_s"] == pytest.approx(image_bytes + 4)
    assert 0 < figures["wait_p50_ms"] <= figures["wait_p99_ms"]
    assert figures["peak_memory_mib"] > 10


def test_a_pipeline_file_is_a_target(tmp_path):
    ml.NumpySlicesDataset([1, 2, 3]).to_json(tmp_path / "pipeline.json")
    figures = json.loads(run("profile", tmp_path / "pipeline.json", "--epochs", 1, "--json").stdout)
    assert figures["samples"] == 3


@pytest.mark.parametrize("target", ["training:slow", "training.py:slow"])
def test_a_function_is_a_target_and_its_prints_stay_out_of_the_json(tmp_path, target):
    out, err = start(tmp_path, target, "--epochs", "1", "--json").communicate(timeout=60)
    assert (json.loads(out)["samples"], err) == (40, "built\n")


def test_a_terminal_shows_progress_and_ctrl_c_gives_the_partial_result(tmp_path):
    ours, theirs = pty.openpty()
    process = start(tmp_path, "training:slow", "--seconds", "100", stderr=theirs)
    os.close(theirs)
    shown = b""
    while b"epoch 2" not in shown and b"epoch 3" not in shown and shown.count(b"samples") < 3:
        shown += os.read(ours, 4096)
    process.send_signal(signal.SIGINT)
    assert "(interrupted)" in process.communicate(timeout=60)[0]
    assert process.returncode == 130
    os.close(ours)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nowhere\x1b[2J", r"nowhere\x1b[2J does not exist"),
        (".", "no format that mploader recognises"),
        ("training:failing", "ZeroDivisionError"),
        ("training:time", "not a pipeline or a loader"),
    ],
)
def test_an_error_is_one_line(tmp_path, target, message):
    process = start(tmp_path, target)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out, err.count("\n")) == (1, "", 1)
    assert message in err
