"""Trains one small model twice, with torch's loader and with mploader's, and compares the weights.

Shuffling, augmentation in the workers and dropout are all random, and the weights still come out
identical.
"""

import random

import numpy as np
import torch
from torch import nn

import mploader


class NoisyStripes(torch.utils.data.Dataset):
    """Images whose stripes give the class, augmented from each of the three global generators."""

    def __len__(self):
        return 500

    def __getitem__(self, index):
        label = index % 4
        image = np.zeros((1, 32, 32), np.float32)
        image[:, :: label + 2] = random.uniform(0.5, 1.5)
        image = np.roll(image, np.random.randint(8), axis=1)
        return torch.from_numpy(image) + 0.3 * torch.randn(1, 32, 32), label


def train(loader_class):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 5, stride=2), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(784, 4)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = loader_class(NoisyStripes(), batch_size=32, shuffle=True, num_workers=2)
    for epoch in range(2):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"{loader_class.__module__.partition('.')[0]}: epoch {epoch}, loss {loss.item():.8f}")
    return model.state_dict()


def main():
    theirs, ours = train(torch.utils.data.DataLoader), train(mploader.DataLoader)
    if not all(torch.equal(theirs[name], ours[name]) for name in theirs):
        raise SystemExit("The weights differ.")
    print("The weights are identical.")


if __name__ == "__main__":
    main()
