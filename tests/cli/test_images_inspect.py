import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import mploader as ml
from mploader import transforms, vision
from mploader.cli.contact_sheet import contact_sheet
from mploader.cli.inspect import inspect

RED, BLUE = (200, 0, 0), (0, 0, 200)


def run(*arguments):
    runner = CliRunner()
    runner.mix_stderr = False  # which click 8.1 does by default
    result = runner.invoke(inspect, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def report_of(monkeypatch, data, *arguments):
    monkeypatch.setattr("mploader.cli.targets.load_target", lambda *given: data)
    return json.loads(run("data", "--json", *arguments))


def where(sheet, colour, within=0):
    return np.argwhere(abs(np.asarray(sheet).astype(int) - colour).max(axis=2) <= within)


@pytest.fixture
def photos(tmp_path):
    for name, size, colour in [("r/1", 30, RED), ("r/2", 40, RED), ("b\x1b/1", 30, BLUE)]:
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (size, 20), colour).save(tmp_path / f"photos/{name}.png")
    return tmp_path / "photos"


def test_a_folder(photos, tmp_path):
    text = run(photos, "--sheet", tmp_path / "sheet.png")
    assert "Format: ImageFolderDataset\nRows: 3\n" in text
    assert "encoded images of (20, 30-40)" in text
    assert [line.split() for line in text.splitlines()[-2:]] == [
        ["r", "2", "66.7%"],
        ["b\\x1b", "1", "33.3%"],
    ]
    sheet = Image.open(tmp_path / "sheet.png")
    assert (len(where(sheet, RED)), len(where(sheet, BLUE))) == (120 * (80 + 60), 120 * 80)


def test_normalised_one_hot_batches(photos, tmp_path, monkeypatch):
    steps = [vision.Resize((16, 16)), vision.Normalize([99] * 3, [50] * 3), vision.HWC2CHW()]
    data = ml.ImageFolderDataset(photos, decode=True).map(steps, "image")
    data = data.map(transforms.OneHot(2), "label").batch(2)
    report = report_of(monkeypatch, data, "--sheet", tmp_path / "sheet.png")
    assert report["columns"][0]["shape"] == "(1-2, 3, 16, 16)"
    assert report["classes"]["counts"] == {"r": 2, "b\x1b": 1}
    assert len(where(Image.open(tmp_path / "sheet.png"), (255, 0, 0))) == 2 * 128 * 128


def test_padding_is_no_class(monkeypatch):
    rows = [(np.ones((n, 4)), np.full((n, 1), n - 1)) for n in (1, 3)]
    data = ml.GeneratorDataset(rows, ["bbox", "label"]).padded_batch(2)
    assert report_of(monkeypatch, data)["classes"]["counts"] == {"2": 3, "0": 1}


def test_any_column_can_be_counted(monkeypatch):
    data = ml.NumpySlicesDataset({"word": ["a", "b", "a"], "x": [0.5, 1, 2]})
    assert report_of(monkeypatch, data)["classes"] is None
    report = report_of(monkeypatch, data, "--classes", "word")
    assert report["classes"]["counts"] == {"a": 2, "b": 1}
    assert [column["dtype"] for column in report["columns"]] == ["str", "float64"]
    with pytest.raises(ValueError, match="holds images"):
        report_of(monkeypatch, data, "--sheet", "never.png")


def test_a_loader_of_tuples(monkeypatch):
    batches = [(np.zeros((2, 3, 8, 8)), np.array([0, 1]))] * 3
    report = report_of(monkeypatch, batches)
    assert (report["rows"], report["classes"]["counts"]) == (3, {"0": 3, "1": 3})


def test_boxes_lie_where_they_do_in_a_large_picture():
    image = np.full((1120, 2240, 3), RED, np.uint8)
    sheet = contact_sheet([{"image": image, "bbox": np.array([[200.0, 100, 1000, 500]])}], {})
    origin, outline = where(sheet, RED).min(axis=0), where(sheet, (255, 64, 64))
    assert (outline.min(axis=0) - origin).tolist() == [10, 20]
    assert (outline.max(axis=0) - origin).tolist() == [60, 120]


@pytest.mark.parametrize("box_format", ["xyxy", "cxcywh"])
def test_what_joint_names_is_drawn_on_the_image(tmp_path, monkeypatch, box_format):
    masks = np.zeros((1, 128, 128), bool)
    masks[0, 40:80, 8:48] = True
    row = np.zeros((128, 128, 3), np.uint8), [[8, 40, 40, 40]], masks, [[[100, 100]]]
    joint = vision.Joint([vision.HorizontalFlip()], *"abcd", output_format=box_format)
    data = ml.GeneratorDataset([row], [*"abcd"], num_parallel_workers=0).map(joint)
    report_of(monkeypatch, data.jagged_batch(1, [*"bcd"]), "--sheet", tmp_path / "sheet.png")
    sheet = Image.open(tmp_path / "sheet.png")
    origin = where(sheet, (0, 0, 0)).min(axis=0)
    tint, marks = where(sheet, (140, 35, 35), 1) - origin, where(sheet, (255, 64, 64)) - origin
    box, point = marks[marks[:, 1] > 50], marks[marks[:, 1] < 50]
    assert [*tint.min(axis=0), *tint.max(axis=0)] == [42, 82, 78, 118]  # inside the box's line
    assert [*box.min(axis=0), *box.max(axis=0)] == [40, 80, 80, 120]
    assert point.mean(axis=0).tolist() == [100, 28]


def test_a_mask_stands_beside_its_image_in_colours():
    mask = np.array([[0, 1], [2, 255]], np.uint8)
    sheet = contact_sheet([{"image": np.full((2, 2, 3), RED, np.uint8), "mask": mask}], {})
    colours = [colour for count, colour in sheet.getcolors() if count == 64 * 64]
    assert len(colours) == 4
    assert where(sheet, (255, 255, 255))[:, 1].min() > where(sheet, RED)[:, 1].max()


@pytest.mark.parametrize(
    ("path", "kind", "classes"),
    [
        ("mnist", "MnistDataset", 10),
        ("manifest/test.manifest", "ManifestDataset", 3),
        ("celeba", "CelebADataset", 40),
        ("voc", "VOCDataset", 6),
        ("coco", "CocoDataset", 8),
    ],
)
def test_real_data_is_recognised(corpus, path, kind, classes):
    report = json.loads(run(corpus / path, "--json"))
    assert (report["format"], len(report["classes"]["counts"])) == (kind, classes)
