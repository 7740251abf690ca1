"""``inspect`` reads what the sources read, and its advice can be followed."""

import functools
import gzip
import http.server
import json
import re
import shlex
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

from mploader.cli import main

CHAT = [{"turns": [[1], [2, 3]], "label": 1, "score": 2.5}, {"turns": [], "score": None}]
LINES = "".join(json.dumps(row) + "\n" for row in CHAT).encode()


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(main, ["inspect", "--json", *arguments])


def report(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    return found | {"columns": {column.pop("name"): column for column in found["columns"]}}


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (b"a;b\n1;2\n", ["a", "b"]),
        (b"a\tb\n1\t2\n", ["a", "b"]),
        ("\xe9,b\n1,2\n".encode("cp1252"), ["é", "b"]),
        (b"Report\n\na,b\n1,2\n", ["a", "b"]),
        (b"1,2\n3,4\n", ["1", "2"]),
        (b'a,b\n"x" y,2\n', ["a", "b"]),
    ],
)
def test_the_advice_of_an_error_can_be_typed(tmp_path, content, names):
    (tmp_path / "a.csv").write_bytes(content)
    advice = re.search(r"--header\.$|--[-a-z]+ ('.+?'|\w+)", run("a.csv").output.strip())
    assert list(report("a.csv", *shlex.split(advice[0].rstrip(".")))["columns"]) == names


def test_nulls_and_nested_values(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    found = report("a.jsonl")
    assert found["columns"]["label"]["values"] == "1 to 1; 1 null"
    assert found["columns"]["score"]["values"] == "2.5 to 2.5, and NaN"
    assert found["columns"]["turns"]["dtype"] == "int64 or list"
    assert found["classes"]["counts"] == {"1": 1}


def test_a_sheet_leaves_out_null_images(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    images = [None, (tmp_path / "a.png").read_bytes()]
    pq.write_table(pa.table({"image": images, "label": [1, None]}), tmp_path / "a.parquet")
    assert "Drew 1 rows" in run("a.parquet", "--sheet", "sheet.png").output


def test_patterns_and_files_whose_names_tell_nothing(tmp_path):
    for name in ("a.json.gz", "b.json.gz"):
        (tmp_path / name).write_bytes(gzip.compress(LINES))
    (tmp_path / "tree.json").write_text(json.dumps([{"children": 1}]))
    (tmp_path / "iris.data").write_text("a,b\n1,2\n")
    pq.write_table(pa.table({"n": [1, 2, 3]}), tmp_path / "000000_0")
    for target, rows in {"*.gz": 4, "{a,b}.json.gz": 4, "tree.json": 1, "000000_0": 3}.items():
        assert report(target)["rows"] == rows
    assert "--format" in run("iris.data").output
    assert list(report("iris.data", "--format", "csv", "--columns-list", "b")["columns"]) == ["b"]
    assert "takes no --skip-rows" in run("000000_0", "--skip-rows", "1").output


def test_urls(tmp_path, run_script):
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_bytes(LINES)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            source = """
                import sys
                from mploader.cli import main
                for target in sys.argv[1:]:
                    main(["inspect", target], standalone_mode=False)
            """
            printed = run_script(source, f"{url}/a.jsonl", f"{url}/{{a,b}}.jsonl")
            assert re.findall(r"Rows: (\d+)", printed) == ["2", "4"]
        finally:
            server.shutdown()
            thread.join()
