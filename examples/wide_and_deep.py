"""Trains a small Wide&Deep model on click-through records.

python examples/wide_and_deep.py                    # on records that it makes up
python examples/wide_and_deep.py DIR --format h5    # on Criteo's, preprocessed
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import mploader as ml
from mploader import criteo

FIELDS = 39


class WideAndDeep(nn.Module):
    def __init__(self, vocabulary: int, width: int = 8) -> None:
        super().__init__()
        self.wide, self.embedding = nn.Embedding(vocabulary, 1), nn.Embedding(vocabulary, width)
        self.deep = nn.Sequential(nn.Linear(FIELDS * width, 64), nn.ReLU(), nn.Linear(64, 1))
        nn.init.zeros_(self.wide.weight)
        nn.init.normal_(self.embedding.weight, std=0.01)

    def forward(self, ids: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        weights = values.unsqueeze(2)
        wide = (self.wide(ids) * weights).sum(1)
        return wide + self.deep((self.embedding(ids) * weights).flatten(1))


def make_records(folder: Path, rows: int, lines: int) -> None:
    """Each field has 50 ids, and each id makes a click more or less likely."""
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 0.4, FIELDS * 50)
    for usage, records in (("train", rows // lines), ("test", max(rows // lines // 4, 1))):
        ids = rng.integers(50, size=(records, lines, FIELDS)) + 50 * np.arange(FIELDS)
        clicked = effects[ids].sum(2) > rng.logistic(1, size=(records, lines))
        columns = {
            "feat_ids": ids,
            "feat_vals": np.ones(ids.shape, "f4"),
            "label": clicked * np.float32(1),
        }
        ml.NumpySlicesDataset(columns).save(folder / f"{usage}.tfrecord")


def area_under_curve(scores: torch.Tensor, labels: torch.Tensor) -> float:
    clicked = labels[scores.argsort()].double()
    return float(((1 - clicked).cumsum(0) * clicked).sum() / (clicked.sum() * (1 - clicked).sum()))


def train(folder: Path, options: argparse.Namespace) -> None:
    shared = 1, options.batch_size, criteo.DataType(options.format), options.line_per_sample
    training, testing = (criteo.create_dataset(folder, mode, *shared) for mode in (True, False))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = WideAndDeep(options.vocabulary).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(1, options.epochs + 1):
        for ids, values, labels in training.to_device(device):
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids, values), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            pairs = [torch.hstack([model(x, w), y]) for x, w, y in testing.to_device(device)]
        auc = area_under_curve(*torch.cat(pairs).T)
        print(f"epoch {epoch}: loss {loss.item():.3f}, test AUC {auc:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_dir", nargs="?", type=Path)
    parser.add_argument("--format", choices=["tfrecord", "mindrecord", "h5"], default="tfrecord")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=1000)
    parser.add_argument("--line-per-sample", type=int, default=1000)
    parser.add_argument("--vocabulary", type=int, default=200_000, help="above the largest id")
    parser.add_argument("--rows", type=int, default=100_000, help="to make up, without data_dir")
    options = parser.parse_args()
    if options.data_dir:
        return train(options.data_dir, options)
    if options.format != "tfrecord":
        parser.error("--format describes data_dir, so give that too")
    with tempfile.TemporaryDirectory() as folder:
        make_records(Path(folder), options.rows, options.line_per_sample)
        return train(Path(folder), options)


if __name__ == "__main__":
    main()
