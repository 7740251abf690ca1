"""Clips, sounds and spectrograms on the sheet of ``mploader inspect``."""

import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

import mploader as ml
from mploader import audio
from mploader.cli.contact_sheet import contact_sheet
from mploader.cli.inspect import inspect

TONE = np.sin(2 * np.pi * 2000 * np.arange(8000) / 16_000, dtype=np.float32) / 2


def inspected(target, sheet):
    result = CliRunner().invoke(inspect, [str(target), "--sheet", str(sheet)])
    assert result.exit_code == 0, result.output
    with Image.open(sheet) as image:
        return result.stdout, np.asarray(image).astype(int)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 0, 1, 2)])
def test_a_clip_shows_frames_from_its_first_to_its_last(axes):
    clip = np.zeros((7, 20, 20, 3), np.uint8)
    clip[..., 0] = 100 + np.arange(7)[:, None, None]
    line = np.asarray(contact_sheet([{"clip": clip.transpose(axes)}], {}))[50, :, 0]
    assert list(dict.fromkeys(line[line >= 100].tolist())) == [100, 102, 104, 106]


def test_a_tone_is_a_bright_line_at_its_frequency(tmp_path, monkeypatch):
    rows = ml.NumpySlicesDataset({"x": [TONE]}).map([audio.Spectrogram(), audio.AmplitudeToDB()])
    monkeypatch.setattr("mploader.cli.targets.load_target", lambda *given: rows.batch(1))
    _, sheet = inspected("data", tmp_path / "sheet.png")
    brightest = sheet[:, 200].sum(axis=1).argmax()
    assert brightest == pytest.approx(6 + 128 * (1 - 2000 / 8000), abs=2)


def test_files_in_a_tar_shard_are_recognised_and_drawn(tmp_path):
    pytest.importorskip("av")
    from video_files import write_video

    pytest.importorskip("soundfile").write(tmp_path / "a.wav", TONE, 16_000)
    write_video(tmp_path / "a.avi", ticks=25)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("a.avi", "a.wav"):
            tar.add(tmp_path / name, name)
    text, sheet = inspected(tmp_path / "a.tar", tmp_path / "sheet.png")
    assert "encoded videos" in text and "encoded sounds" in text
    assert sheet.shape[1] == 5 * (112 + 6) + 24  # four frames and the sound


def test_a_null_clip_does_not_keep_the_others_off_the_sheet(tmp_path):
    pytest.importorskip("av")
    from video_files import write_video

    clip = write_video(tmp_path / "a.mp4").read_bytes()
    pq.write_table(pa.table({"video": [None, clip]}), tmp_path / "a.parquet")
    _, sheet = inspected(tmp_path / "a.parquet", tmp_path / "sheet.png")
    assert sheet.shape[1] == 4 * (112 + 6) + 24  # its four frames
