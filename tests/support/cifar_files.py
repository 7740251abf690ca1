"""CIFAR files for tests, with the answers that they should give."""

import numpy as np


def write_cifar(folder, counts, label_columns=1):
    """``counts`` gives each file name's records. Returns HWC images and labels, in name order."""
    rng = np.random.default_rng(len(counts))
    images, labels = [], []
    for name in sorted(counts):
        images.append(rng.integers(0, 256, (counts[name], 32, 32, 3), np.uint8))
        labels.append(rng.integers(0, 10, (counts[name], label_columns), np.uint8))
        with open(folder / name, "wb") as file:
            for image, label in zip(images[-1], labels[-1], strict=True):
                file.write(label.tobytes() + b"".join(image[..., c].tobytes() for c in range(3)))
    return np.concatenate(images), np.concatenate(labels).astype(np.uint32)
