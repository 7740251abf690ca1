"""Data-parallel training that can be killed at any step and resumed on another number of ranks.

    torchrun --nproc-per-node 2 examples/ddp_resume.py run --die-at-step 7
    torchrun --nproc-per-node 3 examples/ddp_resume.py run

The checkpoint counts how often each row was trained on, and the end of the run prints that.
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import mploader as ml

ROWS, FEATURES, BATCH = 203, 8, 5


def make_dataset() -> ml.Dataset:
    x = np.random.default_rng(0).normal(size=(ROWS, FEATURES)).astype(np.float32)
    rows = ml.NumpySlicesDataset({"x": x, "y": x.sum(axis=1), "row": np.arange(ROWS)})
    ours = rows.shard(padded_column="padded")
    return ours.map(lambda x: x + np.float32(np.random.normal(0, 0.01)), "x").batch(BATCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--die-at-step", type=int, help="kill every rank there, as a crash would")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(FEATURES, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    batches = make_dataset().to_device(device).create_tuple_iterator()
    seen = torch.zeros(ROWS, dtype=torch.int64)

    args.folder.mkdir(exist_ok=True)
    path = args.folder / "checkpoint.pt"
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        batches.load_state_dict(saved["data"])  # rank 0's state serves every rank
        seen = saved["seen"]

    step = 0
    while batches.epoch < args.epochs:
        for x, y, row, padded in batches:
            if step == args.die_at_step:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            loss = ((model(x)[:, 0] - y) ** 2 * ~padded).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1

            counts = torch.bincount(row[~padded].cpu(), minlength=ROWS)
            dist.all_reduce(counts)
            seen += counts
            if dist.get_rank() == 0:
                state = {"model": model.state_dict(), "data": batches.state_dict(), "seen": seen}
                torch.save(state, path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)

    if dist.get_rank() == 0:
        print(f"each row was seen from {int(seen.min())} to {int(seen.max())} times")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
