"""TFRecord features that are optional, are lists of strings, or are lists of steps."""

import gzip
import io

import numpy as np
import pytest
from PIL import Image
from record_files import delimited, entry, example, feature, framed, write_tfrecord

import mploader as ml
from mploader import vision


def table(dataset):
    rows = list(dataset.create_dict_iterator(1))
    return {name: [row[name].tolist() for row in rows] for name in rows[0]}


def sequence_example(context, lists):
    steps = {k: b"".join(delimited(1, feature(step)) for step in v) for k, v in lists.items()}
    return framed(example(context) + delimited(2, b"".join(map(entry, steps, steps.values()))))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_no_feature_of_any_record_is_dropped(tmp_path, pack):
    write_tfrecord(tmp_path / "a", [{"id": np.array([0]), "tags": [b"one"]}] * 200, pack)
    last = {"late": np.array([0.5]), "tags": [b"a", b"", b"bc\0"]}
    write_tfrecord(tmp_path / "b", [{"id": np.array([1])}, last], pack)
    found = table(ml.TFRecordDataset(tmp_path / "*", shuffle=False))
    assert {name: values[-3:] for name, values in found.items()} == {
        "id": [[0], [1], []],
        "late": [[], [], [0.5]],
        "tags": [[b"one"], [], [b"a", b"", b"bc\0"]],
    }


def test_a_schema_lets_only_a_feature_of_any_length_be_absent(tmp_path):
    path = write_tfrecord(tmp_path / "a", [{"id": np.array([1])}, {"n": np.array([2])}])

    def read(name, shape):
        (schema := ml.Schema()).add_column(name, "int32", shape)
        return table(ml.TFRecordDataset(path, schema, shuffle=False))[name]

    assert read("n", [-1]) == [[], [2]]
    for name, shape in (("n", [1]), ("misspelt", [-1])):
        with pytest.raises(ValueError, match=f"has no feature '{name}'"):
            read(name, shape)


@pytest.mark.parametrize("workers", [0, 2])
def test_feature_lists_keep_their_steps(tmp_path, workers):
    first = {
        "n": [np.array([300, -1]), np.array([2, 3])],
        "audio": [[b"ab"], [b"c"]],
        "scores": [np.array([0.5]), np.array([1.5, 2.5])],
        "words": [[b"a", b"b"], []],
    }
    records = sequence_example({"n": np.array([7])}, first), sequence_example({}, {"audio": []})
    (path := tmp_path / "a").write_bytes(b"".join(records))
    dataset = ml.TFRecordDataset(path, shuffle=False, num_parallel_workers=workers)
    assert table(dataset) == {
        "audio": [[b"ab", b"c"], []],
        "feature_lists/n": [[[300, -1], [2, 3]], []],
        "n": [[7], []],
        "scores": [[[0.5], [1.5, 2.5]], []],
        "words": [[[b"a", b"b"], []], []],
    }
    assert table(dataset.map(lambda steps: type(steps) is list, "scores"))["scores"][0]


def test_a_list_of_frames_is_decoded_whole(tmp_path):
    def png(pixels):
        Image.fromarray(pixels).save(stream := io.BytesIO(), "png")
        return stream.getvalue()

    frames = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    clips = [frames, frames[:1], [frames[0], frames[1, :2]]]
    path = write_tfrecord(tmp_path / "a", [{"video": list(map(png, clip))} for clip in clips])
    dataset = ml.TFRecordDataset(path, shuffle=False).map(vision.Decode(), "video")
    for (found,), clip in zip(dataset, clips, strict=True):
        for ours, theirs in zip(found, clip, strict=True):
            np.testing.assert_array_equal(ours, theirs)
    (cropped,) = next(iter(dataset.take(1).map(vision.Crop((1, 1), (2, 2)), "video")))
    np.testing.assert_array_equal(cropped, frames[:, 1:3, 1:3], strict=True)
