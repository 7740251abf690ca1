"""Classify texts with a bag of word embeddings, in batches of similar length.

python examples/text_classification.py                  # on made-up reviews
python examples/text_classification.py --csv news.csv   # with the columns "label" and "text"
"""

from __future__ import annotations

import argparse
import csv
import random
import tempfile
from pathlib import Path

import numpy as np
import torch

import mploader as ml
from mploader import text

PAD = 0


def write_reviews(path: Path, count: int = 4000) -> None:
    rng = random.Random(0)
    filler = ["the", "film", "was", "and", "its", "plot", "cast", "quite", "rather", "overall,"]
    telling = {"good": ["Superb", "moving", "witty!"], "bad": ["Dull", "clumsy", "tedious."]}
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["label", "text"])
        for label in rng.choices(list(telling), k=count):
            length = int(3 * 40 ** rng.random())
            words = rng.choices(filler, k=length) + rng.choices(telling[label], k=1 + length // 8)
            writer.writerow([label, " ".join(rng.sample(words, len(words)))])


class Classifier(torch.nn.Module):
    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.mean_embedding = torch.nn.EmbeddingBag(words, 32, padding_idx=PAD)
        self.linear = torch.nn.Linear(32, classes)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.linear(self.mean_embedding(ids))


def run(path: Path, epochs: int) -> None:
    rows = ml.CSVDataset(path, columns_list=["text", "label"], shuffle=False)
    tokens = rows.map([text.BasicTokenizer(lower_case=True), text.Truncate(256)], "text")
    train, test = tokens.split([0.9, 0.1])
    words = train.build_vocab("text", top_k=50_000, special_tokens=["<pad>", "<unk>"])
    classes = rows.build_vocab("label")

    def batches(part: ml.Dataset) -> ml.Dataset:
        ids = part.map(text.Lookup(words, "<unk>"), "text")
        ids = ids.map(text.Lookup(classes, data_type=np.int64), "label")
        # Short texts come in larger batches, and none is padded far past its own length.
        return ids.bucket_batch_by_length(
            "text", [16, 32, 64], [128, 64, 32, 16], pad_info={"text": ([None], PAD)}
        )

    training = batches(train.shuffle(10_000)).create_tuple_iterator(output_numpy=False)
    testing = batches(test).create_tuple_iterator(output_numpy=False)
    model = Classifier(len(words), len(classes))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in range(epochs):
        for ids, labels in training:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(ids), labels).backward()
            optimizer.step()
        with torch.no_grad():
            right = torch.cat([model(ids).argmax(1) == labels for ids, labels in testing])
        print(f"epoch {epoch}: test accuracy {right.float().mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    torch.manual_seed(0)
    ml.config.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if options.csv is None:
            write_reviews(Path(folder, "reviews.csv"))
        run(options.csv or Path(folder, "reviews.csv"), options.epochs)


if __name__ == "__main__":
    main()
