"""Names that MindSpore's tutorials use."""

import os

import numpy as np
import pytest

import mploader as ml
from mploader import text


@pytest.mark.parametrize("workers", [0, 2])
def test_python_tokenizer_is_given_a_string(workers):
    lines = ml.GeneratorDataset(["Welcome to Beijing", "", "é a"], "text", shuffle=False)
    rows = lines.map([text.PythonTokenizer(str.split), np.flip], num_parallel_workers=workers)
    assert [row.tolist() for (row,) in rows] == [["Beijing", "to", "Welcome"], [], ["a", "é"]]
    loaded = ml.deserialize(
        ml.serialize(ml.NumpySlicesDataset(["a b"]).map(text.PythonTokenizer(str.split))),
        functions={"split": str.split},
    )
    assert [row.tolist() for (row,) in loaded] == [["a", "b"]]


def test_text_and_bytes_convert():
    words = np.array([["é", "ab"]])
    assert text.to_bytes(words).tolist() == [[b"\xc3\xa9", b"ab"]]
    assert text.to_str(text.to_bytes(words, "cp1252"), "cp1252").tolist() == words.tolist()
    assert text.to_str(words) is words
    assert text.PythonTokenizer(list)(np.array("éa".encode())).tolist() == ["é", "a"]


def test_fake_images_follow_their_seed_alone():
    def rows(seed, workers):
        source = ml.FakeImageDataset(200, (4, 5, 3), 7, seed, None, workers, shuffle=False)
        assert source.num_classes() == 7
        return next(iter(source.batch(200)))

    images, labels = rows(0, 0)
    assert (images.shape, images.dtype, labels.dtype) == ((200, 4, 5, 3), np.uint8, np.uint32)
    assert set(labels.tolist()) == set(range(7))
    assert np.array_equal(images, rows(0, 2)[0]) and not np.array_equal(images, rows(1, 0)[0])


def test_the_inner_modules_of_mindspore_can_be_named():
    from mploader.vision.utils import Inter

    assert Inter is ml.vision.Inter
    assert ml.transforms.transforms.TypeCast is ml.transforms.TypeCast


def test_a_mindspore_dtype_is_taken_by_its_name():
    namespace = {"__module__": "mindspore._c_expression.typing", "__str__": lambda _: "Float16"}
    float16 = type("Float", (type("Type", (), namespace),), {})()
    assert ml.transforms.TypeCast(float16)(np.ones(2)).dtype == np.float16


def numbers(rows):
    return [int(row[0]) for row in rows]


def counting(start, stop):
    return ml.GeneratorDataset(lambda: iter(range(start, stop)), "n")


def test_a_source_is_indexed_in_the_order_of_its_next_loop():
    rows = ml.NumpySlicesDataset({"n": np.arange(9)})
    assert numbers(rows[n] for n in [*range(9), -1]) == [*(order := numbers(rows)), order[-1]]
    with pytest.raises(IndexError, match="no row 9"):
        rows[9]
    with pytest.raises(TypeError, match="only be iterated"):
        counting(0, 3)[0]
    wrapped = ml.GeneratorDataset(rows, "n", shuffle=False)
    assert numbers(wrapped) != numbers(wrapped)


@pytest.mark.parametrize("kind", ["mindrecord", "tfrecord"])
def test_the_shuffle_modes_keep_what_they_say(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(ml.samplers, "PARTIAL_ROWS", 30)
    paths = ml.NumpySlicesDataset({"n": np.arange(60)}, shuffle=False).save(tmp_path / "a", 3, kind)
    source = ml.MindDataset if kind == "mindrecord" else ml.TFRecordDataset
    for mode, stretch in [("INFILE", 20), ("PARTIAL", 30), ("ADAPTIVE", 60)]:
        order = np.concatenate([np.ravel(n) for (n,) in source(paths, shuffle=ml.Shuffle[mode])])
        assert np.sort(order.reshape(-1, stretch)).ravel().tolist() == list(range(60))
        assert np.ptp(order[: stretch // 2]) >= stretch // 2


def test_joined_generators_take_the_samplers_that_keep_their_order():
    rows = counting(0, 4) + counting(4, 7)
    rows.use_sampler(ml.DistributedSampler(2, 1, shuffle=False))
    assert numbers(rows) == [1, 3, 5, 0]
    rows.use_sampler(ml.SequentialSampler(3, 2))
    assert numbers(rows) == [3, 4]
    rows.use_sampler(ml.RandomSampler())
    with pytest.raises(ValueError, match="RandomSampler needs rows that can be read in any order"):
        numbers(rows)


@pytest.mark.parametrize("step", [3, 10, 17])
@pytest.mark.parametrize("stream", [False, True])
def test_an_init_step_gives_the_rest_of_the_run(step, stream):
    def build():
        ml.config.set_seed(1)
        return counting(0, 10).shuffle(4) if stream else ml.NumpySlicesDataset(range(10))

    whole, rest = build(), build()
    rest.set_init_step(step)
    run = [n for _ in range(3) for n in numbers(whole)]
    assert [n for _ in range(step // 10, 3) for n in numbers(rest)] == run[step:]


def test_a_sampler_may_have_only_a_length_and_items():
    class Order:
        def __getitem__(self, index):
            return 2 - index

        def __len__(self):
            return 3

    assert numbers(ml.NumpySlicesDataset([5, 6, 7], sampler=Order())) == [7, 6, 5]


def test_without_shared_memory_no_worker_starts():
    ml.config.set_enable_shared_mem(False)
    rows = ml.NumpySlicesDataset(range(4)).map(lambda _: os.getpid(), num_parallel_workers=2)
    assert set(numbers(rows)) == {os.getpid()}


def test_mindrecord_stores_a_slash_as_an_underscore(tmp_path):
    ml.NumpySlicesDataset({"image/label": [4]}).save(tmp_path / "a.mindrecord")
    assert ml.MindDataset(tmp_path / "a.mindrecord").get_col_names() == ["image_label"]
    with pytest.raises(ValueError, match="two columns as 'a_b'"):
        ml.NumpySlicesDataset({"a/b": [4], "a_b": [5]}).save(tmp_path / "b.mindrecord")


def test_smaller_names():
    assert ml.transforms.vision.Resize is ml.vision.Resize
    assert ml.NumpySlicesDataset([1], num_parallel_workers=3).num_parallel_workers == 3
    typed = ml.GeneratorDataset([(1, 2.5)], ["a", "b"], column_types=[None, "int32"])
    with pytest.raises(TypeError, match="'b' is declared int32"):
        list(typed)
