"""Video clips and log-mel spectrograms, beside torch's loader on each library that is installed.

The peers are PyAV, decord2 and torchcodec, and torchaudio and lhotse. torchcodec needs FFmpeg's
shared libraries, and torchaudio reads files through it.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import random
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import torch
from jpeg import texture
from timing import compared, is_installed, table, with_workers
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import mploader as ml
from mploader import audio, transforms, video, vision

FRAMES, STRIDE, FILE_FRAMES, FILE_RATE, CLIPS_IN_BATCH = 16, 4, 180, 30, 2
SPAN = (FRAMES - 1) * STRIDE + 1
VIDEOS = {256: (340, 48), 720: (1280, 12)}  # the width for each height, and the clips in an epoch
MEAN, STD = (0.45,) * 3, (0.225,) * 3
SAMPLE_RATE, UTTERANCES, BATCH_SECONDS = 16_000, 320, 200
MEL = {"n_fft": 400, "hop_length": 160, "n_mels": 80}
Loaders = dict[str, Iterable[Any]]


def write_video(path: Path, height: int, width: int, key_interval: int) -> Path:
    """H.264 with B-frames, of two layers that move apart, at a bit rate usual for its size."""
    scene = np.asarray(texture().resize((2 * width, 2 * height)))
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "g": str(key_interval), "b": str(4 * height * width)}
        stream = container.add_stream("libx264", FILE_RATE, options=options)
        stream.cctx.height, stream.cctx.width = height, width
        for number in range(FILE_FRAMES):
            y, x = (number * side // FILE_FRAMES // 2 for side in (height, width))
            pixels = scene[y : y + height, x : x + width].copy()
            pixels[y : y + height // 2, width // 4 : -width // 4] = scene[-height // 2 :, ::4]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return path


def by_pyav(path: str, start: int) -> torch.Tensor:
    with av.open(path) as container:
        stream, frames = container.streams.video[0], []
        stream.thread_count = 1
        container.seek(int(start / FILE_RATE / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            if round(frame.time * FILE_RATE) in range(start, start + SPAN, STRIDE):
                frames.append(frame.to_ndarray(format="rgb24", threads=1))
                if len(frames) == FRAMES:
                    break
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def by_decord(path: str, start: int) -> torch.Tensor:
    reader = importlib.import_module("decord").VideoReader(path, num_threads=1)
    frames = reader.get_batch(list(range(start, start + SPAN, STRIDE))).asnumpy()
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


def by_torchcodec(path: str, start: int) -> torch.Tensor:
    decoders = importlib.import_module("torchcodec.decoders")
    decoder = decoders.VideoDecoder(path, num_ffmpeg_threads=1, seek_mode="approximate")
    return decoder.get_frames_in_range(start, start + SPAN, STRIDE).data


class Mapped(torch.utils.data.Dataset[Any]):
    def __init__(self, function: Callable[[str], Any], paths: Sequence[str]) -> None:
        self.function, self.paths = function, paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> Any:
        return self.function(self.paths[number])


def clip_loaders(paths: list[str], workers: int, peers: dict[str, Any]) -> Loaders:
    steps = [
        transforms.ReadFile(),
        video.DecodeClip(FRAMES, stride=STRIDE),
        vision.RandomResizedCrop(224, interpolation=vision.Inter.PILLINEAR),
        vision.RandomHorizontalFlip(),
        vision.ToTensor(),
        vision.Normalize(MEAN, STD),
    ]
    rows = ml.NumpySlicesDataset({"clip": paths}, num_parallel_workers=workers)
    loaders: Loaders = {"mploader": rows.map(steps, "clip").batch(CLIPS_IN_BATCH)}
    geometry = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    augment = v2.Compose(geometry + floats)

    def sample(decode: Callable[[str, int], torch.Tensor], path: str) -> tuple[torch.Tensor]:
        return (augment(decode(path, random.randrange(FILE_FRAMES - SPAN + 1))),)

    for name, decode in peers.items():
        dataset = Mapped(functools.partial(sample, decode), paths)
        loaders[name] = DataLoader(dataset, CLIPS_IN_BATCH, shuffle=True, **with_workers(workers))
    return loaders


def write_speech(folder: Path) -> tuple[list[str], np.ndarray]:
    """FLAC files of 2 to 16 seconds that compress to about 60%, as read speech does."""
    rng, paths = np.random.default_rng(0), []
    seconds = rng.triangular(2, 15, 16, UTTERANCES).round(2)
    noise = np.convolve(rng.normal(0, 0.03, 20 * SAMPLE_RATE), np.hanning(8), "same")
    sound = noise * (1.1 + np.sin(np.arange(len(noise)) / 900))
    for number, length in enumerate(np.rint(seconds * SAMPLE_RATE).astype(int)):
        paths.append(str(folder / f"{number}.flac"))
        soundfile.write(paths[-1], sound[100 * number :][:length], SAMPLE_RATE)
    return paths, seconds


def by_torchaudio(paths: list[str], seconds: np.ndarray, workers: int, load: Any) -> Iterable[Any]:
    steps = importlib.import_module("torchaudio").transforms
    log_mel = torch.nn.Sequential(steps.MelSpectrogram(**MEL), steps.AmplitudeToDB(top_db=80))
    batches: list[list[int]] = [[]]
    for number in np.argsort(seconds).tolist():
        if (len(batches[-1]) + 1) * seconds[number] > BATCH_SECONDS:
            batches.append([])
        batches[-1].append(number)
    return DataLoader(
        Mapped(lambda path: log_mel(load(path)).T, paths),
        batch_sampler=batches,
        collate_fn=lambda rows: (torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),),
        **with_workers(workers),
    )


def by_lhotse(paths: list[str], workers: int) -> Iterable[Any]:
    lhotse, dataset = importlib.import_module("lhotse"), importlib.import_module("lhotse.dataset")
    cuts = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(path).to_cut() for path in paths)
    features = dataset.OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=80)))
    sampler = dataset.DynamicBucketingSampler(cuts, max_duration=BATCH_SECONDS, shuffle=True)

    class Batches(torch.utils.data.Dataset[Any]):
        def __getitem__(self, batch: Any) -> Any:
            return features(batch)

    return DataLoader(Batches(), None, sampler=sampler, **with_workers(workers))


def speech_loaders(folder: Path, workers: int) -> Loaders:
    paths, seconds = write_speech(folder)
    steps = [
        transforms.ReadFile(),
        audio.Decode(SAMPLE_RATE),
        audio.MelSpectrogram(**MEL),
        audio.AmplitudeToDB(),
    ]
    rows = ml.NumpySlicesDataset({"sound": paths, "seconds": seconds}, num_parallel_workers=workers)
    loaders: Loaders = {
        "mploader": rows.map(steps, "sound").batch_by_size(BATCH_SECONDS, size="seconds")
    }
    if is_installed("torchaudio"):
        loaders["torchaudio with soundfile"] = by_torchaudio(
            paths,
            seconds,
            workers,
            lambda p: torch.from_numpy(soundfile.read(p, dtype="float32")[0]),
        )
        if is_installed("torchcodec.decoders"):
            load = importlib.import_module("torchaudio").load
            loaders["torchaudio"] = by_torchaudio(paths, seconds, workers, lambda p: load(p)[0][0])
    if is_installed("lhotse"):
        loaders["lhotse"] = by_lhotse(paths, workers)
    return loaders


def rows(folder: Path, options: argparse.Namespace) -> Iterator[list[object]]:
    modules = {"decord2": "decord", "torchcodec": "torchcodec.decoders"}
    peers = {"PyAV": by_pyav, "decord2": by_decord, "torchcodec": by_torchcodec}
    for height, (width, count) in VIDEOS.items() if options.only != "speech" else ():
        peers = {
            name: peer for name, peer in peers.items() if is_installed(modules.get(name, "av"))
        }
        path = write_video(folder / f"{height}.mp4", height, width, options.key_interval)
        loaders = clip_loaders([str(path)] * count, options.workers, peers)
        yield from compared(f"Clips at {height} lines", loaders, options.workers)
    if options.only != "clips":
        loaders = speech_loaders(folder, options.workers)
        yield from compared("FLAC to log-mel, batched by seconds", loaders, options.workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="with 0, rates are of CPU seconds")
    parser.add_argument("--key-interval", type=int, default=60, help="frames between key frames")
    parser.add_argument("--only", choices=["clips", "speech"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        table(["Work", "Samples/s", "Peer", "Its samples/s", "Gain"], rows(Path(folder), options))


if __name__ == "__main__":
    main()
