"""WebDataset shards as they are really packed."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

import mploader as ml


def pack(path, members, mode="w", **more):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            (info := tarfile.TarInfo(name)).size = len(data)
            info.pax_headers = more
            archive.addfile(info, io.BytesIO(data))
    return path


def table(dataset):
    rows = list(dataset.create_dict_iterator(1))
    return {name: [row[name].tolist() for row in rows] for name in rows[0]}


@pytest.mark.parametrize("kind", ["gz", "xz", "bz2"])
def test_compressed_shards_and_braces(tmp_path, kind):
    for number, name in enumerate(["a-08", "a-09", "b-08", "b-09", "c-08"]):
        pack(tmp_path / f"{name}.tar", {"0.cls": b"%d" % number}, f"w:{kind}")
    dataset = ml.WebDataset(tmp_path / "{a,b}-{08..09}.tar", shuffle=False)
    assert table(dataset) == {"label": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        (["intro", "take 2.5 (final)", "outro"], "en.txt"),
        (["v1.5", "v2.5", "a", "b", "c"], "txt"),
        (["take 2", "take 2.5", "take 3"], "en.txt"),
        (["img.001", "img.002"], "txt"),
        (["a_jpg.rf.1f", "b_jpg.rf.e0", "b_jpg.rf.77"], "txt"),
        (["alone"], "en.txt"),
    ],
)
def test_dots_in_names(tmp_path, keys, text):
    members = {f"{key}.{e}": b"%d" % n for n, key in enumerate(keys) for e in ("cls", text)}
    found = table(ml.WebDataset(pack(tmp_path / "a.tar", members), shuffle=False))
    assert found == {"label": [*range(len(keys))], text: [*map(str, range(len(keys)))]}


def test_members_apart_metadata_and_keys_that_come_again(tmp_path):
    names = ["0.txt", "1.txt", "__meta__/0.json", "__index__", "1.cls", "0.cls", "2.txt", "2.cls"]
    members = [(name, b"%d" % n) for n, name in enumerate([*names, "0.cls", "0.txt"])]
    found = table(ml.WebDataset(pack(tmp_path / "a.tar", members), shuffle=False))
    assert found == {"label": [5, 4, 7, 8], "txt": ["0", "1", "6", "9"]}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_member_that_a_sample_lacks_is_none(tmp_path, workers):
    Image.fromarray(pixels := np.full((1, 2, 3), 9, np.uint8)).save(png := io.BytesIO(), "png")
    members = {"0.jpg": png.getvalue(), "0.png": png.getvalue(), "0.cls": b"4"}
    path = pack(tmp_path / "a.tar", members | {"1.jpg": png.getvalue(), "1.json": b"{}"})
    dataset = ml.WebDataset(path, None, None, workers, shuffle=False, decode=True)
    assert table(dataset) == {
        "image": [pixels.tolist()] * 2,
        "label": [4, None],
        "json": [None, "{}"],
        "png": [pixels.tolist(), None],
    }
    assert dataset.num_classes() == 5


@pytest.mark.parametrize("chosen", [None, ["label", "txt"]])
def test_an_incomplete_sample_follows_the_loaders_on_error(tmp_path, chosen):
    members = {f"{n:02}.{e}": b"%d" % n for n in range(20) for e in ("cls", "txt")}
    del members["02.txt"]
    path = pack(tmp_path / "a.tar", members | {"03.json": b"{}"})
    dataset = ml.WebDataset(path, chosen, shuffle=False).project("label")
    loader = ml.DataLoader(dataset, on_error="skip")
    assert [int(label) for (label,) in loader] == [n for n in range(20) if n != 2]
    if chosen:
        with pytest.raises(ValueError, match=r"sample '02' of .*0 members that end in txt"):
            list(dataset)


def test_an_old_sparse_member_is_refused(tmp_path):
    headers = {"GNU.sparse.size": "4608", "GNU.sparse.map": "4096,512"}
    with pytest.raises(ValueError, match="sparse"):
        ml.WebDataset(pack(tmp_path / "a.tar", {"a.bin": bytes(512)}, **headers))
