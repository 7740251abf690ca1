"""Text in every kind of compression, and JSON that is not one object to a line."""

import bz2
import gzip
import json
import lzma
import struct

import numpy as np
import pyarrow as pa
import pytest

import mploader as ml
from mploader.formats import compressed, containers

PACKERS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "xz": lambda data: lzma.compress(data, preset=0),
    "bz2": bz2.compress,
}
RECORDS = [{"text": f'é "{n}",\n]}}', "n": 2**60 + n} for n in range(50)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def rows(dataset):
    return [{k: v.tolist() for k, v in row.items()} for row in dataset.create_dict_iterator(1)]


@pytest.mark.parametrize("kind", PACKERS)
def test_compressed_text_is_told_by_its_content_and_read_to_its_last_stream(tmp_path, kind):
    pack = PACKERS[kind]
    (tmp_path / f"a.jsonl.{kind}").write_bytes(pack(LINES[:999]) + pack(b"") + pack(LINES[999:]))
    (tmp_path / "b.jsonl").write_bytes(pack(LINES))
    (tmp_path / f"c.jsonl.{kind}").write_bytes(LINES)
    assert rows(ml.JsonlDataset(tmp_path / "*", shuffle=False)) == RECORDS * 3
    assert len(ml.JsonlDataset.from_path(tmp_path)) == 150
    (path := tmp_path / "d.csv").write_bytes(pack("name\nRené\n".encode("utf-16")))
    assert rows(ml.CSVDataset(path, encoding="utf-16")) == [{"name": "René"}]


def test_starts_that_are_easily_mistaken(tmp_path):
    (path := tmp_path / "a").write_bytes(b"BZh9 is a word\n")
    assert rows(ml.TextFileDataset(path)) == [{"text": "BZh9 is a word"}]
    path.write_bytes(struct.pack("<3I", 0x184D2A50, 4, 0) + PACKERS["zst"](b"from pzstd"))
    assert rows(ml.TextFileDataset(path)) == [{"text": "from pzstd"}]


@pytest.mark.parametrize("kind", PACKERS)
def test_compressed_text_never_loses_its_end_in_silence(tmp_path, kind):
    whole = PACKERS[kind](LINES)
    (path := tmp_path / "a").write_bytes(whole[:-9])
    with pytest.raises(ValueError, match="/a is cut short"):
        ml.TextFileDataset(path)
    path.write_bytes(whole + b"?" + whole[1:])
    with pytest.raises(ValueError, match="/a is damaged"):
        ml.TextFileDataset(path)


@pytest.mark.parametrize("kind", PACKERS)
def test_compressed_text_has_a_limit(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(compressed, "FREE_BYTES", 0)
    (path := tmp_path / "a").write_bytes(PACKERS[kind](b"a" * (1 << 20)) * 50)
    monkeypatch.setattr(compressed, "MOST_GAIN", 10)
    with pytest.raises(ValueError, match="inflates to over 10 times"):
        ml.TextFileDataset(path)


@pytest.mark.parametrize("piece", [7, 1 << 20])
@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        "\n".join(json.dumps(record, indent="\t") for record in RECORDS).encode(),
        gzip.compress(json.dumps(RECORDS, indent=1).encode()),
    ],
    ids=["one line", "windows", "jq", "gzipped"],
)
def test_json_in_one_array_or_indented(tmp_path, monkeypatch, saved, piece):
    monkeypatch.setattr(containers, "_PIECE", piece)
    (tmp_path / "a.json").write_bytes(saved)
    (tmp_path / "b.json").write_text("[ ]")
    assert rows(ml.JsonlDataset(tmp_path / "*.json", shuffle=False)) == RECORDS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', r"line 2, .* after 2 object.*cut short"),
        ('[{"a": 1},\n\n{"a" 2}]', r"line 3, .* after 1 object.*':'"),
        ('[{"a": 1} {"a": 2}]', "a comma is missing"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2, .*follows the end"),
        ('[{"a": 1}, {"a": 2}, 3]', r"a\.json, object 3: '3' is not a JSON object"),
    ],
)
def test_a_wrong_array_names_its_place(tmp_path, text, message):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        ml.JsonlDataset(path)


def test_a_long_line_reserves_no_room_for_records_that_it_lacks(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_bytes(b"a" * (8 << 20) + b"\n" + b"b\n" * 300_000)
    shapes, empty = [], np.empty
    monkeypatch.setattr(np, "empty", lambda n, *a, **k: shapes.append(n) or empty(n, *a, **k))
    assert len(ml.TextFileDataset(path)) == 300_001
    assert max(map(np.prod, shapes)) < 5 << 20
