"""A pipeline that starts from a list of paths or URLs."""

import pickle

import numpy as np
import pytest
from PIL import Image

import mploader as ml
from mploader import transforms, vision


@pytest.fixture
def paths(tmp_path):
    (folder := tmp_path / "photos/cat").mkdir(parents=True)
    for number in range(6):
        pixels = np.random.default_rng(number).integers(256, size=(30, 40 + number, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg")
    return sorted(folder.iterdir())


def listed(names, *steps, workers=0, root=None):
    rows = ml.NumpySlicesDataset({"image": names}, shuffle=False, num_parallel_workers=workers)
    return rows.map([transforms.ReadFile(root), *steps], "image")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_list_of_paths_gives_the_pixels_that_pillow_does(paths, workers):
    ((images,),) = listed(paths, vision.Decode(), vision.Crop((3, 5), 20), workers=workers).batch(6)
    assert np.array_equal(images, [np.asarray(Image.open(path))[3:23, 5:25] for path in paths])


def test_names_may_be_relative_bytes_or_urls_and_survive_a_change_of_folder(paths, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    fsspec.filesystem("memory").pipe("/read-file/a.jpg", paths[3].read_bytes())
    monkeypatch.chdir(paths[0].parent)
    names = ["0.jpg", f"file://{paths[1]}", str(paths[2]), "memory://read-file/a.jpg"]
    pipelines = [
        (listed(names), paths[:4]),
        (listed([b"4.jpg"]), paths[4:5]),
        (listed(np.array(["cat/5.jpg"]), root=".."), paths[5:]),
        (listed(["a.jpg"], root="memory://read-file"), paths[3:4]),
    ]
    monkeypatch.chdir("/")
    for rows, expected in pipelines:
        assert [data.tobytes() for (data,) in rows] == [path.read_bytes() for path in expected]
    read = pickle.loads(pickle.dumps(transforms.ReadFile()))
    assert read(paths[0]).tobytes() == paths[0].read_bytes()


@pytest.mark.parametrize("fault", ["missing", "empty", "text", "cut"])
def test_a_bad_file_is_named_with_its_row_and_can_be_skipped(paths, fault, caplog):
    whole = paths[4].read_bytes()
    paths[4].write_bytes({"text": b"<html>", "cut": whole[:-200]}.get(fault, b""))
    if fault == "missing":
        paths[4].unlink()
    steps = vision.Decode(), vision.Resize((8, 8))
    with pytest.raises((OSError, ValueError), match=r"(?s)cat/4\.jpg.*row 4 ") as raised:
        list(listed(paths, *steps).batch(2))
    assert str(raised.value).count("4.jpg") == 1
    ml.config.set_error_samples_mode("skip")
    assert len(list(listed(paths, *steps))) == 5
    assert "4.jpg" in caplog.text


def test_a_column_that_is_dropped_is_never_read_and_numbers_are_refused():
    rows = ml.NumpySlicesDataset({"image": ["/no/such/file"], "label": [7]})
    assert list(rows.map(transforms.ReadFile(), "image").project("label")) == [[7]]
    with pytest.raises(TypeError, match="takes a path or a URL, not int64"):
        list(rows.map(transforms.ReadFile(), "label"))
