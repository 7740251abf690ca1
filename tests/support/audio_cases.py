"""Audio transforms beside torchaudio's. Run this with torchaudio installed to record its values."""

from pathlib import Path

import numpy as np

RECORDED = Path(__file__).parents[1] / "audio/torchaudio.npz"
WINDOWS = ("bartlett", "blackman", "hamming", "kaiser")
SPEECH = {"n_fft": 512, "win_length": 400, "hop_length": 160, "n_mels": 23, "f_min": 20}
KAISER = {"lowpass_filter_width": 16, "rolloff": 0.9}
# The class, the arguments that both take, and those that only we take, with torchaudio's for them.
CASES = [
    ("Spectrogram", {}, {}, {}),
    ("Spectrogram", {"n_fft": 42, "hop_length": 99, "power": 1.0, "onesided": False}, {}, {}),
    ("Spectrogram", {"n_fft": 33, "hop_length": 300, "pad": 7, "onesided": False}, {}, {}),
    ("Spectrogram", {"n_fft": 16, "hop_length": 99, "normalized": True, "center": False}, {}, {}),
    ("Spectrogram", {"n_fft": 16, "hop_length": 99, "power": 1.5, "pad_mode": "constant"}, {}, {}),
    *[("Spectrogram", {"n_fft": 16, "hop_length": 500}, {"window": w}, w) for w in WINDOWS],
    ("MelSpectrogram", {}, {}, {}),
    ("MelSpectrogram", SPEECH | {"f_max": 7600, "norm": "slaney", "mel_scale": "slaney"}, {}, {}),
    ("MelSpectrogram", {"sample_rate": 22_050, "n_fft": 1024, "n_mels": 20}, {}, {}),
    ("MFCC", {}, {}, {}),
    ("MFCC", {"n_mfcc": 13, "norm": None, "log_mels": True, "melkwargs": SPEECH}, {}, {}),
    ("AmplitudeToDB", {"top_db": None}, {}, {}),
    ("AmplitudeToDB", {"stype": "magnitude"}, {}, {"top_db": 80}),
    ("Resample", {"orig_freq": 44_100, "new_freq": 16_000}, {}, {}),
    ("Resample", {"orig_freq": 8000, "new_freq": 9000}, {}, {}),
    (
        "Resample",
        {"orig_freq": 48_000, "new_freq": 8000} | KAISER,
        {"resample_method": "kaiser_window"},
        {"resampling_method": "sinc_interp_kaiser"},
    ),
]


def input_of(name):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 3701))
    if name == "AmplitudeToDB":
        return (10 ** (noise[:, :60].reshape(2, 6, 10) * 24 - 2)).astype(np.float32)
    chirp = 0.4 * np.sin(np.arange(3701) ** 2 / 3000)
    return (noise * [[0.1], [0.01]] + chirp)[:, : 901 if name == "Resample" else None].astype("f4")


if __name__ == "__main__":
    import torch
    import torchaudio

    results = []
    for name, shared, _, theirs in CASES:
        if theirs in WINDOWS:
            theirs = {"window_fn": getattr(torch, f"{theirs}_window")}
        transform = getattr(torchaudio.transforms, name)(**shared, **theirs)
        results.append(transform(torch.from_numpy(input_of(name))).numpy())
    np.savez_compressed(RECORDED, *results)
