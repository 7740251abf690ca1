import numpy as np
import pytest
import torch
from loader_cases import assert_same
from torch.utils import data

import mploader
from mploader import DataLoader, vision

pytestmark = pytest.mark.filterwarnings("ignore")


class Records(data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        if index == 4:
            raise KeyError(index)
        return {"x": torch.rand(2), "name": str(index)}


def outcomes(loader):
    torch.manual_seed(0)
    batches, seen = iter(loader), []
    for _ in range(len(batches)):
        try:
            seen.append([next(batches), torch.rand(1)])
        except KeyError:
            seen.append("failed")
    assert next(batches, None) is None
    return seen


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_and_errors_are_torchs(workers):
    ours = DataLoader(Records(), 2, True, num_workers=workers, device="cpu")
    assert_same(outcomes(ours), outcomes(data.DataLoader(Records(), 2, True, num_workers=workers)))


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_arrive_on_the_device(workers):
    batch = next(iter(DataLoader(Records(), 2, num_workers=workers, device="meta")))
    assert batch["x"].is_meta
    assert batch["name"] == ["0", "1"]


def test_a_pipelines_offloaded_steps_run_on_the_device():
    images = np.arange(4 * 2 * 2 * 3, dtype=np.uint8).reshape(4, 2, 2, 3)
    rows = mploader.NumpySlicesDataset({"image": images}, shuffle=False)
    rows = rows.map([vision.Rescale(0.5, 1.0), vision.HWC2CHW()], "image", offload=True)
    loader = DataLoader(rows, 4, device="cpu")
    ((batch,),) = loader
    np.testing.assert_allclose(batch, images.transpose(0, 3, 1, 2) * 0.5 + 1)
    collated = DataLoader(rows, 4, collate_fn=data.default_collate, device="meta")
    assert next(iter(collated))[0].is_meta


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(RuntimeError, match="no CUDA device"):
        iter(DataLoader(Records(), device="cuda"))
