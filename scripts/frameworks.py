"""Trains under each framework, on each kind of data, with one rank and with two gloo ranks.

Each run must give every row once an epoch over all ranks, and a run that is resumed from the
framework's own checkpoint must give the batches that the whole run gave after it.

    python scripts/frameworks.py                        # everything
    python scripts/frameworks.py accelerate --ranks 2   # a part
"""

from __future__ import annotations

import argparse
import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset

import mploader as ml

ROWS, BATCH, EPOCHS = 24, 2, 3
KINDS = ["map", "stream", "pipeline", "filtered", "unsharded"]
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS = ROWS // BATCH // WORLD
RESUMED_AFTER = [2, STEPS, STEPS + 1, 2 * STEPS - 1]

Seen = list[list[int]]  # the rows of each step
Run = Callable[[str, Path, int | None], Seen]  # of a kind of data, maybe resumed after some steps


class Stream(IterableDataset):
    """Rows in an order that follows the epoch, if the framework tells it."""

    def __init__(self, rank: int = 0, world: int = 1) -> None:
        self.rank, self.world, self.epoch = rank, world, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return ROWS // self.world

    def __iter__(self):
        order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(self.epoch))
        return ({"n": n} for n in order.tolist()[self.rank :: self.world])


def dataset_of(kind: str, divided: bool):
    """A stream is ``divided`` among the ranks by itself unless the framework will do that."""
    if kind == "map":
        return [{"n": n} for n in range(ROWS)]
    if kind == "stream":
        return Stream(RANK, WORLD) if divided else Stream()
    if kind == "filtered":
        return ml.NumpySlicesDataset({"n": range(2 * ROWS)}).filter(lambda n: n < ROWS).shard()
    rows = ml.NumpySlicesDataset({"n": range(ROWS)})
    return rows if kind == "unsharded" else rows.shard()


def loader_of(kind: str, divided: bool, **options) -> ml.DataLoader:
    dataset = dataset_of(kind, divided)
    if isinstance(dataset, ml.Dataset):
        return ml.DataLoader(dataset, BATCH, as_dict=True)
    shuffle = kind == "map" and not options.get("sampler")
    return ml.DataLoader(dataset, BATCH, shuffle=shuffle, num_workers=1, **options)


def with_accelerate(kind: str, folder: Path, after: int | None) -> Seen:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader, seen = accelerator.prepare(loader_of(kind, divided=False)), []
    accelerator.register_for_checkpointing(loader)
    if after:
        accelerator.load_state(folder / str(after))
    for _ in range((after or 0) // STEPS, EPOCHS):
        for batch in loader:
            seen.append(batch["n"].tolist())
            if not after and len(seen) in RESUMED_AFTER:
                accelerator.save_state(folder / str(len(seen)))
    return seen


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, n: torch.Tensor) -> dict[str, torch.Tensor]:
        self.seen.append(n.tolist())
        return {"loss": self.weight * n.sum(), "logits": n}


def with_trainer(kind: str, folder: Path, after: int | None) -> Seen:
    import transformers

    ml.install()
    settings = transformers.TrainingArguments(
        folder / "resumed" if after else folder,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=5,
        num_train_epochs=EPOCHS,
        save_steps=1,
        save_only_model=True,  # Transformers 4 cannot load an optimizer on several CPU ranks
        dataloader_num_workers=1,
        dataloader_pin_memory=False,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    trainer = transformers.Trainer(model := Model(), settings, None, dataset_of(kind, False))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(after and str(folder / f"checkpoint-{after}"))
    seen = list(model.seen)
    if kind == "unsharded" and not after:
        _, predicted = trainer.predict(dataset_of(kind, False)).predictions
        assert predicted.tolist() == list(range(ROWS)), predicted
    return seen


def with_lightning(kind: str, folder: Path, after: int | None) -> Seen:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def train_dataloader(self) -> ml.DataLoader:
            return loader_of(kind, divided=True)

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.1)

    saves = (
        [] if after else [ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)]
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp" if WORLD > 1 else "auto",
        devices=WORLD,
        max_epochs=EPOCHS,
        callbacks=saves,
        logger=False,
        enable_checkpointing=bool(saves),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module := Module(), ckpt_path=after and folder / f"step={after}.ckpt")
    return module.model.seen


