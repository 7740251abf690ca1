import gzip
import io
import json
import os
import struct
import tarfile

import numpy as np
import pytest
from contract import assert_same_rows, check_source
from PIL import Image

import mploader as ml
from mploader.formats import tar
from mploader.storage.file import File

U32, F32 = np.uint32, np.float32


def picture(path, seed=0):
    """Writes a lossless image, whatever its name says, and returns the file's bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype="u1")
    Image.fromarray(pixels).save(path, "PNG")
    return np.fromfile(path, np.uint8)


def pixels_of(data):
    return np.array(Image.open(io.BytesIO(data)))


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def column(values, dtype=U32):
    return np.array(values, dtype).reshape(-1, 1)


# MNIST


def idx(path, array):
    data = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def mnist(root, prefix, count, suffix=""):
    rng = np.random.default_rng(count)
    images, labels = rng.integers(256, size=(count, 28, 28), dtype="u1"), np.arange(count) % 3
    idx(root / f"{prefix}-images-idx3-ubyte{suffix}", images)
    idx(root / f"{prefix}-labels-idx1-ubyte{suffix}", labels.astype("u1"))
    return list(zip(images[..., None], labels.astype(U32), strict=True))


def test_mnist_plain_and_gzipped(tmp_path):
    rows = mnist(tmp_path, "t10k", 3, ".gz") + mnist(tmp_path, "train", 5)
    check_source(ml.MnistDataset(tmp_path, shuffle=False), rows)
    balanced = ml.MnistDataset(tmp_path, "train", sampler=ml.PKSampler(2))
    assert [label for _, label in balanced] == [0, 0, 1, 1, 2, 2]
    assert ml.FashionMnistDataset.from_path(tmp_path) is None


def test_fashion_mnist_as_torchvision_downloads_it(tmp_path):
    mnist(tmp_path / "FashionMNIST/raw", "train", 5, ".gz")
    data = ml.FashionMnistDataset.from_path(tmp_path)
    assert (len(data), data.num_classes(), data.get_class_indexing()["Bag"]) == (5, 10, 8)


@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        ("", lambda data: data[:-1], "cut short"),
        ("", lambda data: b"<html>", "not an IDX file"),
        (".gz", lambda data: data[:-20], "cut short"),
        (".gz", lambda data: gzip.compress(b"\0\0\x08\x03" + b"\xff" * 12), "cut short"),
    ],
)
def test_mnist_damaged(tmp_path, suffix, spoil, message):
    mnist(tmp_path, "train", 5, suffix)
    path = tmp_path / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"train-images.*{message}"):
        ml.MnistDataset(tmp_path)


# ImageFolder


@pytest.fixture
def tree(tmp_path):
    names = ["cat/1.JPG", "cat/2.png", "cat/bare", "cat/more/0.png", "犬/a.jpeg"]
    files = [picture(tmp_path / name, seed) for seed, name in enumerate(names)]
    (tmp_path / "empty").mkdir()
    for stray in [".ipynb_checkpoints/1.png", "__MACOSX/cat/1.png", "cat/._1.JPG", "cat/.x/1.png"]:
        picture(tmp_path / stray)
    for stray in [".DS_Store", "cat/Thumbs.db", "cat/notes.txt", "cat/README"]:
        write(tmp_path / stray, "stray")
    (tmp_path / "cat/more/loop").symlink_to(tmp_path / "cat")
    return list(zip(files, np.array([0, 0, 0, 0, 2], np.int32), strict=True))


def test_image_folder(tmp_path, tree):
    data = ml.ImageFolderDataset(tmp_path, shuffle=False)
    check_source(data, tree)
    assert (data.num_classes(), data.get_class_indexing()) == (3, {"cat": 0, "empty": 1, "犬": 2})
    decoded = ml.ImageFolderDataset(tmp_path, shuffle=False, decode=True)
    assert_same_rows(list(decoded), [(pixels_of(file), label) for file, label in tree])


def test_image_folder_options(tmp_path, tree):
    def labels(**options):
        return [int(label) for _, label in ml.ImageFolderDataset(tmp_path, **options)]

    assert labels(shuffle=False, extensions=["JPEG", ".jpg"]) == [0, 2]
    assert labels(class_indexing={"犬": 7, "absent": 8}) == [7]
    assert labels(sampler=ml.PKSampler(2), decode=True) == [0, 0, 2, 2]
    decrypted = ml.ImageFolderDataset(tmp_path, decrypt=lambda path: os.fsencode(path)[-3:])
    assert b"JPG" in [bytes(image) for image, _ in decrypted]
    with pytest.raises(ValueError, match="'Cat', which is 'cat'"):
        labels(class_indexing={"Cat": 0, "犬": 1})
    with pytest.raises(FileNotFoundError, match=r"no \.npy files"):
        labels(extensions=[".npy"])


def test_a_folder_of_splits_is_not_a_folder_of_classes(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.png", "val/cat/1.png"):
        picture(tmp_path / name)
    with pytest.raises(ValueError, match="holds the splits"):
        ml.ImageFolderDataset(tmp_path)
    assert ml.ImageFolderDataset.from_path(tmp_path).get_class_indexing() == {"cat": 0, "dog": 1}


@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\nnonsense"])
def test_a_bad_image_is_named(tmp_path, tree, content):
    (tmp_path / "cat/2.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"cat/2\.png"):
        list(ml.ImageFolderDataset(tmp_path, decode=True).batch(2))


# Manifest

RECORDS = [
    {"source": f"pics/{n}.png", "usage": usage, "annotation": [{"name": c} for c in classes]}
    for n, (usage, classes) in enumerate(
        [("TRAIN", ["é"]), ("TRAIN", ["cat", "dog"]), ("EVAL", ["dog"]), ("TRAIN", [])]
    )
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def listed(tmp_path):
    files = [picture(tmp_path / f"pics/{n}.png", n) for n in (0, 1, 3)]
    return list(zip(files, [np.array(v, np.int32) for v in (2, [0, 1], [])], strict=True))


def test_manifest(tmp_path, listed):
    path = write(tmp_path / "all.manifest", LINES)
    check_source(ml.ManifestDataset(path, shuffle=False), listed)
    picture(tmp_path / "pics/2.png")
    assert [label for _, label in ml.ManifestDataset(path, "eval")] == [1]  # as in training
    only_dogs = ml.ManifestDataset(path, shuffle=False, class_indexing={"dog": 9})
    assert [label.tolist() for _, label in only_dogs] == [9, []]
    assert ml.ManifestDataset.from_path(path).num_classes() == 3


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LINES.replace("\n", "\r\n\r\n").rstrip(),
        LINES.replace("source", "Source ").replace("TRAIN", "train").replace("/", "\\\\"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    ],
)
def test_manifest_as_people_save_it(tmp_path, listed, text):
    path = write(tmp_path / "all.manifest", text)
    assert_same_rows(list(ml.ManifestDataset(path, shuffle=False)), listed)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("My images\n" + LINES, "utf-8", "line 1: not JSON"),
        (LINES + "\n" + LINES[:30], "utf-8", "line 6: not JSON"),
        (LINES + '{"usage": "train"}', "utf-8", "line 5: 'source'"),
        (LINES.replace("TRAIN", "training"), "utf-8", r"has \['eval', 'training'\]"),
        (LINES, "utf-16", "Give its encoding"),
    ],
)
def test_manifest_errors(tmp_path, listed, text, encoding, message):
    path = write(tmp_path / "all.manifest", text, encoding)
    with pytest.raises(ValueError, match=f"all.manifest.*{message}"):
        ml.ManifestDataset(path)
    if encoding != "utf-8":
        assert len(ml.ManifestDataset(path, encoding=encoding)) == 3


# CelebA

ATTRIBUTES = "3\nBald Smiling\n1.jpg  1 -1\nmy 2.jpg -1  1\n3.jpg -1 -1\n"


@pytest.fixture
def faces(tmp_path):
    names = ("1.jpg", "my 2.jpg", "3.jpg")
    write(tmp_path / "list_eval_partition.csv", "image_id,partition\n3.jpg,0\n1.jpg,0\nmy 2.jpg,1")
    files = [picture(tmp_path / "img_align_celeba" / name, len(name)) for name in names]
    return list(zip(files, np.array([[1, 0], [0, 1], [0, 0]], U32), strict=True))


def test_celeba(tmp_path, faces):
    write(tmp_path / "Anno/list_attr_celeba.txt", ATTRIBUTES)
    check_source(ml.CelebADataset(tmp_path, shuffle=False), faces)
    assert_same_rows(list(ml.CelebADataset(tmp_path, shuffle=False, usage="train")), faces[::2])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ATTRIBUTES.replace("\n", " \r\n\r\n"),
        'image_id,Bald,Smiling\n1.jpg,1,-1\n,,\n"my 2.jpg",-1,1\n3.jpg,-1,-1',
        "Faces of 2020;;\nFile name;Bald;Smiling\n1.jpg;1;0\nmy 2.jpg;0;1\n3.jpg;0;0\n",
    ],
)
def test_celeba_as_people_save_it(tmp_path, faces, text):
    write(tmp_path / "list_attr_celeba.txt", text)
    data = ml.CelebADataset(tmp_path, shuffle=False)
    assert_same_rows(list(data), faces)
    assert data.attribute_names == ["Bald", "Smiling"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3\n", "4\n", "says that it lists 4"),
        ("3.jpg -1 -1", "3.jpg -1", "line 5"),
        ("3.jpg -1 -1", "3.jpg -1 1 1", "line 5"),
        ("1.jpg  1 -1", "1.jpg 1 x", "line 3"),
        ("1.jpg  1 -1", "1.jpg x 1", "line 3"),
        ("1.jpg  1 -1", "1.jpg 1", "line 3"),
    ],
)
def test_celeba_errors(tmp_path, old, new, message):
    write(tmp_path / "list_attr_celeba.txt", ATTRIBUTES.replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        ml.CelebADataset(tmp_path)


# VOC


def thing(name, corners, extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name>{extra}<bndbox>{box}</bndbox></object>"


@pytest.fixture
def voc(tmp_path):
    things = {
        "a": thing("dog", (1, 2, 4, 4.5), "<difficult>1</difficult>") + thing("owl", (0, 0, 1, 1)),
        "b": "",
        "c": thing("cat", (0, 0, 1, 1)),
    }
    for stem, text in things.items():
        write(tmp_path / f"Annotations/{stem}.xml", f"\ufeff<annotation>{text}</annotation>")
    write(tmp_path / "ImageSets/Main/train.txt", "a\nb\n")
    write(tmp_path / "ImageSets/Segmentation/train.txt", "a\nb\n")
    a, b, _ = (picture(tmp_path / f"JPEGImages/{name}") for name in ("a.jpg", "b.PNG", "c.jpg"))
    boxes = np.array([[1, 2, 3, 2.5], [0, 0, 1, 1]], F32)
    return [
        (a, boxes, column([1, 2]), column([1, 0]), column([0, 0])),
        (b, boxes[:0], column([]), column([]), column([])),
    ]


def test_voc_detection_numbers_classes_over_all_splits(tmp_path, voc):
    data = ml.VOCDataset(tmp_path, "Detection", shuffle=False)
    check_source(data, voc)
    assert data.get_class_indexing() == {"cat": 0, "dog": 1, "owl": 2}
    named = ml.VOCDataset(tmp_path, "Detection", shuffle=False, extra_metadata=True)
    assert [str(row[-1]) for row in named] == ["a", "b"]
    assert len(ml.VOCDataset.from_path(tmp_path)) == 2


def test_voc_segmentation(tmp_path, voc):
    masks = [picture(tmp_path / f"SegmentationClass/{stem}.png", 9) for stem in "ab"]
    rows = [(pixels_of(row[0]), pixels_of(mask)) for row, mask in zip(voc, masks, strict=True)]
    check_source(ml.VOCDataset(tmp_path, shuffle=False, decode=True), rows)


@pytest.mark.parametrize(
    "text", ["\ufeffa \r\n\r\nb", "a.jpg\nJPEGImages\\b.PNG\n", "a  1\nc -1\nb  0\n"]
)
def test_voc_lists_as_people_save_them(tmp_path, voc, text):
    write(tmp_path / "ImageSets/Main/train.txt", text)
    assert_same_rows(list(ml.VOCDataset(tmp_path, "Detection", shuffle=False)), voc)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("ImageSets/Main/train.txt", "Training\na\n", "train.txt, line 1, lists 'Training'"),
        ("Annotations/a.xml", "<annotation>", "a.xml is not valid XML"),
        ("Annotations/a.xml", thing("dog", ("1,5", 2, 3, 4)), "a.xml, object 1.*xmin.*1,5"),
        ("Annotations/a.xml", thing("dog", (9, 2, 3, 4)), "a.xml, object 1: its box"),
    ],
)
def test_voc_errors(tmp_path, voc, name, text, message):
    write(tmp_path / name, f"<annotation>{text}</annotation>" if "<object>" in text else text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ml.VOCDataset(tmp_path, "Detection")


# COCO

BOX = {"id": 1, "image_id": 7, "bbox": [1, 2, 3.5, 4], "category_id": 90, "area": 9.5}


def coco(root, notes, task="Detection", ids=(7, 8)):
    content = {
        "images": [{"id": key, "file_name": f"{key}.jpg"} for key in ids],
        "annotations": notes,
        "categories": [{"id": 90, "name": "brush", "isthing": 1}],
    }
    path = write(root / "annotations/train.json", "\ufeff" + json.dumps(content))
    files = [picture(root / f"train/{key}.jpg", key) for key in ids]
    return ml.CocoDataset(root / "train", path, task, shuffle=False), files


def test_coco_detection_with_an_image_that_has_no_objects(tmp_path):
    data, files = coco(tmp_path, [BOX, BOX | {"image_id": "7", "iscrowd": True}])
    boxes = np.array([BOX["bbox"]] * 2, F32)
    rows = [(boxes, column([90, 90]), column([0, 1])), (boxes[:0], column([]), column([]))]
    check_source(data, [(file, *row) for file, row in zip(files, rows, strict=True)])
    assert (data.get_class_indexing(), data.num_classes()) == ({"brush": [90]}, 1)
    assert len(ml.CocoDataset.from_path(tmp_path)) == 2


@pytest.mark.parametrize(
    ("task", "notes", "values"),
    [
        (
            "Panoptic",
            [{"segments_info": [BOX]}],
            [np.array([BOX["bbox"]], F32), column([90]), column([0]), column([9])],
        ),
        (
            "Stuff",  # 40 takes two characters; the last two are -3 and +1 from two counts back
            [{"segmentation": [[1, 2]]}, {"segmentation": {"counts": "6X12M1"}, "iscrowd": 1}],
            [np.array([[1, 2, -1, -1, -1], [6, 40, 2, 37, 3]], F32), column([0, 1])],
        ),
        (
            "Keypoint",
            [{"keypoints": [1, 2, 2, 0, 0, 0]}],
            [np.array([[1, 2, 2, 0, 0, 0]], F32), column([1])],
        ),
        ("Captioning", [{"caption": "A"}, {"caption": "é b"}], [column(["A", "é b"], str)]),
    ],
)
def test_coco_tasks(tmp_path, task, notes, values):
    data, files = coco(tmp_path, [note | {"image_id": 7} for note in notes], task)
    annotated, bare = data
    assert_same_rows([annotated], [(files[0], *values)])
    assert [len(value) for value in bare[1:]] == [0] * len(values)


@pytest.mark.parametrize(
    ("note", "message"),
    [
        (BOX | {"id": 5, "bbox": [1, 2, 3]}, "'bbox' must be 4 numbers, but in annotation 5"),
        (BOX | {"id": 5, "bbox": [1, 2, 3, None]}, "annotation 5"),
        (BOX | {"category_id": 1.9}, "whole number"),
        (BOX | {"image_id": 3}, "not among the 'images'"),
        ({"image_id": 7, "caption": "A"}, "task='Captioning'"),
    ],
)
def test_coco_errors(tmp_path, note, message):
    with pytest.raises(ValueError, match=f"train.json.*{message}"):
        coco(tmp_path, [BOX, note])


# WebDataset


def pack(path, members, form=tarfile.PAX_FORMAT, mode="w"):
    with tarfile.open(path, mode, format=form) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    return path


def test_webdataset(tmp_path):
    files = [picture(tmp_path / "scratch.png", seed) for seed in range(4)]
    for shard in (0, 1):
        members = {"README": bytes(5 << 20), "./._0.jpg": b"stray"}
        for n in (2 * shard, 2 * shard + 1):
            members[f"./v1.0/{n}.txt"] = f"é{n}".encode()
            members[f"./v1.0/{n}.{'JPG' if n else 'png'}"] = files[n].tobytes()
            members[f"./v1.0/{n}.cls"] = b"%d\n" % (n % 2)
        pack(tmp_path / f"train-0{shard}.tar", members)
    pattern = f"{tmp_path}/train-{{00..01}}.tar"
    rows = [(file, np.int32(n % 2), f"é{n}") for n, file in enumerate(files)]
    check_source(ml.WebDataset(pattern, shuffle=False), rows)

    chosen = {"picture": "jpg;png", "key": "__key__", "label": "cls"}
    data = ml.WebDataset(pattern, chosen, sampler=[0, 2, 1, 3], decode=True)
    expected = [(pixels_of(files[n]), f"v1.0/{n}", np.int32(n % 2)) for n in (0, 2, 1, 3)]
    assert_same_rows(list(data), expected)
    assert [row[1] for row in ml.WebDataset(pattern, sampler=ml.PKSampler(1))] == [0, 1]
    assert ml.WebDataset.from_path(tmp_path).num_classes() == 2


def test_webdataset_reads_arrays_and_never_unpickles(tmp_path):
    def saved(value):
        np.save(file := io.BytesIO(), value)
        return file.getvalue()

    path = pack(tmp_path / "a.tar", {"0.x.npy": saved(np.eye(2)), "1.x.npy": saved({})})
    rows = iter(ml.WebDataset(path, shuffle=False))
    assert_same_rows([next(rows)], [[np.eye(2)]])
    with pytest.raises(ValueError, match=r"sample '1' of .*a\.tar"):
        next(rows)


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_members_are_those_that_tarfile_finds(tmp_path, form):
    members = {"a": b"", "d" * 120 + "/é.jpg": b"x" * 513, "c": b"\0" * 1024}
    path = pack(tmp_path / "a.tar", members, form)
    with tarfile.open(path) as archive:
        expected = [(m.name.encode(), m.offset_data, m.size) for m in archive]
    assert list(tar.members(File.at(path))) == expected


def test_webdataset_errors(tmp_path):
    whole = {"0.jpg": b"x" * 2000, "0.cls": b"1"}
    data = pack(tmp_path / "a.tar", whole, tarfile.USTAR_FORMAT).read_bytes()
    (tmp_path / "cut.tar").write_bytes(data[:1000])
    (tmp_path / "end.tar").write_bytes(data[:3584])
    (tmp_path / "bit.tar").write_bytes(b"1" + data[1:])
    (tmp_path / "zip.tar").write_bytes(gzip.compress(data[:1000]))
    messages = {"cut": "cut short", "end": "cut short", "bit": "damaged", "zip": "cut short"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=f"{name}.tar.*{message}"):
            ml.WebDataset(tmp_path / f"{name}.tar")
