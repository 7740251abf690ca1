"""Clips hold the frames that a plain sequential decode gives, whatever was skipped to get them."""

import bisect
import gc
import io
import itertools
import tarfile

import numpy as np
import psutil
import pytest

import mploader as ml
from mploader import transforms, video, vision
from mploader.storage.file import File

av = pytest.importorskip("av")
from video_files import B_FRAMES, all_frames, write_video  # noqa: E402

from mploader.video.files import VideoFile  # noqa: E402

VARIABLE = list(itertools.accumulate([0, *[20, 20, 90, 40, 10, 130, 40] * 6]))
OPEN_GROUPS = {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}
HEVC = {"x265-params": "keyint=12:min-keyint=12:log-level=none:pools=none", "preset": "ultrafast"}
SOUGHT = {
    "b-frames.mp4": {},
    "variable.mp4": {"stamps": VARIABLE},
    "variable.mkv": {"stamps": VARIABLE},
    "open-groups.mp4": {"options": OPEN_GROUPS},
    "trimmed.mp4": {"stamps": range(-600, 1600, 40)},  # an edit list hides the first frames
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+dash+global_sidx"}},
    "broadcast.ts": {},
    "odd-444.mp4": {"size": (37, 71), "pixels": "yuv444p"},
    "ten-bits.mp4": {"pixels": "yuv420p10le"},
    "hevc.mp4": {"codec": "libx265", "options": HEVC},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "deadline": "realtime"}},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "mjpeg.mov": {"codec": "mjpeg", "options": {}, "pixels": "yuvj420p"},
}
IN_ORDER = {
    "h264.avi": {"ticks": 25},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}, "ticks": 25},
    "raw.h264": {"ticks": 25},
}


def clips(paths, *steps, workers=0):
    names = {"clip": list(paths)}
    rows = ml.NumpySlicesDataset(names, shuffle=False, num_parallel_workers=workers)
    return rows.map([transforms.ReadFile(), *steps], "clip")


def numbers_of(clip, frames):
    number = {frame.tobytes(): number for number, frame in enumerate(frames)}
    assert len(number) == len(frames)
    return [number[frame.tobytes()] for frame in clip]


@pytest.fixture(scope="module")
def movie(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "movie.mp4")


