import numpy as np
import pytest
from conftest import workers_alive

import mploader as ml


def pairs(count=6, **options):
    return ml.NumpySlicesDataset(
        {"a": range(count), "b": [[n, -n] for n in range(count)]}, **{"shuffle": False} | options
    )


def test_an_iterator_gives_its_epochs_and_goes_on_after_break():
    iterator = pairs().create_tuple_iterator(["b", "a"], num_epochs=2)
    for b, a in iterator:
        if a == 2:
            assert b.tolist() == [2, -2]
            break
    assert [[int(a) for _, a in iterator] for _ in range(2)] == [[3, 4, 5], [0, 1, 2, 3, 4, 5]]
    with pytest.raises(RuntimeError, match="has given its 2 epoch"):
        list(iterator)


def test_a_plain_iterator_stays_exhausted():
    iterator = iter(pairs(2))
    assert [len(list(iterator)), len(list(iterator)), next(iterator, None)] == [2, 0, None]


def test_leaving_the_with_block_stops_the_workers():
    dataset = pairs(num_parallel_workers=2)
    with dataset.create_dict_iterator() as iterator:
        row = next(iterator)
        assert len(workers_alive()) == 2
    assert not workers_alive()
    assert row["b"].tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="was stopped"):
        iter(iterator)


def test_tensors_widen_what_torch_cannot_compute_with():
    torch = pytest.importorskip("torch")
    data = {
        dtype: np.array([1, 2], dtype) for dtype in ("uint8", "uint16", "uint32", "float32", "str")
    }
    (*numbers, text), *_ = (
        ml.NumpySlicesDataset(data, shuffle=False)
        .batch(2)
        .create_tuple_iterator(output_numpy=False)
    )
    assert [value.dtype for value in numbers] == [
        torch.uint8,
        torch.int64,
        torch.int64,
        torch.float32,
    ]
    assert [value.tolist() for value in [*numbers, text]] == [[1, 2]] * 4 + [["1", "2"]]


def test_getters_answer_and_change_no_later_output():
    def build():
        ml.config.set_seed(4)
        noisy = pairs(20, shuffle=True).map(lambda b: b + np.random.rand(), "b")
        return noisy.filter(lambda a: a % 4 > 0, "a").batch(4).repeat(2)

    asked = build()
    assert (asked.get_dataset_size(), len(asked), asked.get_col_names()) == (8, 8, ["a", "b"])
    assert (asked.output_shapes(), asked.output_types()) == ([[4], [4, 2]], [np.int64, np.float64])
    assert asked.output_shapes(estimate=True) == [[None], [None, 2]]
    assert (asked.get_batch_size(), asked.get_repeat_count()) == (4, 2)
    assert (asked.num_classes(), asked.get_class_indexing()) == (None, {})
    output = [b.tolist() for _, b in asked]
    assert output == [b.tolist() for _, b in build()]


def test_an_endless_repeat_has_the_size_of_one_pass():
    assert [
        len(pairs().repeat()),
        len(pairs().repeat().batch(4)),
        len(pairs().repeat().take(9)),
    ] == [6, 2, 9]


def test_a_pipeline_prints_as_a_tree():
    dataset = ml.zip((pairs().map(abs, "a"), ml.NumpySlicesDataset(np.zeros((6, 2))))).batch(2)
    lines = str(dataset).splitlines()
    assert [line.partition("(")[0] for line in lines] == [
        "Batch",
        "`- Zip",
        "   |- Map",
        "   |  `- NumpySlicesDataset",
        "   `- NumpySlicesDataset",
    ]
    assert lines[2].endswith("Map(operations=abs, input_columns='a')")
