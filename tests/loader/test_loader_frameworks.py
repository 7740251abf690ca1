import os
import runpy
import socket
import sys
from unittest import mock

import pytest
import torch
from conftest import ROOT, workers_alive
from loader_cases import Made, assert_same
from torch.utils import data

import mploader
from mploader.loader.iterators import LoaderIterator

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def delivered(monkeypatch):
    """The batches that our iterators have given."""
    batches, original = [], LoaderIterator.__next__

    def record(self):
        batches.append(original(self))
        return batches[-1]

    monkeypatch.setattr(LoaderIterator, "__next__", record)
    with mock.patch.dict(os.environ):  # the frameworks leave their settings there
        yield batches
    mploader.uninstall()


def test_the_example_trains_to_identical_weights(capsys, delivered):
    runpy.run_path(str(ROOT / "examples" / "same_weights.py"), run_name="__main__")
    assert "identical" in capsys.readouterr().out
    assert len(delivered) == 2 * 16


def test_install_reaches_loaders_that_exist_and_can_be_undone(delivered):
    loader = data.DataLoader(range(6), 2, num_workers=1)
    expected = list(loader)
    mploader.install()
    mploader.install()
    assert_same(list(loader), expected)
    persistent = data.DataLoader(range(6), 2, num_workers=1, persistent_workers=True)
    assert_same([*persistent, *persistent], 2 * expected)
    assert len(delivered) == 9
    mploader.uninstall()
    assert not isinstance(iter(loader), LoaderIterator)
    assert isinstance(iter(mploader.DataLoader(range(6))), LoaderIterator)


def test_accelerate_runs_on_our_iterator_also_after_skipping(delivered):
    accelerate = pytest.importorskip("accelerate")

    def run():
        torch.manual_seed(0)
        loader = data.DataLoader(Made(lambda i: i + torch.rand(2)), 4, True, num_workers=2)
        prepared = accelerate.Accelerator(cpu=True).prepare(loader)
        return [*prepared, *accelerate.skip_first_batches(prepared, 2)]

    expected = run()
    mploader.install()
    assert_same(run(), expected)
    assert len(delivered) == 6 + 4


def test_accelerate_neither_repeats_nor_rebatches_a_pipeline(delivered):
    accelerate = pytest.importorskip("accelerate")
    pipeline = mploader.NumpySlicesDataset({"x": list(range(10))}, shuffle=False)
    loader = mploader.DataLoader(pipeline, 5, num_workers=2)
    prepared = accelerate.Accelerator(cpu=True).prepare(loader)
    assert [x.tolist() for (x,) in prepared] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 1)

    def forward(self, input_ids, labels):
        return {"loss": (self.embedding(input_ids).mean((1, 2)) - labels).square().mean()}


def test_the_hugging_face_trainer_runs_on_our_iterator_to_the_same_weights(
    delivered, tmp_path, monkeypatch
):
    # Transformers would take the checkout's kernels/ folder for the package of that name.
    monkeypatch.setitem(sys.modules, "kernels", None)
    transformers = pytest.importorskip("transformers")
    rows = [{"input_ids": list(range(1, 2 + i % 7)), "labels": i / 16} for i in range(16)]

    def pad(samples):
        ids = [torch.tensor(sample["input_ids"]) for sample in samples]
        labels = torch.tensor([sample["labels"] for sample in samples])
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        return transformers.BatchEncoding({"input_ids": padded, "labels": labels})

    def train():
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=0.1,
            dataloader_num_workers=2,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        transformers.Trainer(model := Scorer(), arguments, pad, rows).train()
        return model.embedding.weight

    expected = train()
    mploader.install()
    assert_same(train(), expected)
    assert len(delivered) == 16


def test_lightning_keeps_our_class_when_it_adds_its_sampler(delivered, monkeypatch):
    lightning = pytest.importorskip("lightning")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def train_dataloader(self):
            options = {"num_workers": "auto", "persistent_workers": True}
            return mploader.DataLoader(range(8), 2, shuffle=True, **options)

        def training_step(self, batch):
            loader = self.trainer.train_dataloader
            seen.append((type(loader), type(loader.sampler)))
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    try:
        lightning.Trainer(accelerator="cpu", strategy="ddp", max_epochs=2, **quiet).fit(Model())
    finally:
        torch.distributed.destroy_process_group()
    assert set(seen) == {(mploader.DataLoader, data.DistributedSampler)}
    epochs = torch.cat(delivered).view(2, 8)
    assert epochs.sort().values.tolist() == [list(range(8))] * 2
    assert not torch.equal(*epochs)
    assert not workers_alive()
