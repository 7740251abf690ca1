"""States that commit b4a3af5 wrote go on with the batches that it gave."""

import io
import lzma

import pytest
import torch
from released.loader import make

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize("case", make.CASES)
def test_a_released_state_resumes_exactly(case):
    file = io.BytesIO(lzma.decompress(make.FILE.read_bytes()))
    run = torch.load(file, weights_only=True)[case]
    assert len(run["states"]) == 3
    for saved in run["states"]:
        loader, done = make.build(case, 99), saved["done"]
        loader.load_state_dict(saved["state"])
        assert list(make.batches(loader, done // run["steps"])) == run["batches"][done:]
