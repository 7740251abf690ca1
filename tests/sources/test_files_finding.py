"""Which files a pattern, a folder or a manifest stands for."""

import json
import os
import tempfile
from pathlib import Path

import fsspec
import pytest

import mploader as ml


def lines(patterns):
    return "".join(str(line) for (line,) in ml.TextFileDataset(patterns, shuffle=False))


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["d/*.txt", "d/a*"], "ab"),
        (["d/b.txt", "d/*"], "ab"),
        (["d/*", "d/b.txt"], "ab"),
        (["**/**/*.txt"], "ab"),
        (["d/*", "d/../d/?.txt"], "ab"),
        (["d/a.txt", "d/*", "d/./a.txt"], "aab"),
        (["d/*", "d/*"], "aabb"),
    ],
)
def test_a_file_comes_twice_only_if_it_is_asked_for_twice(tmp_path, remote, patterns, expected):
    if remote and any("/." in pattern for pattern in patterns):
        patterns = [os.path.normpath(pattern) for pattern in patterns]  # keys have no dots
    root = f"memory://{tmp_path.name}" if remote else str(tmp_path)
    for name in "ab":
        with fsspec.open(f"{root}/d/{name}.txt", "w") as file:
            file.write(name)
    assert lines([f"{root}/{pattern}" for pattern in patterns]) == expected


def test_overlapping_patterns_of_mindrecord_keep_their_order(tmp_path):
    for number in range(3):
        ml.NumpySlicesDataset({"n": [number]}).save(tmp_path / f"{number}.mindrecord")
    patterns = [tmp_path / "2.mindrecord", f"{tmp_path}/*.mindrecord"]
    assert [n for (n,) in ml.MindDataset(patterns, shuffle=False)] == [2, 0, 1]


def test_a_folder_that_cannot_be_read_is_not_passed_over(run_script):
    source = """
        import os, sys, pytest, mploader as ml
        from mploader import criteo

        root, text = sys.argv[1], ml.TextFileDataset
        if os.geteuid() == 0:  # who may read anything
            os.setuid(54321)
        for pattern in ("*/*.tfrecord", "*/train.tfrecord", "**/*.tfrecord", "**"):
            with pytest.raises(PermissionError, match="closed/? cannot be read"):
                text(f"{root}/{pattern}")
        with pytest.raises(PermissionError, match="closed cannot be read"):
            criteo.create_dataset(root)
    """
    with tempfile.TemporaryDirectory() as name:
        (root := Path(name)).chmod(0o755)
        for inner, mode in {"open": 0o755, "closed": 0, "lost+found": 0}.items():
            (root / inner).mkdir()
            (root / inner / "train.tfrecord").write_text("line")
            (root / inner).chmod(mode)
        run_script(source, root)


def test_a_manifest_never_takes_the_images_of_another_folder(tmp_path, monkeypatch):
    for place in ("train", "test"):
        (tmp_path / place).mkdir()
        for number in range(12):
            (tmp_path / place / f"{number}.jpg").write_text(place)
    listed = [json.dumps({"source": f"{number}.jpg"}) for number in range(12)]
    (manifest := tmp_path / "test/list").write_text("\n".join(listed))

    def read():
        return {image.tobytes() for image, _ in ml.ManifestDataset(manifest)}

    monkeypatch.chdir(tmp_path / "train")
    with pytest.raises(ValueError, match=r"could be .*test/0\.jpg or .*train/0\.jpg"):
        read()
    os.unlink("11.jpg")
    assert read() == {b"test"}
    monkeypatch.chdir(tmp_path / "test")
    assert read() == {b"test"}
    manifest = manifest.rename(tmp_path / "list")
    assert read() == {b"test"}


def test_coco_categories_that_share_a_name_stay_apart(tmp_path):
    names = {1: "crane", 2: "dog", 7: "crane", 8: "crane (7)"}
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [],
        "categories": [{"id": number, "name": name} for number, name in names.items()],
    }
    (tmp_path / "a.json").write_text(json.dumps(content))
    dataset = ml.CocoDataset(tmp_path, tmp_path / "a.json")
    expected = {"crane (1)": [1], "dog": [2], "crane (7) (7)": [7], "crane (7)": [8]}
    assert (dataset.get_class_indexing(), dataset.num_classes()) == (expected, 4)
