"""Sound files from any source, windows of them, and files that are damaged."""

import tarfile
import wave

import numpy as np
import pytest

import mploader as ml
from mploader import audio, transforms, vision
from mploader.storage.change_detection import FileChanged
from mploader.storage.file import File

soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
RATE = 24_000
SUBTYPES = {"wav": "PCM_16", "flac": "PCM_16", "mp3": "MPEG_LAYER_III", "opus": "OPUS"}


def pcm(seconds=3):
    times = np.arange(seconds * RATE)[:, None]
    noise = np.random.default_rng(0).normal(0, 300, (len(times), 2))
    return (9000 * np.sin(times**1.3 / [400, 700]) + noise).astype(np.int16)


def written(folder, ending, seconds=3):
    path, kind = folder / f"sound.{ending}", "OGG" if ending == "opus" else None
    samples = pcm(seconds) / 32_768 if ending == "mp3" else pcm(seconds)
    soundfile.write(path, samples, RATE, SUBTYPES[ending], format=kind)
    return path


def sounds(paths, *steps, workers=0):
    names = {"sound": list(paths)}
    rows = ml.NumpySlicesDataset(names, shuffle=False, num_parallel_workers=workers)
    return rows.map([transforms.ReadFile(), *steps], "sound")


def decoded(path, **arguments):
    ((samples,),) = sounds([path], audio.Decode(**arguments))
    return samples


def test_samples_are_exact_and_random_windows_are_runs_of_them(tmp_path):
    with wave.open(str(path := tmp_path / "a.wav"), "w") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(pcm().astype("<i2").tobytes())
    assert np.array_equal(decoded(path, mono=False) * 32_768, pcm().T)
    assert np.array_equal(decoded(written(tmp_path, "flac")) * 32_768, pcm().mean(axis=1))
    soundfile.write(path, np.arange(10, dtype=np.int16), 10)
    ml.config.set_seed(0)
    runs = {tuple(run * 32_768) for (run,) in sounds([path] * 40, audio.Decode(duration=0.7))}
    assert runs == {tuple(range(start, start + 7)) for start in range(4)}
    assert (decoded(path, duration=0.4, position="center") * 32_768).tolist() == [3, 4, 5, 6]
    assert (decoded(path, offset=0.8, duration=0.4, pad=True) * 32_768).tolist() == [8, 9, 0, 0]
    with pytest.raises(ValueError, match=r"a.wav: the sound is too short: it has 1.000 seconds"):
        decoded(path, duration=1.1)


