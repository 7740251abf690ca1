"""The choices that the audio transforms offer. Wherever one is taken, so is its name."""

from mploader.declared import Option


class WindowType(Option):
    """The periodic window that each frame is multiplied by. Kaiser's has a beta of 12.

    Example:
        >>> audio.WindowType("hann") is audio.WindowType.HANN
        True
    """

    BARTLETT, BLACKMAN, HAMMING, HANN, KAISER = range(5)


class BorderType(Option):
    """What a sound is padded with, so that its first and last frames are centred on its ends.

    ``CONSTANT`` is zeros, and ``EDGE`` repeats the outermost sample. ``REFLECT`` mirrors the sound
    without repeating that sample, and ``SYMMETRIC`` mirrors it with it.

    Example:
        >>> audio.BorderType("reflect").name
        'REFLECT'
    """

    CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


class MelType(Option):
    """The mel scale: ``HTK`` is logarithmic throughout, and ``SLANEY`` is linear below 1 kHz.

    Example:
        >>> audio.MelType("slaney").name
        'SLANEY'
    """

    HTK, SLANEY = range(2)


class NormType(Option):
    """The mel filters' heights: ``NONE`` makes each 1, and ``SLANEY`` gives each an area of 1.

    Example:
        >>> audio.NormType("slaney").name
        'SLANEY'
    """

    NONE, SLANEY = range(2)


class NormMode(Option):
    """The scale of a cosine transform: ``ORTHO`` is orthonormal, and ``NONE`` is twice the sums.

    Example:
        >>> audio.NormMode("ortho").name
        'ORTHO'
    """

    NONE, ORTHO = range(2)


class ScaleType(Option):
    """What a spectrogram holds. A tenfold ``POWER`` is 10 decibels, and a ``MAGNITUDE`` 20.

    Example:
        >>> audio.AmplitudeToDB(audio.ScaleType.MAGNITUDE)(np.float32([[10]])).round().tolist()
        [[20.0]]
    """

    MAGNITUDE, POWER = range(2)


class ResampleMethod(Option):
    """The window of the resampling filter: Hann's for ``SINC_INTERPOLATION``, or Kaiser's.

    Example:
        >>> audio.ResampleMethod("kaiser_window").name
        'KAISER_WINDOW'
    """

    SINC_INTERPOLATION, KAISER_WINDOW = range(2)