@pytest.mark.parametrize("name", [*SOUGHT, *IN_ORDER])
def test_frames_equal_a_plain_decode(name, tmp_path, monkeypatch):
    path = write_video(tmp_path / name, **(SOUGHT | IN_ORDER)[name])
    frames, times = all_frames(path)
    times = [n / 25 for n in range(len(frames))] if name in IN_ORDER else times
    if name in SOUGHT:
        monkeypatch.delattr(VideoFile, "_in_order")  # right, but slow
    last, repeats = len(frames) - 1, 12 if name in SOUGHT else 3

    def taken(count, *arguments, **keywords):
        rows = clips([path] * count, video.DecodeClip(*arguments, **keywords))
        return [numbers_of(clip, frames) for (clip,) in rows]

    ml.config.set_seed(1)
    assert taken(1, len(frames)) == [list(range(len(frames)))]
    assert taken(1, 5, position="spread") == [[n * last // 4 for n in range(5)]]
    start = (last - 14) // 2
    assert taken(1, 3, 7, position="center") == [[start, start + 7, start + 14]]
    strided = taken(repeats, 4, stride=3)
    assert all(clip == list(range(clip[0], clip[0] + 10, 3)) for clip in strided)
    assert len({clip[0] for clip in strided}) > 1
    for clip in taken(repeats, 6, rate=12):
        shown = [times[clip[0]] + step / 12 for step in range(6)]
        assert shown[-1] <= times[-1] + 0.001
        slack = 0.001 if path.suffix in (".mkv", ".webm", ".avi", ".h264") else 1e-6
        assert clip == [bisect.bisect(times, time + slack - 1e-9) - 1 for time in shown]


@pytest.mark.parametrize(
    "steps",
    [
        [vision.RandomCrop((21, 35)), vision.RandomHorizontalFlip(), vision.ToTensor()],
        [vision.RandomResizedCrop(16), vision.RandomHorizontalFlip(), vision.HWC2CHW()],
        [vision.Resize(30), vision.CenterCrop(20)],
        [vision.Resize(30), vision.RandomResizedCrop(16), vision.RandomColorAdjust(0.5)],
        [vision.Resize((9, 9)), vision.HorizontalFlip(), transforms.RandomApply([vision.Invert()])],
    ],
)
def test_fused_steps_give_what_they_give_for_each_frame_alone(steps, movie, tmp_path):
    paths = [movie, write_video(tmp_path / "other.mp4", size=(64, 90))] * 2
    ml.config.set_seed(2)
    fused = clips(paths, video.DecodeClip(3, position="spread"), *steps)
    fused = [clip for (clip,) in fused]
    for place, number in enumerate([0, 19, 39]):
        ml.config.set_seed(2)  # the steps have the same places in the plan, and so the same draws
        frames = {path.read_bytes(): all_frames(path)[0][number] for path in paths[:2]}
        alone = clips(paths, lambda data, frames=frames: frames[data.tobytes()], *steps)
        for clip, (image,) in zip(fused, alone, strict=True):
            assert np.array_equal(clip[place], image)


def test_workers_tar_shards_parquet_urls_and_json_give_the_same_clips(movie, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pytest.importorskip("fsspec").filesystem("memory").pipe("/clips/a.mp4", movie.read_bytes())
    parquet.write_table(arrow.table({"clip": [movie.read_bytes()] * 4}), tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number in range(4):
            tar.add(movie, f"{number}.mp4")
    (tmp_path / "list.txt").write_text(f"{movie}\n" * 4)
    decode = video.DecodeClip(3, rate=5, position="center")
    listed = ml.TextFileDataset(tmp_path / "list.txt").map([transforms.ReadFile(), decode])
    ml.serialize(listed, tmp_path / "saved.json")
    for rows in [
        clips([movie] * 4, decode, workers=2),
        clips(["memory://clips/a.mp4"] * 4, decode),
        ml.WebDataset(tmp_path / "a.tar").map(decode, "mp4"),
        ml.ParquetDataset(tmp_path / "a.parquet").map(decode, "clip"),
        ml.deserialize(json_filepath=tmp_path / "saved.json"),
    ]:
        ((batch,),) = rows.batch(4)
        assert np.array_equal(batch, [all_frames(movie)[0][[14, 19, 24]]] * 4)


def test_a_clip_of_a_long_file_reads_a_small_part_of_it(tmp_path, monkeypatch):
    lossless = {"g": "10", "qp": "0", "preset": "ultrafast"}
    path = write_video(tmp_path / "long.mp4", options=lossless, stamps=range(0, 16_000, 40))
    read, original = [], File.read_ranges

    def read_ranges(file, ranges):
        read.extend(stop - start for start, stop in ranges)
        return original(file, ranges)

    monkeypatch.setattr(File, "read_ranges", read_ranges)
    assert len(list(clips([path], video.DecodeClip(4, position="center")))) == 1
    assert 0 < sum(read) < path.stat().st_size / 4


def test_decoders_are_freed_without_the_garbage_collector(tmp_path):
    path = write_video(tmp_path / "wide.mp4", stamps=range(0, 320, 40), size=(400, 800))
    rows = clips([path] * 40, video.DecodeClip(8), vision.CenterCrop(4))
    gc.disable()
    try:
        sizes = [psutil.Process().memory_info().rss for _ in rows]
    finally:
        gc.enable()
    assert sizes[-1] - sizes[9] < 30 << 20  # each decoder has about 5 MiB of frames


def test_short_videos_are_refused_or_padded(movie):
    frames = all_frames(movie)[0]
    with pytest.raises(ValueError, match=r"(?s)movie.mp4: .*40 frames.* needs 41.*row 0"):
        list(clips([movie], video.DecodeClip(5, stride=10)))
    with pytest.raises(ValueError, match=r"span 1\.560 seconds, and a clip's span 2\.000"):
        list(clips([movie], video.DecodeClip(3, rate=1)))
    for options, expected in [({"stride": 30}, [0, 30, 39, 39]), ({"rate": 1}, [0, 25, 39, 39])]:
        ((clip,),) = clips(
            [movie], video.DecodeClip(4, pad=True, **options), vision.Crop((4, 40), 9)
        )
        assert np.array_equal(clip, frames[expected, 4:13, 40:49])


@pytest.mark.parametrize(("turns", "mirror"), [(1, False), (2, False), (3, True), (0, True)])
def test_a_phones_video_is_upright_by_default(tmp_path, turns, mirror):
    phone = write_video(tmp_path / "phone.mp4", rotation=90 * turns, mirror=mirror)
    stored = all_frames(phone)[0][[0, 39]]
    shown = np.rot90(stored, turns, (1, 2))[:, :, :: -1 if mirror else 1]
    ((clip,),) = clips([phone], video.DecodeClip(2, position="spread"), vision.Crop((10, 5), 30))
    assert np.array_equal(clip, shown[:, 10:40, 5:35])
    ((clip,),) = clips([phone], video.DecodeClip(2, position="spread", apply_rotation=False))
    assert np.array_equal(clip, stored)


def damaged(fault, folder):
    name, _, kind = fault.partition(" ")
    muxer = {"movflags": "faststart"} if name.endswith("mp4") else {}
    data = bytearray(write_video(folder / name, muxer=muxer).read_bytes())
    if kind == "cut":
        del data[len(data) * 3 // 4 :]
    elif kind == "scrambled":
        with av.open(io.BytesIO(data)) as container:
            key = next(p for p in container.demux(video=0) if p.is_keyframe and p.pts)
            data[key.pos + 50 : key.pos + key.size] = b"\xff" * (key.size - 50)
    elif kind == "huge":
        at = data.index(b"avc1", data.index(b"stsd")) + 28
        data[at : at + 4] = (16_000).to_bytes(2) * 2
    else:
        data = {"empty": b"", "text": b"<html>Not found</html>"}.get(kind)
        data = f"ffconcat version 1.0\nfile {name}\n".encode() if data is None else data
    (path := folder / f"bad-{name}").write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("a.mp4 cut", "cut short"),
        ("a.mkv cut", "cut short"),
        ("a.avi cut", "cut short"),
        ("a.mp4 scrambled", "cannot decode"),
        ("a.mp4 huge", "claims 16000 x 16000"),
        ("a.mp4 empty", "is empty"),
        ("a.mp4 text", "cannot decode"),
        ("a.mp4 playlist", "cannot decode"),
    ],
)
def test_a_bad_file_is_named_and_can_be_skipped(fault, cause, movie, tmp_path):
    paths = [movie, damaged(fault, tmp_path), movie]
    steps = video.DecodeClip(8, position="spread"), vision.CenterCrop(8), vision.ToTensor()
    with pytest.raises(ValueError, match=rf"(?s)bad-a\.\w+: .*{cause}.*row 1 "):
        list(clips(paths, *steps).batch(2))
    ml.config.set_error_samples_mode("skip")
    assert [batch.shape for (batch,) in clips(paths, *steps).batch(2)] == [(2, 8, 3, 8, 8)]


def test_arguments_that_conflict_are_refused():
    with pytest.raises(ValueError, match="not both"):
        video.DecodeClip(4, stride=2, rate=10)
    with pytest.raises(ValueError, match="no stride or rate"):
        video.DecodeClip(4, stride=2, position="spread")
