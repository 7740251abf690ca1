"""Sound files, spectrograms and their augmentation. Time is always a row's last axis."""

# The public names. Type checkers read this list, and so does lazy_loader in __init__.py.
from .decoding import Decode as Decode
from .masking import FrequencyMasking as FrequencyMasking
from .masking import TimeMasking as TimeMasking
from .options import BorderType as BorderType
from .options import MelType as MelType
from .options import NormMode as NormMode
from .options import NormType as NormType
from .options import ResampleMethod as ResampleMethod
from .options import ScaleType as ScaleType
from .options import WindowType as WindowType
from .resampling import Resample as Resample
from .spectrograms import MFCC as MFCC
from .spectrograms import AmplitudeToDB as AmplitudeToDB
from .spectrograms import MelSpectrogram as MelSpectrogram
from .spectrograms import Spectrogram as Spectrogram
