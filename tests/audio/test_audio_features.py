"""Spectrograms, resampling and masks, beside torchaudio's recorded values and a plain FFT."""

import numpy as np
import pytest
from audio_cases import CASES, RECORDED, input_of

import mploader as ml
from mploader import audio


@pytest.mark.parametrize("number", range(len(CASES)))
def test_values_are_torchaudios(number):
    name, shared, ours, _ = CASES[number]
    with np.load(RECORDED) as recorded:
        expected = recorded[f"arr_{number}"]
    result = getattr(audio, name)(**shared, **ours)(input_of(name))
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, 1e-4, 2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("n_fft", "frames"), [(18, 16), (240, 17), (2048, 40), (22, 40), (400, 1)])
def test_every_bin_of_every_frame_is_a_plain_fourier_transforms(n_fft, frames):
    signal = np.random.default_rng(1).normal(size=n_fft + 7 * frames - 1).astype(np.float32)
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(n_fft) / n_fft)
    expected = [abs(np.fft.rfft(signal[7 * t :][:n_fft] * window)) for t in range(frames)]
    result = audio.Spectrogram(n_fft, hop_length=7, power=1, center=False)(signal)
    np.testing.assert_allclose(result.T, expected, atol=5e-5)


def test_steps_after_a_batch_treat_each_sound_alone_and_leave_the_source_as_it_was():
    loudness = np.float32([[1], [1e-3], [0]])
    sounds = np.random.default_rng(2).normal(size=(3, 4000)).astype(np.float32) * loudness
    before, steps = sounds.copy(), [audio.MelSpectrogram(n_mels=20), audio.AmplitudeToDB(top_db=20)]
    rows = ml.NumpySlicesDataset({"sound": sounds}, shuffle=False)
    for each in (steps, audio.MFCC()):
        ((early,),), ((late,),) = rows.map(each).batch(3), rows.batch(3).map(each)
        np.testing.assert_allclose(early, late, atol=1e-3)
    list(ml.NumpySlicesDataset(sounds.reshape(3, 40, 100)).map(audio.AmplitudeToDB()))
    assert np.array_equal(sounds, before)


@pytest.mark.parametrize("iid", [False, True])
def test_masks_are_runs_of_random_width_and_place(iid):
    ml.config.set_seed(3)
    rows = ml.NumpySlicesDataset(np.ones((150, 2, 12, 9), np.float32))
    for step, axis, most in [
        (audio.FrequencyMasking(iid, 5, mask_value=-1), 2, 4),
        (audio.TimeMasking(iid, 100, mask_value=-1), 3, 8),  # wider than the spectrogram
    ]:
        ((batch,),) = rows.map(step).batch(150)
        masked = (batch == -1).all(axis=5 - axis)
        assert np.array_equal(masked, (batch != 1).any(axis=5 - axis))
        assert (np.diff(masked, prepend=False, append=False).sum(axis=2) <= 2).all()
        assert set(masked.sum(axis=2).ravel()) == set(range(most + 1))
        assert len(set(masked.argmax(axis=2).ravel())) > 5
        assert np.array_equal(masked[:, 0], masked[:, 1]) != iid


def test_bad_rows_and_arguments_are_refused():
    with pytest.raises(TypeError, match=r"Is audio.Decode\(\) missing"):
        audio.MelSpectrogram()(np.zeros(999, np.uint8))
    with pytest.raises(ValueError, match="it has 200 samples, and a frame of 400 needs 201"):
        audio.Spectrogram()(np.zeros(200))
    with pytest.raises(ValueError, match="limit"):
        audio.Spectrogram(1 << 16, hop_length=1)(np.zeros(1 << 16))
    with pytest.raises(ValueError, match="ends at 5"):
        audio.TimeMasking(False, 3, 2)(np.zeros((4, 4)))
    with pytest.raises(ValueError, match="whole number"):
        audio.Resample(44_100, 5512.5)
    with pytest.raises(ValueError, match="n_mfcc"):
        audio.MFCC(n_mfcc=41, melkwargs={"n_mels": 40})
