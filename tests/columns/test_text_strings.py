import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mploader as ml
from mploader.columns import columns
from mploader.columns.strings import Strings, packed_text


def packed(rows):
    return Strings.of([text for row in rows for text in row], np.array([[len(r)] for r in rows]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.text(max_size=5), max_size=4), min_size=1, max_size=6), st.data())
def test_a_row_is_the_same_array_whatever_block_it_is_in(rows, data):
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=5))
    alone = [packed([row]).rows()[0] for row in rows]
    assert [row.tolist() for row in alone] == rows
    crowd = columns.concat([packed(rows).take(np.array(chosen)), packed([["filler"] * 100])])
    for row, index in zip(
        pickle.loads(pickle.dumps(crowd.materialize())).rows(), chosen, strict=False
    ):
        np.testing.assert_array_equal(row, alone[index], strict=True)


def test_a_few_rows_do_not_carry_their_whole_block():
    block = Strings.of(["x" * 1000] * 1000)
    assert block.take(slice(5, 7)).materialize().nbytes < 3000


@pytest.mark.parametrize("form", ["file", "list", "python", "tokens"])
def test_one_long_line_does_not_multiply_its_batch(tmp_path, form):
    lines = ["short"] * 255 + ["é" * 200_000] + ["short"] * 256
    (path := tmp_path / "a.txt").write_text("\n".join(lines), "utf-8")
    dataset = ml.TextFileDataset(path, shuffle=False, num_parallel_workers=2)
    if form == "list":
        dataset = ml.NumpySlicesDataset({"text": lines}, shuffle=False)
    elif form != "file":
        dataset = dataset.map((lambda s: s) if form == "python" else ml.text.WhitespaceTokenizer())
    (long,), (short,) = dataset.padded_batch(256)
    assert long.dtype == np.dtypes.StringDType()
    assert short.dtype == "U5"
    assert long.ravel().tolist() + short.ravel().tolist() == lines


@pytest.mark.parametrize("rare", ["", "é", "a\0b"])
@pytest.mark.parametrize("shape", [(600,), (200, 3)])
def test_an_array_of_text_is_batched_to_the_width_of_each_batch(rare, shape):
    texts = np.array(["ab " * (n % 5) + "c" * (n // 100) for n in range(599)] + [rare])
    for array in (texts.reshape(shape), texts.reshape(shape)[::-1], texts.astype(">U30")):
        batches = [batch for (batch,) in ml.NumpySlicesDataset(array, shuffle=False).batch(70)]
        for number, batch in enumerate(batches):
            expected = np.array(array[70 * number :][:70].tolist())
            np.testing.assert_array_equal(batch, expected, strict=True)
        assert sum(map(len, batches)) == len(array)


def test_tokens_are_padded_cut_and_bucketed():
    tokens = ml.NumpySlicesDataset({"t": ["a bb cccc", "d", "e f"]}, shuffle=False)
    tokens = tokens.map(ml.text.WhitespaceTokenizer())
    (batch,), (last,) = tokens.padded_batch(2, pad_info={"t": ([2], "<p>")})
    np.testing.assert_array_equal(batch, np.array([["a", "bb"], ["d", "<p>"]]), strict=True)
    np.testing.assert_array_equal(last, np.array([["e", "f"]]), strict=True)
    buckets = [b.tolist() for (b,) in tokens.bucket_batch_by_length("t", [2], [1, 2])]
    assert buckets == [[["d"]], [["a", "bb", "cccc"], ["e", "f", ""]]]
    with pytest.raises(ValueError, match="cannot stack column 't'"):
        list(tokens.batch(2))


def test_lists_of_tokens_from_python_travel_packed_unless_that_would_change_them():
    rows = [np.array(["a" * (n % 7), "é"][: 1 + n % 2]) for n in range(100)]
    column = packed_text(rows)
    assert isinstance(column, Strings)
    for row, wanted in zip(column.rows(), rows, strict=True):
        np.testing.assert_array_equal(row, wanted, strict=True)
    roomy = [row.astype("U20") for row in rows]
    assert packed_text(roomy) is roomy
