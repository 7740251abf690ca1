import csv
import gzip
import io
import random

import numpy as np
import pytest
from contract import check_source

import mploader as ml
from mploader.sources.tables import textfiles

CLEAN = 'id,name,score\n1,Zoë,1.5\n2,"a,b",-2.25\n3,"say ""hi""\nagain",3\n4,北京,4e2\n'
ROWS = [[1, "Zoë", 1.5], [2, "a,b", -2.25], [3, 'say "hi"\nagain', 3.0], [4, "北京", 400.0]]
TYPES = [0, "", 0.0]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def read(path, defaults=TYPES, **options):
    dataset = ml.CSVDataset(path, column_defaults=defaults, shuffle=False, **options)
    return [[value.item() for value in row] for row in dataset]


def test_it_keeps_the_contract_of_a_source(saved):
    dataset = ml.CSVDataset(saved(CLEAN), ",", [np.int64(0), "", 0.0], shuffle=False)
    check_source(dataset, [[np.int64(a), b, np.float32(c)] for a, b, c in ROWS])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + CLEAN, {}),
        (CLEAN.replace("\n", "\r\n").replace('"\r\nagain', '"\nagain'), {}),
        (CLEAN.replace("\n", "\r").replace('"\ragain', '"\nagain'), {}),
        (CLEAN.rstrip(), {}),
        ("\n,,\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + '\n"","",""\n', {}),
        ("sep=,\n" + CLEAN, {}),
        (CLEAN.replace(",", ", ").replace("a, b", "a,b"), {}),
        (CLEAN.replace("\n1", "\n+1").replace("1.5", "+1.5").replace("\n2", "\n2.0"), {}),
        (
            CLEAN.replace("id,name,score", ' ID , "Name",SCORE'),
            {"columns_list": ["id", "name", "score"]},
        ),
        (
            CLEAN.replace("id,name,score", "ID,Name,Score"),
            {"column_names": ["id", "name", "score"]},
        ),
        (CLEAN.partition("\n")[2], {"column_names": ["id", "name", "score"]}),
        (CLEAN.replace("1.5", " 1.5 ").replace("-2.25", '"-2.25"'), {}),
        ("Scores\n\n" + CLEAN, {"skip_rows": 2}),
        (gzip.compress(CLEAN.encode(), mtime=0), {}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode("gb18030"), mtime=0), {"encoding": "gb18030"}),
    ],
)
def test_a_file_as_people_save_it_reads_like_its_clean_twin(saved, content, options):
    assert read(saved(content), **options) == ROWS


@pytest.mark.parametrize(
    ("content", "line", "settled_by", "rows"),
    [
        ("a;b\n1;2.5\n", 1, {"field_delim": ";"}, [[1, 2.5]]),
        ('"a";"b"\n1;2.5\n', 1, {"field_delim": ";"}, [[1, 2.5]]),
        ("a\tb\n1\t2.5\n", 1, {"field_delim": "\t"}, [[1, 2.5]]),
        ("a;b, eur\n1;2,5\n", 1, {"field_delim": ";", "decimal_point": ","}, [[1, 2.5]]),
        ("Report\n\na,b\n1,2.5\n", 3, {"skip_rows": 2}, [[1, 2.5]]),
        ("Report,\na,b\n1,2.5\n", 1, {"skip_rows": 1}, [[1, 2.5]]),
        ('a,b\n1,"2,5"\n', 2, {"decimal_point": ","}, [[1, 2.5]]),
        ("a,b\n1,2\n\n3,\n", 4, {"fill_empty": True}, [[1, 2], [3, -1]]),
        ("a,b\n1,NA\n", 2, {"missing_values": ["NA"], "fill_empty": True}, [[1, -1]]),
        ("\nä,b\n1,2\n".encode("cp1252"), 2, {"encoding": "cp1252"}, [[1, 2]]),
        ("a,b\n1,2\n".encode("utf-16-le"), 1, {"encoding": "utf-16-le"}, [[1, 2]]),
        ("1,2.5\n3,4\n", 1, {"column_names": ["a", "b"]}, [[1, 2.5], [3, 4]]),
    ],
)
def test_a_doubtful_file_is_refused_with_the_argument_that_settles_it(
    saved, content, line, settled_by, rows
):
    path = saved(content)
    with pytest.raises(ValueError, match=rf"table\.csv, line {line}\b.*{next(iter(settled_by))}"):
        read(path, [0, -1.0])
    assert read(path, [0, -1.0], **settled_by) == rows


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("1.9,x", "'1.9', which is no int32"),
        ("1.000,x", "'1.000'"),
        (",x", "is empty"),
        ("12abc,x", "'12abc'"),
        ("3000000000,x", "np.int64"),
        ("1,x,y", "has 3 field"),
        ("1", "has 1 field"),
        ('1,"x', "never closed"),
        ('1,"x\n2,"y"', "text after its closing quote"),
    ],
)
def test_a_bad_record_is_named_by_its_line(saved, last, cause):
    path = saved("n,s\n" + '7,"two\nlines"\n' * 500 + last + "\n")
    with pytest.raises(ValueError, match=rf"table\.csv, line 1002: .*{cause}"):
        read(path, [0, ""], num_parallel_workers=2)


