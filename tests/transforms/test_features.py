"""The transforms for click logs, beside the same arithmetic in plain Python."""

import math

import numpy as np
import pytest

import mploader as ml
from mploader import text, transforms

MASK = 2**64 - 1


def splitmix(state):
    bits = state + 0x9E3779B97F4A7C15 & MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return bits ^ bits >> 31


def test_a_raw_criteo_file_becomes_dense_and_hashed_batches(tmp_path):
    rng = np.random.default_rng(0)
    counts = [[str(n) if n % 5 else "" for n in row] for row in rng.integers(-3, 999, (90, 2))]
    ids = [[f"{n:08x}" if n % 5 else "" for n in row] for row in rng.integers(0, 2**32, (90, 3))]
    lines = ["\t".join(["1", *a, *b]) for a, b in zip(counts, ids, strict=True)]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    defaults, sizes = dict.fromkeys(["label", "i", "j"], 0), [10, 1000, 2**40]
    rows = ml.CSVDataset(
        tmp_path / "train.txt", "\t", defaults, [*defaults, *"abc"], shuffle=False, fill_empty=True
    )
    rows = rows.map([transforms.Stack(), transforms.Log1p(minimum=0)], ["i", "j"], "dense")
    steps = [transforms.Stack(), text.ParseHex(), transforms.HashBuckets(sizes, seed=4)]
    batches = ml.deserialize(ml.serialize(rows.map(steps, [*"abc"], "sparse").batch(90)))
    ((sparse, dense, _),) = batches
    assert (sparse.dtype, dense.dtype) == (np.int64, np.float32)
    assert sparse.tolist() == [
        [splitmix(int(cell or "0", 16) + 4) % size for cell, size in zip(row, sizes, strict=True)]
        for row in ids
    ]
    logs = [[math.log1p(max(int(cell or 0), 0)) for cell in row] for row in counts]
    np.testing.assert_allclose(dense, logs, 1e-6)


def test_lists_and_text_are_hashed_item_by_item():
    assert splitmix(0) == 0xE220A8397B1DCDAF
    hashed = transforms.HashBuckets(2**62)
    assert hashed(["a", "foobar"]).tolist() == [
        splitmix(fnv) % 2**62 for fnv in (0xAF63DC4C8601EC8C, 0x85944171F73967E8)
    ]
    lists = [[-1, 2], [], [2**63 - 1]]
    rows = ml.GeneratorDataset(lambda: map(np.array, lists), "ids")
    expected = [[splitmix(n) % 2**62 for n in ids] for ids in lists]
    assert [ids.tolist() for (ids,) in rows.map(hashed)] == expected
    assert transforms.HashBuckets(7, "modulo")([-1, 9]).tolist() == [6, 2]


def test_values_that_would_be_wrong_are_refused():
    assert text.ParseHex("uint64")(["0xFFFFFFFFFFFFFFFF", "0"]).tolist() == [MASK, 0]
    for transform, value, message in [
        (text.ParseHex(), "12g4", "'12g4' is no hexadecimal int64"),
        (text.ParseHex(), "0x", "no hexadecimal"),
        (text.ParseHex("uint64"), "1" + "0" * 16, "no hexadecimal"),
        (text.ParseHex("int32"), "80000000", "no hexadecimal int32"),
        (transforms.Log1p(), [3, -1], "cannot take -1"),
        (transforms.HashBuckets([2, 3]), [1, 2, 3, 4], "each row needs as many"),
        (transforms.HashBuckets(2), 1.5, "takes integers or text"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            transform(value)
    with pytest.raises(ValueError, match="one shape"):
        transforms.Stack()([1, 2], 3)
    with pytest.raises(TypeError, match="text"):
        transforms.Stack()("a", 3)


def test_empty_cells_get_their_columns_defaults(tmp_path):
    (tmp_path / "t.csv").write_text("i,f,u,s\n,,,\n1,2.5,3,a\n4,,,b\n")
    defaults = {"i": -7, "f": 0.1, "u": np.uint64(MASK)}
    rows = ml.CSVDataset(
        tmp_path / "t.csv", ",", defaults, shuffle=False, fill_empty=True, keep_empty_rows=True
    )
    tenth = float(np.float32(0.1))
    expected = [[-7, 1, 4], [tenth, 2.5, tenth], [MASK, 3, MASK], ["", "a", "b"]]
    assert [column.tolist() for column in next(iter(rows.batch(3)))] == expected
