"""Tables and annotations as people save them."""

import json
import unicodedata

import pytest

import mploader as ml


def test_a_row_of_totals_is_not_taken_for_data(tmp_path):
    (path := tmp_path / "a.csv").write_text("name,city,n\na,x,1\nb,y,2\nTotal,,3\n\n")
    with pytest.raises(ValueError, match=r"a\.csv, line 4 looks like a row of totals.*skip_footer"):
        ml.CSVDataset(path)
    for footer, names in ((0, ["a", "b", "Total"]), (1, ["a", "b"])):
        dataset = ml.CSVDataset(path, shuffle=False, skip_footer=footer)
        assert [str(name) for name, *_ in dataset] == names


def test_a_manifest_typed_by_several_people(tmp_path):
    names = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD", "NFC")]
    lines = [
        json.dumps({"source": "a.jpg", "usage": usage, "annotation": [{"name": name}]})
        for usage, name in zip(["Train", "train.", "\uff54rain"], names, strict=True)
    ]
    (tmp_path / "a.jpg").write_text("x")
    (path := tmp_path / "list").write_text("\n".join(lines))
    dataset = ml.ManifestDataset(path)
    assert (len(dataset), dataset.get_class_indexing()) == (3, {names[0]: 0})


def test_a_class_folder_with_accents_from_macos_is_not_left_out_unseen(tmp_path):
    for name in (unicodedata.normalize("NFD", "café"), "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").write_text("x")
    with pytest.raises(ValueError, match=r"class_indexing names 'caf\\xe9', which is"):
        ml.ImageFolderDataset(tmp_path, class_indexing={"café": 0, "dog": 1})


def test_celeba_from_a_spreadsheet(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jpg").write_text("x")
    attributes = "image_id,Old,Tall\n-,-,-\na.jpg,1E+00,-1\nb.jpg,\N{MINUS SIGN}1,1.00\n"
    (tmp_path / "list_attr_celeba.csv").write_text(attributes)
    (partitions := tmp_path / "list_eval_partition.csv").write_text("id,p\na.jpg,0.0\nb.jpg,1.0\n")
    dataset = ml.CelebADataset(tmp_path, usage="valid")
    assert (dataset.attribute_names, [a.tolist() for _, a in dataset]) == (
        ["Old", "Tall"],
        [[0, 1]],
    )
    partitions.write_text("id,p\na.jpg,n/a\nb.jpg,1\n")
    with pytest.raises(ValueError, match=r"partition\.csv, line 2: expected a file name and 0, 1"):
        ml.CelebADataset(tmp_path, usage="valid")