def test_files_are_matched_by_their_headers(saved):
    paths = [saved("a,b\n1,x\n", "1.csv"), saved("B, A\ny,2\n", "2.csv"), saved("", "3.csv")]
    assert read(paths, {"a": 0}) == [[1, "x"], [2, "y"]]
    with pytest.raises(ValueError, match=r"4\.csv has no column 'b'"):
        read([*paths, saved("a,c\n1,2\n", "4.csv")], None)


def test_an_unnamed_first_column_and_a_delimiter_after_the_last(saved):
    dataset = ml.CSVDataset(saved(",a\n0,x\n"))
    assert dataset.get_col_names() == ["index", "a"]
    assert read(saved("a,b,\n1,2,\n"), [0, 0]) == [[1, 2]]


def test_rows_of_empty_cells_and_plain_quotes_can_be_asked_for(saved):
    assert read(saved("a,b\n,\nx,y\n"), None, keep_empty_rows=True) == [["", ""], ["x", "y"]]
    tabs = saved('a\tb\n"No," he said\t"\n')
    assert read(tabs, None, field_delim="\t", quote_char=None) == [['"No," he said', '"']]


def test_any_cells_come_back_in_any_order(saved):
    rng = random.Random(0)
    cell = lambda: "".join(rng.choices('ab ,"\n\r;é字\ufeff', k=rng.randrange(6)))  # noqa: E731
    rows = [
        [f"\ufeff{n}", cell(), cell()] for n in range(60_000)
    ]  # more than the scan takes at once
    csv.writer(text := io.StringIO()).writerows([["n", "x", "y"], *rows])
    path = saved(text.getvalue())
    assert path.stat().st_size > 1 << 20
    batches = ml.CSVDataset(path, num_parallel_workers=2).batch(500)
    found = [
        list(row) for batch in batches for row in zip(*(c.tolist() for c in batch), strict=True)
    ]
    assert found != rows
    assert sorted(found) == sorted(rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.uint8, np.int64])
def test_the_quick_reading_agrees_with_pyarrow_or_declines(saved, dtype):
    rng = random.Random(1)
    cells = ["16777217", "16777217.000000001", "1e22", "4e38", "-0", "-0.0", "0.", ".5", "1e", "+1"]
    for _ in range(300):
        value = rng.uniform(-1, 1) * 10 ** rng.randint(-8, 12)
        halfway = (float(np.float32(value)) + float(np.nextafter(np.float32(value), np.inf))) / 2
        cells += [repr(value), f"{value:.3f}", f"{value:.6E}", str(int(value)), repr(halfway)]
    path = saved("x\n" + "\n".join(cells))
    source = ml.CSVDataset(path, column_defaults=[dtype(0)]).source
    accepted = 0
    for row, cell in enumerate(cells):
        record = source.records(np.array([row]))
        if quick := source.reading.plain(record, source.layouts[0]):
            (slow,) = source.reading.parse(record.data, source.layouts[0])
            assert quick[0].tobytes() == slow.tobytes(), cell
            accepted += 1
    assert accepted > 100


def test_a_record_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_RECORD_BYTES", 2 << 20)
    with pytest.raises(ValueError, match="line 2, starts a record of more than 2 MiB"):
        read(saved('a,b\n1,"' + "x\n" * (2 << 20)), None)


def test_a_workbook_is_called_one(saved):
    with pytest.raises(ValueError, match="Excel workbook"):
        read(saved(b"PK\x03\x04" + bytes(100)))
