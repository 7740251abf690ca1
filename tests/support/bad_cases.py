"""Data with bad samples in it, for both fronts."""

import io

import numpy as np
from PIL import Image


class Numbers:
    """Row ``i`` is ``i``, unless it is among the ``bad``."""

    def __init__(self, length, bad=(), error=OSError):
        self.length, self.bad, self.error, self.reads = length, set(bad), error, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return fail_on(self.bad, self.error)(index)


def fail_on(bad, error=OSError):
    def check(number):
        if int(number) in bad:
            raise error(f"row {int(number)} is rotten")
        return number

    return check


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def image_folder(root, count=100, cut=13, empty=57):
    """A class for each JPEG, so that a label names its file. Returns the two bad files."""
    rng, paths = np.random.default_rng(0), []
    for number in range(count):
        file = io.BytesIO()
        Image.fromarray(rng.integers(256, size=(48, 48, 3), dtype=np.uint8)).save(file, "JPEG")
        data = file.getvalue()
        paths.append(path := root / f"{number:03d}" / "image.jpg")
        path.parent.mkdir()
        path.write_bytes({cut: data[: len(data) // 2], empty: b""}.get(number, data))
    return [str(paths[cut]), str(paths[empty])]
