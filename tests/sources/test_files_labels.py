"""Labels, tables and vocabularies as other tools write them."""

import csv
import json

import numpy as np
import pytest

import mploader as ml
from mploader import text


def put(path, content="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def column(dataset, name):
    return [row[name].tolist() for row in dataset.create_dict_iterator(1)]


@pytest.mark.parametrize(
    ("train", "other", "classes", "labels"),
    [
        ("train", "val", "ac", [0, 2]),
        ("seg_train", "seg_test", "c", [2]),
        ("Training", "Validation", "0c", [3, 2]),
        ("train", "test", "xy", [0, 1]),
        ("train", "contest", "ac", [0, 1]),
    ],
)
def test_a_held_out_folder_keeps_the_training_numbers(tmp_path, train, other, classes, labels):
    for split, names in ((train, "abc"), (other, classes)):
        for name in names:
            put(tmp_path / split / name / "1.png")
    assert column(ml.ImageFolderDataset(tmp_path / other, shuffle=False), "label") == labels


@pytest.mark.parametrize(
    ("written", "value", "dtype"), [("0.25", 0.25, "float32"), ("1.0", 1, "uint32")]
)
def test_a_voc_flag_may_be_any_number(tmp_path, written, value, dtype):
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox>"
    note = f"<object><name>van</name><truncated>{written}</truncated>{box}</object>"
    put(tmp_path / "Annotations/a.xml", f"<annotation>{note}</annotation>")
    put(tmp_path / "JPEGImages/a.jpg")
    put(tmp_path / "ImageSets/Main/train.txt", "a")
    (row,) = ml.VOCDataset(tmp_path, "Detection").create_dict_iterator(1)
    assert (row["truncate"].tolist(), row["truncate"].dtype) == ([[value]], dtype)


def coco(folder, images, **note):
    notes = [{"id": 9, "image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4]} | note]
    images = [{"id": number} | image for number, image in enumerate(images)]
    content = {"images": images, "annotations": notes, "categories": [{"id": 1, "name": "van"}]}
    return put(folder / "notes.json", json.dumps(content))


@pytest.mark.parametrize("inside", ["", "val2017"])
@pytest.mark.parametrize("more", [{}, {"file_name": "COCO_val2014_1.jpg"}])
def test_lvis_names_its_images_by_url(tmp_path, inside, more):
    names = ["train2017/1.jpg", "val2017/1.jpg"]
    for name in names:
        put(tmp_path / name, name)
    path = coco(tmp_path, [{"coco_url": f"http://localhost/{name}"} | more for name in names])
    images = column(ml.CocoDataset(tmp_path / inside, path, shuffle=False), "image")
    assert [bytes(image).decode() for image in images] == names


def test_an_unlisted_coco_category_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="annotation 9 has the category_id 99"):
        ml.CocoDataset(tmp_path, coco(tmp_path, [{"file_name": "a.jpg"}], category_id=99))


def test_long_coco_runs_are_exact(tmp_path):
    put(tmp_path / "a.jpg")
    counts = [2**24 + 1, 3, 7_000_001]
    path = coco(tmp_path, [{"file_name": "a.jpg"}] * 2, segmentation={"counts": counts})
    dataset = ml.CocoDataset(tmp_path, path, "Stuff", shuffle=False)
    assert column(dataset, "segmentation") == [[counts], []]


@pytest.mark.parametrize(
    "sentences",
    [
        ["plain", '"It began', "middle", 'and ended."', '"all"'],
        ['"No," he said', "plain"],
        ["plain"] * 30 + ['"never closed', "last"],
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_stray_quote_never_joins_tab_separated_rows(tmp_path, sentences, order):
    rows = [["text", "n"], *([sentence, str(n)] for n, sentence in enumerate(sentences))]
    put(tmp_path / "a.tsv", "".join("\t".join(row[::order]) + "\n" for row in rows))
    quoted = ["two\nlines", 'a "word"', "a\ttab"]
    with open(tmp_path / "b.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([rows[0], *([cell, 0] for cell in quoted)])
    dataset = ml.CSVDataset(tmp_path / "*.tsv", "\t", shuffle=False)
    assert column(dataset, "text") == sentences + quoted


def test_a_first_row_of_numbers_is_a_header_only_if_the_user_says_so(tmp_path):
    path, names = put(tmp_path / "a.csv", "1,2\n4,5\n"), ["1", "2"]
    assert column(ml.CSVDataset(path, ",", [0, 0], names, shuffle=False), "2") == [2, 5]
    assert column(ml.CSVDataset(path, ",", [0, 0], header=True), "2") == [5]
    with pytest.raises(ValueError, match="looks like data"):
        ml.CSVDataset(path)


def test_spaces_after_tokens_count_only_where_they_tell_tokens_apart(tmp_path):
    path = put(tmp_path / "vocab.txt", "home \nworld\t\n \na\na \n")
    vocab = text.Vocab.from_file(path)
    assert text.Lookup(vocab)(np.array(["home", "world", " ", "a", "a "])).tolist() == [*range(5)]
    assert "home " in text.Vocab.from_file(path, "\n")
