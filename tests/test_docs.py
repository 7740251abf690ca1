"""Each page's examples run in one folder: its Python as one program, and then its commands.

An example whose first line is a comment such as "# loaders.py" is saved under that name instead.
$MPLOADER_DOCS_ENV names an environment without the dev extra to run them in. An example that cannot
run there says so in a comment, such as "# needs the torchvision package", and is left out.
"""

import csv
import os
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from cifar_files import write_cifar
from conftest import ROOT
from record_files import write_frame, write_tfrecord

DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]
FILE_NAME = re.compile(r"# (\w+\.py)\n")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CANNOT_RUN = re.compile(r"#.*[Nn]eeds a (\w+ )?(GPU|cluster)")
NEEDS_DEV = re.compile(r"#.*[Nn]eeds the [\w-]+ package")
PLAIN_ENV = os.environ.get("MPLOADER_DOCS_ENV")
NOT_CODE = ("text", "json")
# As in a notebook. From Python 3.14, torch's workers would want a main guard.
PREAMBLE = "import multiprocessing; multiprocessing.set_start_method('fork')\n"
# The commands, in this environment and cut short.
SHELL = """
set -e
python() { "$PYTHON" "$@"; }
torchrun() { python -m torch.distributed.run --master-addr=127.0.0.1 "$@"; }
mploader() { python -m mploader "$@" $([ "$1" != profile ] || echo --seconds 0.02); }
scripts/demo() {
    MPLOADER_ENV="${MPLOADER_DOCS_ENV:-$MPLOADER_ENV}" "$ROOT/scripts/demo" --seconds 0.1
}
scripts/test() { CI=1 "$ROOT/scripts/test" -n0 --collect-only tests/test_docs.py; }
"""
TRAIN = """
import numpy as np
import mploader as ml

def make_dataset():
    return ml.NumpySlicesDataset({"image": np.zeros((48, 8, 8, 3), "uint8")})

def make_loader():
    return make_dataset().batch(8)

if __name__ == "__main__":
    assert len(list(make_loader())) == 6
"""


def examples(page, *languages):
    blocks = BLOCK.findall(page.read_text())
    found = [code for kind, code in blocks if kind in languages and not CANNOT_RUN.search(code)]
    return [code for code in found if not (PLAIN_ENV and NEEDS_DEV.search(code))]


def write_data(folder):
    """What the examples name without making it."""
    (folder / "train.py").write_text(TRAIN)
    for name in ("cifar-10-batches-bin", "data"):
        (folder / name).mkdir()
    write_cifar(folder / "cifar-10-batches-bin", {"data_batch_1.bin": 20})
    write_frame(folder / "data/train_input_part_0.h5", [(range(78), np.zeros((8, 78)))])
    write_frame(folder / "data/train_output_part_0.h5", [([0], np.zeros((8, 1)))])
    shutil.copy(ROOT / "docs/profile.png", folder / "page.png")


@pytest.fixture
def bucket(tmp_path):
    """Starts S3 on loopback, and returns the variables that lead there."""
    servers = []

    def start():
        command = [sys.executable, ROOT / "scripts/benchmarks/slow_s3.py", "0"]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        endpoint = servers[0].stdout.readline().strip()
        assert endpoint.startswith("http://127.0.0.1:")
        write_tfrecord(tmp_path / "clicks.tfrecord", [{"label": np.ones(1, int)}])
        keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy")
        local = {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
        return keys | local | {"AWS_ENDPOINT_URL": endpoint}

    yield start
    for server in servers:
        with server:
            server.kill()


FILL_BUCKET = """
import fsspec
fsspec.filesystem("s3").mkdir("bucket")
fsspec.filesystem("s3").put_file("page.png", "bucket/imagenet/train/page/1.png")
fsspec.filesystem("s3").put_file("clicks.tfrecord", "bucket/clicks/train-0.tfrecord")
"""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page, "python", "sh")], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch, run_script, bucket):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    program = ""
    for code in examples(page, "python"):
        if name := FILE_NAME.match(code):
            (tmp_path / name[1]).write_text(code)
        else:
            program += code
    variables = bucket() if (remote := "s3://" in program) else None
    if PLAIN_ENV:
        monkeypatch.setattr(sys, "executable", f"{PLAIN_ENV}/bin/python")
    if program:
        run_script(PREAMBLE + FILL_BUCKET * remote + program, env=variables)
    if commands := "".join(examples(page, "sh")):
        ours = {"PYTHON": sys.executable, "MPLOADER_ENV": sys.prefix, "ROOT": str(ROOT)}
        env = os.environ | ours | {"PYTHONPATH": str(ROOT)}
        ran = subprocess.run(["bash", "-c", SHELL + commands], env=env, capture_output=True)
        assert ran.returncode == 0, ran.stderr.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes(page):
    for kind, code in BLOCK.findall(page.read_text()):
        assert kind in ("python", "sh", *NOT_CODE), f"mark it as python or sh:\n{code}"
        assert kind not in NOT_CODE or not re.search(r"^(mploader \w+ |import )", code, re.M), code


def test_links_lead_somewhere_and_every_page_is_listed():
    linked = set()
    for page in PAGES:
        for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / (path or page.name)).resolve()
            assert target.exists(), (page.name, path)
            if section and not section.startswith("mploader."):  # the site's build checks those
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert section in anchors, (page.name, path, section)
            linked.add((page, target))
    contents = {"docs": ROOT / "README.md", "reference": ROOT / "docs/reference/index.md"}
    for page in set(DOCS) - set(contents.values()):
        assert (contents[page.parent.name], page) in linked
        assert f": {page.relative_to(ROOT / 'docs')}\n" in (ROOT / "docs/site.yml").read_text()


def test_the_chart_is_drawn_from_figures_that_the_page_on_performance_has():
    chart = runpy.run_path(ROOT / "scripts/chart.py")
    assert chart["from_figures"]() == (ROOT / "docs/gains.svg").read_text(), "run scripts/chart.py"
    measured = re.findall(r"([\d.]+)x\b", (ROOT / "docs/performance.md").read_text())
    with open(ROOT / "docs/gains.csv") as file:
        assert {row["gain"] for row in csv.DictReader(file)} <= set(measured)
