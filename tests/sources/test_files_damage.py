"""One damaged record costs only the rows that it holds."""

import functools
import gzip
import io
import itertools
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import numbers_of
from file_cases import CASES
from record_files import example, framed

import mploader as ml
from mploader.formats.tfrecord import Scanner

NUMBERS = np.arange(24)


def assert_only_lost(build, lost, name, column=None):
    """It is an error that names the file, unless bad samples are skipped."""
    with pytest.raises(ValueError, match=name):
        list(build(shuffle=False))
    ml.config.set_error_samples_mode("skip")
    ml.config.set_error_samples_limit(1.0)
    for shuffle, workers in ((False, 0), (True, 2)):
        dataset = build(shuffle=shuffle, num_parallel_workers=workers)
        rows = dataset.project(column) if column else dataset
        assert sorted(numbers_of(rows, 0)) == sorted(set(NUMBERS.tolist()) - set(lost))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_tfrecord_is_picked_up_again_after_a_damaged_length(tmp_path, pack):
    records = [framed(example({"n": np.full(9, n)})) for n in NUMBERS]
    for number, at in ((0, 1), (5, 9), (6 + 1, 20)):
        records[number] = flipped(records[number], at)
    (path := tmp_path / "a.tfrecord").write_bytes(pack(b"".join(records)[:-3]))
    assert_only_lost(lambda **more: ml.TFRecordDataset(path, **more), [0, 5, 7, 23], "a.tfrecord")


def test_a_tolerant_scan_finds_the_same_records_in_pieces_of_any_size():
    records = [framed(bytes(n)) for n in range(6)]
    expected = [0, *itertools.accumulate(map(len, records))]
    for number in range(1, 6):
        data = flipped(b"".join(records), expected[number] + 2)
        for size in (1, 5, 11, 12, 13, 40, 999):
            scanner = Scanner("a", len(data), True)
            for start in range(0, len(data), size):
                scanner.feed(data[start : start + size])
            assert scanner.bounds().tolist() == expected


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("kind", "head", "line", "faults"),
    [
        (ml.TextFileDataset, b"", b"%d", [b"\xff", b"caf\xe9"]),
        (ml.CSVDataset, b"n,m\n", b'%d,"x"', [b"1", b'1,"x', b"1,2,3", b"1,\xff", b'1,"x"y']),
        (
            ml.JsonlDataset,
            b"",
            b'{"n": %d}',
            [b'{"n": ', b"null", b'{"n": "\xff"}', b"[" * 9999],
        ),
    ],
)
def test_damaged_lines(tmp_path, pack, kind, head, line, faults):
    lines, lost = [line % n for n in NUMBERS], [2, 23, 9, 10, 15, 17][: len(faults)]
    for number, fault in zip(lost, faults, strict=True):
        lines[number] = fault
    (path := tmp_path / "a.txt").write_bytes(pack(head + b"\n".join(lines)))
    assert_only_lost(lambda **more: kind(path, **more), lost, r"a\.txt, line")


def test_the_error_tells_how_to_get_past_it(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"n": 1}\n{"n"\n')
    with pytest.raises(ValueError, match=r"line 2.*\n.*set_error_samples_mode"):
        ml.JsonlDataset(path)
    ml.config.set_error_samples_mode("skip")
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: .* is not a JSON object"):
        ml.JsonlDataset(path).source.open()(np.array([0, 1]))


def test_a_damaged_hdf5_chunk(tmp_path):
    path, build, _ = CASES["hdf5-gzip"](tmp_path, NUMBERS)
    with h5py.File(path) as file:
        at = file["n"].id.get_chunk_info(2).byte_offset
    path.write_bytes(flipped(path.read_bytes(), at + 9))
    assert_only_lost(build, range(8, 12), r"data\.h5, row 8")


def test_a_damaged_mindrecord_page(tmp_path, monkeypatch):
    monkeypatch.setattr("mploader.formats.mindrecord_writer.PAGE_BYTES", 1300)  # four rows
    values = np.repeat(np.uint8(NUMBERS)[:, None], 300, axis=1)
    ml.NumpySlicesDataset({"n": values}, shuffle=False).save(path := tmp_path / "a.mindrecord")
    data = path.read_bytes()
    path.write_bytes(flipped(data, data.index(bytes([9]) * 300) - 8))
    assert_only_lost(lambda **more: ml.MindDataset(path, **more), range(8, 12), "a.mindrecord")


def test_a_damaged_parquet_page_and_a_value_that_does_not_fit(tmp_path):
    table = pa.table({"n": [2**40 if n == 3 else n for n in NUMBERS]})
    pq.write_table(table, path := tmp_path / "a.parquet", 8, write_page_checksum=True)
    chunk = pq.read_metadata(path).row_group(1).column(0)
    end = chunk.dictionary_page_offset + chunk.total_compressed_size
    path.write_bytes(flipped(path.read_bytes(), end - 1))
    make = functools.partial(ml.ParquetDataset, path, column_types={"n": "int32"})
    assert_only_lost(make, [3, *range(8, 16)], "a.parq")


def test_a_sample_that_lacks_a_member(tmp_path):
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        for number, ending in itertools.product(NUMBERS, ("cls", "jpg")):
            member = tarfile.TarInfo(f"{number:02}.{ending}")
            member.size = 2
            if member.name != "07.jpg":
                archive.addfile(member, io.BytesIO(b"%02d" % number))
    assert_only_lost(
        lambda **more: ml.WebDataset(path, ["image", "label"], **more), [7], "a.tar", "label"
    )


def test_a_damaged_voc_annotation_and_a_missing_image(tmp_path):
    path, build, column = CASES["voc"](tmp_path, NUMBERS)
    path.write_text("<annotation>")
    assert_only_lost(build, [23], path.name, column)
    (tmp_path / "JPEGImages/004.jpg").unlink()
    assert len(list(build())) == 22
