"""What a file holds arrives whole and exact, or is an error."""

import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import mploader as ml

ODD = 2**53 + 1  # the first integer that float64 lacks


def jsonl(folder, values, **options):
    (folder / "a.jsonl").write_text("".join(json.dumps({"a": value}) + "\n" for value in values))
    return [a.tolist() for (a,) in ml.JsonlDataset(folder / "a.jsonl", shuffle=False, **options)]


@pytest.mark.parametrize("values", [[0.5, ODD], [[1], [2**63 + 1]], [{"b": 0.5}, {"b": -ODD}]])
def test_json_integers_are_not_rounded(tmp_path, values):
    with pytest.raises(ValueError, match=r"line 2.*would be rounded"):
        jsonl(tmp_path, values)


def test_json_integers_are_rounded_only_when_asked(tmp_path):
    assert jsonl(tmp_path, [1e300, 2**60, 1]) == [1e300, 2**60, 1]
    assert jsonl(tmp_path, [0.5, ODD], column_types={"a": "float64"}) == [0.5, float(ODD)]
    with pytest.raises(ValueError, match="would be rounded"):
        jsonl(tmp_path, [1.0, ODD], column_types={"a": "int64"})


@pytest.mark.parametrize("shuffle", [False, True])
def test_whole_decimals_are_integers(tmp_path, shuffle):
    ids = pa.array([decimal.Decimal(ODD)], pa.decimal128(38, 0))
    pq.write_table(pa.table({"id": ids}), tmp_path / "a.parquet")
    assert [n.tolist() for (n,) in ml.ParquetDataset(tmp_path, shuffle=shuffle)] == [ODD]


def test_a_pattern_does_not_pass_over_a_broken_link(tmp_path):
    (tmp_path / "0.txt").write_text("a\n")
    (tmp_path / "1.txt").symlink_to(tmp_path / "unmounted/1.txt")
    with pytest.raises(FileNotFoundError, match=r"1\.txt is a link"):
        ml.TextFileDataset(tmp_path / "*.txt")


def test_a_broken_link_does_not_renumber_the_classes(tmp_path):
    (tmp_path / "dog").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "dog/1.png")
    (tmp_path / "cat").symlink_to(tmp_path / "unmounted/cat")
    with pytest.raises(FileNotFoundError, match="cat is a link"):
        ml.ImageFolderDataset(tmp_path)


@pytest.mark.parametrize("shuffle", [False, True])
def test_parquet_integers_are_not_rounded_to_suit_another_file(tmp_path, shuffle):
    pq.write_table(pa.table({"a": [ODD]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"a": [0.5]}), tmp_path / "1.parquet")
    with pytest.raises(ValueError, match="column_types"):
        list(ml.ParquetDataset(tmp_path, shuffle=shuffle))
    assert len(list(ml.ParquetDataset(tmp_path, column_types={"a": "float64"}))) == 2