@pytest.mark.parametrize("ending", SUBTYPES)
def test_a_window_is_that_part_of_the_whole_at_any_rate(ending, tmp_path):
    path = written(tmp_path, ending)
    stored, _ = soundfile.read(path, dtype="float32")
    assert np.corrcoef(stored[:, 0], pcm()[:, 0])[0, 1] > 0.95
    for rate in (RATE, 16_000, 44_100):
        whole = (stored if rate == RATE else soxr.resample(stored, RATE, rate)).T
        np.testing.assert_allclose(decoded(path, sample_rate=rate, mono=False), whole, atol=1e-6)
        for offset in (0, 1.7003, 2.5):
            window = decoded(path, sample_rate=rate, mono=False, offset=offset, duration=0.5)
            expected = whole[:, round(offset * rate) :][:, : rate // 2]
            np.testing.assert_allclose(window, expected, atol=1e-3 if ending == "opus" else 1e-5)


@pytest.mark.parametrize("ending", ["wav", "flac"])
def test_a_window_reads_a_small_part_and_a_failed_read_is_not_lost(ending, tmp_path, monkeypatch):
    path, read, original = written(tmp_path, ending, 60), [], File.read_ranges

    def read_ranges(file, ranges):
        read.extend(stop - start for start, stop in ranges)
        return original(file, ranges)

    def read_and_cut(file, ranges):
        if ranges[0][0]:
            path.write_bytes(b"RIFF")
        return original(file, ranges)

    monkeypatch.setattr(File, "read_ranges", read_ranges)
    assert decoded(path, offset=40, duration=1).shape == (RATE,)
    assert 0 < sum(read) < path.stat().st_size / 5
    monkeypatch.setattr(File, "read_ranges", read_and_cut)
    with pytest.raises(FileChanged, match="has changed"):
        decoded(path, offset=40, duration=1)


def test_each_row_may_have_a_window_of_its_own(tmp_path):
    segments = {
        "sound": [written(tmp_path, "flac")] * 2,
        "at": [0.5, 2.0],
        "seconds": [0.25, 1.005],
    }
    rows = ml.NumpySlicesDataset(segments, shuffle=False).map(transforms.ReadFile(), "sound")
    first, second = (row[0] * 32_768 for row in rows.map(audio.Decode(), list(segments), "sound"))
    assert np.array_equal(first, pcm()[12_000:18_000].mean(axis=1))
    assert np.array_equal(second, pcm()[48_000:].mean(axis=1))


def test_workers_tar_shards_parquet_and_json_give_the_same_features(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = written(tmp_path, "flac", 1)
    parquet.write_table(arrow.table({"sound": [path.read_bytes()] * 4}), tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number in range(4):
            tar.add(path, f"{number}.flac")
    steps = [
        audio.Decode(8000),
        audio.Resample(8000, 16_000),
        audio.MelSpectrogram(n_mels=20, window=audio.WindowType.HAMMING),
        audio.AmplitudeToDB("power"),
        audio.TimeMasking(False, 3, 1),
    ]
    shards = ml.WebDataset(tmp_path / "a.tar").map(steps, "flac")
    ml.serialize(shards, tmp_path / "saved.json")
    expected = transforms.Compose(steps)(path.read_bytes())
    for rows in [
        sounds([path] * 4, *steps, workers=2),
        ml.ParquetDataset(tmp_path / "a.parquet").map(steps, "sound"),
        ml.deserialize(json_filepath=tmp_path / "saved.json"),
    ]:
        ((batch,),) = rows.batch(4)
        assert batch.shape == (4, 20, 81)
        assert np.array_equal(batch, [expected] * 4)
    assert ml.declared.REGISTRY["Decode"] is vision.Decode


def with_flac_length(data, samples):
    bits = int.from_bytes(data[18:26]) >> 36 << 36 | samples
    return data[:18] + bits.to_bytes(8) + data[26:]


def test_files_that_do_not_state_their_length_are_read_whole(tmp_path):
    wav, flac, mp3 = (written(tmp_path, ending) for ending in ("wav", "flac", "mp3"))
    data = wav.read_bytes()
    wav.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    flac.write_bytes(with_flac_length(flac.read_bytes(), 0))
    for path in (wav, flac):  # as they are when written to a pipe
        assert np.array_equal(decoded(path, mono=False) * 32_768, pcm().T)
    data = mp3.read_bytes()
    counted, tag = decoded(mp3), b"ID3\3\0\0\0\0\1\0" + bytes(128)
    mp3.write_bytes(tag + data[data.index(data[:2], 100) :])  # without the frame that counts others
    delay = 576  # the encoder's, which that frame also told of
    np.testing.assert_allclose(decoded(mp3)[delay:][: 3 * RATE - 1], counted[:-1], atol=1e-5)


FAULTS = {
    **{f"{ending} cut": lambda data: data[: len(data) // 2] for ending in SUBTYPES},
    "flac scrambled": lambda data: data[:50_000] + bytes(3000) + data[53_000:],
    "flac claims weeks": lambda data: with_flac_length(data, (1 << 36) - 1),
    "flac claims hours": lambda data: with_flac_length(data, 1 << 28),
    "wav of 1 Hz": lambda data: data[:24] + (1).to_bytes(4, "little") + data[28:],
    "wav of 1 GHz": lambda data: data[:24] + (10**9).to_bytes(4, "little") + data[28:],
    "wav that is text": lambda data: b"<html>Not found</html>",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_and_can_be_skipped(fault, tmp_path):
    good = written(tmp_path, fault.split()[0])
    (bad := tmp_path / "bad").write_bytes(FAULTS[fault](good.read_bytes()))
    with pytest.raises(ValueError, match=r"(?s)/bad: .*(cut short|cannot decode|limit).*row 1 "):
        list(sounds([good, bad], audio.Decode(16_000)))
    ml.config.set_error_samples_mode("skip")
    assert [len(sound) for (sound,) in sounds([bad, good], audio.Decode(16_000))] == [48_000]


def test_a_window_of_a_codec_that_cannot_seek(tmp_path):
    soundfile.write(path := tmp_path / "call.wav", pcm(1)[:, 0], 8000, "GSM610")
    whole, _ = soundfile.read(path, dtype="float32")
    assert np.array_equal(decoded(path, offset=1, duration=0.5), whole[8000:12_000])