def with_dcp(kind: str, folder: Path, after: int | None) -> Seen:
    """As torchtitan does: a count of steps, and the loader as one of the checkpoint's parts."""
    import torch.distributed.checkpoint as dcp

    sampler = DistributedSampler(range(ROWS), WORLD, RANK) if kind == "map" else None
    loader, seen = loader_of(kind, divided=True, sampler=sampler), []
    if after:
        dcp.load({"loader": loader}, checkpoint_id=folder / str(after))
    while (after or 0) + len(seen) < EPOCHS * STEPS:
        for batch in loader:
            seen.append(batch["n"].tolist())
            if not after and len(seen) in RESUMED_AFTER:
                dcp.save({"loader": loader}, checkpoint_id=folder / str(len(seen)))
    return seen


FRAMEWORKS: dict[str, Run] = {
    "accelerate": with_accelerate,
    "trainer": with_trainer,
    "lightning": with_lightning,
    "dcp": with_dcp,
}


def of_all_ranks(seen: Seen) -> list[Seen]:
    gathered = [seen] * WORLD
    if WORLD > 1:
        dist.all_gather_object(gathered, seen)
    return gathered


def faults(run: Run, kind: str, folder: Path) -> list[str]:
    torch.manual_seed(0)
    whole, found = of_all_ranks(run(kind, folder, None)), []
    for epoch in range(EPOCHS):
        steps = slice(epoch * STEPS, (epoch + 1) * STEPS)
        rows = sorted(n for seen in whole for batch in seen[steps] for n in batch)
        if rows != list(range(ROWS)):
            found.append(f"epoch {epoch} gave {rows}")
    for after in RESUMED_AFTER:
        torch.manual_seed(0)
        if (rest := of_all_ranks(run(kind, folder, after))) != [seen[after:] for seen in whole]:
            found.append(f"after step {after} came {rest[-1]}, and not {whole[-1][after:]}")
    return found


def unless_refused(run: Run, kind: str, folder: Path) -> list[str]:
    try:
        run(kind, folder, None)
    except ValueError as error:
        return [] if "Add shard()" in str(error) else [str(error)]
    return ["every rank trained on all the rows"]


def as_a_rank(names: list[str], kinds: list[str], folder: Path) -> bool:
    if WORLD > 1:
        dist.init_process_group("gloo")
    passed = True
    for name in names:
        for kind in kinds:
            undivided = kind == "unsharded" and WORLD > 1
            if undivided and name == "dcp":
                continue  # no framework is there to divide it
            check = unless_refused if undivided and name == "lightning" else faults
            found = check(FRAMEWORKS[name], kind, folder / name / kind)
            passed &= not found
            if RANK == 0:
                print(f"{name}, {kind}, {WORLD} rank(s):", "\n  ".join(found) or "ok", flush=True)
    if WORLD > 1:
        dist.barrier()
        os._exit(not passed)  # under torch 2.6, ending a gloo group can hang
    return passed


def launch(name: str, kinds: list[str], world: int) -> bool:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    job |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONWARNINGS": "ignore"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve(), name, "--rank-in", folder]
        processes = []
        for rank in range(world):
            place = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": world,
                "LOCAL_WORLD_SIZE": world,
            }
            given = {key: str(value) for key, value in (job | (place if world > 1 else {})).items()}
            processes.append(
                subprocess.Popen([*command, "--kinds", *kinds], env=os.environ | given)
            )
        return not any([process.wait() for process in processes])  # noqa: C419


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("frameworks", nargs="*", help=f"any of {', '.join(FRAMEWORKS)}")
    parser.add_argument("--ranks", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.frameworks or list(FRAMEWORKS)
    if options.rank_in:
        return as_a_rank(names, options.kinds, options.rank_in)
    results = [launch(name, options.kinds, world) for name in names for world in options.ranks]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
