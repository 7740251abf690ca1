"""Control characters in a file's name never reach the terminal."""

import traceback

import pytest
from PIL import Image

import mploader as ml

NAME, SHOWN = "x\x1b[2J\x9b\r\u202e", r"x\x1b[2J\x9b\r\u202e"


def assert_is_safe(text):
    assert SHOWN in text and not set(text) & set("\x1b\x9b\r\u202e")


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "cat").mkdir()
    for number in range(20):
        Image.new("RGB", (4, 4)).save(tmp_path / f"cat/{number}.png")
    (tmp_path / f"cat/{NAME}.png").write_bytes(b"junk")
    return tmp_path


def test_a_bad_sample_is_logged_safely_and_listed_exactly(photos, caplog):
    ml.config.set_error_samples_mode("skip")
    rows = ml.ImageFolderDataset(photos, decode=True)
    assert len(list(rows)) == 20
    assert_is_safe("".join(caplog.messages))
    (bad,) = rows.bad_samples()
    assert bad.file == str(photos / f"cat/{NAME}.png")
    assert_is_safe(str(bad))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_its_notes_and_its_causes_are_safe(photos, workers):
    with pytest.raises(ValueError) as caught:
        list(ml.ImageFolderDataset(photos, decode=True, num_parallel_workers=workers))
    assert_is_safe("".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_key_that_was_not_found_stays_as_it_was(workers):
    rows = ml.NumpySlicesDataset([1], num_parallel_workers=workers).map(lambda _: {}[NAME])
    with pytest.raises(KeyError) as caught:
        list(rows)
    assert caught.value.args == (NAME,)


@pytest.mark.parametrize("source", [ml.JsonlDataset, ml.ParquetDataset, ml.TFRecordDataset])
def test_an_error_while_a_dataset_is_built_is_safe(tmp_path, source):
    (tmp_path / NAME).write_bytes(b"junk" * 9)
    with pytest.raises(ValueError) as caught:
        source(str(tmp_path / "*"))
    assert_is_safe("".join(traceback.format_exception(caught.value)))
