"""Null lists are empty, and a row's null decides nothing for the rows beside it."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import mploader as ml
from mploader import audio
from mploader.config import ErrorSamplesMode

LISTS = [None, None, [1, 2], [], [3], None]


@pytest.fixture
def table(tmp_path):
    def write(**values):
        pq.write_table(pa.table(values), tmp_path / "a.parquet", row_group_size=2)
        return ml.ParquetDataset(tmp_path / "a.parquet", shuffle=False, num_parallel_workers=0)

    return write


def test_a_null_list_is_empty(table):
    rows = table(x=pa.array(LISTS, pa.list_(pa.int16())))
    assert [x.tolist() for (x,) in rows.unbatch()] == [1, 2, 3]
    assert [x.tolist() for x, _, _ in rows.pack(3)] == [[1, 2, 3]]
    assert sorted(x.shape for (x,) in rows.batch_by_size(2)) == [(1, 2), (2, 1), (3, 0)]
    batches = [x for (x,) in rows.padded_batch(2, pad_side="left")]
    assert [(x.shape, x.dtype) for x in batches] == [((2, n), np.int16) for n in (0, 2, 1)]


def test_pack_names_a_null_that_it_would_have_to_repeat(table):
    with pytest.raises(ValueError, match=r"(?s)'source' is null.*record 1 of"):
        list(table(x=[[1], [2]], source=[7, None]).pack(2))


def test_unbatch_gives_the_items_of_ragged_lists_as_arrays(table):
    items = [x for (x,) in table(x=[[[1], [2, 3]], [[4]]]).unbatch()]
    assert [(x.dtype, x.tolist()) for x in items] == [("i8", [1]), ("i8", [2, 3]), ("i8", [4])]


def test_jagged_batches_of_nulls_keep_the_files_type(table):
    rows = table(x=pa.array(LISTS, pa.list_(pa.float32()))).rename("x", "y").cache()
    for _ in range(2):
        batches = [y for (y,) in rows.jagged_batch(2)]
        assert [y["lengths"].tolist() for y in batches] == [[0, 0], [2, 0], [1, 0]]
        assert {y["values"].dtype.name for y in batches} == {"float32"}


def test_a_jagged_batch_of_your_own_rows_does_not_depend_on_its_block():
    values = [*LISTS, [], [], [0.5], []]

    def batches(start, stop):
        rows = ml.NumpySlicesDataset({"x": range(start, stop)}, shuffle=False)
        return [repr(x) for (x,) in rows.map(lambda n: values[n]).jagged_batch(2)]

    alone = [batches(n, n + 2)[0] for n in range(0, 10, 2)]
    assert batches(0, 10) == alone and batches(6, 10) == alone[3:]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    "batched",
    [
        lambda rows: rows.batch(2),
        lambda rows: rows.jagged_batch(2),
        lambda rows: rows.batch_by_size(2, size="x"),
        lambda rows: rows.bucket_batch_by_length("x", [5], [2, 2]),
    ],
)
def test_a_null_integer_is_a_bad_sample(table, batched, is_stream):
    rows = table(n=[0, None, 2, 3, 4, 5], x=[[1], [1], [1], [None], [1], [1]])
    batches = batched(rows.filter(lambda n, x: True) if is_stream else rows)
    with pytest.raises(ValueError, match=r"(?s)'n' at row 1: it is null.*record 1 of"):
        list(batches)
    ml.config.set_error_samples_limit(share=0.5)
    ml.config.set_error_samples_mode(ErrorSamplesMode.SKIP)
    assert sorted(np.concatenate([n for n, _ in batches])) == [0, 2, 4, 5]
    assert sorted(bad.index for bad in batches.bad_samples()) == [1, 3]
    ml.config.set_error_samples_mode(ErrorSamplesMode.REPLACE)
    given = np.concatenate([n for n, _ in batches]).tolist()
    assert len(given) == 6 and set(given) == {0, 2, 4, 5}


def test_a_sound_decodes_from_a_struct_and_a_null_one_is_named(table):
    soundfile.write(file := io.BytesIO(), np.zeros(80), 8000, format="WAV")
    rows = table(audio=[{"bytes": file.getvalue(), "path": None}, None])
    sounds = iter(rows.map(audio.Decode(), "audio"))
    assert next(sounds)[0].shape == (80,)
    with pytest.raises(ValueError, match=r"(?s)null or absent.*record 1 of"):
        next(sounds)


def test_unbatch_drops_no_item_of_a_dict():
    rows = ml.NumpySlicesDataset({"x": [0]}).map(lambda _: {"a": [1], "b": [2, 3]})
    with pytest.raises(ValueError, match=r"'x' is a dict whose values have 1 item.* and 2 item"):
        list(rows.unbatch())
