"""Names that MindSpore's tutorials use."""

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
