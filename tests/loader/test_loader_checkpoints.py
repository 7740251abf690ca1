"""A loader's state in JSON and in the checkpoints of frameworks, and pipelines inside those."""

import io
import itertools
import json
import os
import runpy
import socket
import sys
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from conftest import ROOT
from loader_cases import Made, assert_same
from torch.utils import data

import mploader as ml
from mploader import extras

pytestmark = pytest.mark.filterwarnings("ignore")
MATRIX = ROOT / "scripts" / "frameworks.py"


@pytest.fixture(autouse=True)
def uninstalled():
    with mock.patch.dict(os.environ):  # the frameworks leave their settings there
        yield
    ml.uninstall()


def through_json(loader, resumed, _):
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))


def through_dcp(loader, resumed, folder):
    dcp.save({"loader": loader}, checkpoint_id=folder)
    dcp.load({"loader": resumed}, checkpoint_id=folder)


def noisy(workers):
    return ml.DataLoader(Made(lambda n: n + torch.rand(()), 12), 2, True, num_workers=workers)


def skipping():
    rows = ml.NumpySlicesDataset({"n": range(13)}, shuffle=False, num_parallel_workers=0)
    return ml.DataLoader(rows.map(lambda n: n + 0 // (int(n) - 1)), 2, on_error="skip")


@pytest.mark.parametrize("carry", [through_json, through_dcp])
@pytest.mark.parametrize("make", [lambda: noisy(0), lambda: noisy(2), skipping])
def test_a_state_survives(carry, make, tmp_path):
    loader, resumed = make(), make()
    list(itertools.islice(batches := iter(loader), 2))
    carry(loader, resumed, tmp_path)
    rest = list(batches)
    assert len(rest) == 4
    assert_same(list(resumed), rest)


class Placed(data.IterableDataset):
    def __init__(self, state):
        self.state = state

    def __iter__(self):
        return iter(range(9))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def reloaded(state, carry):
    next(iter(loader := ml.DataLoader(Placed(state))))
    resumed = ml.DataLoader(dataset := Placed(None))
    resumed.load_state_dict(carry(loader.state_dict()))
    iter(resumed)
    return dataset.state


def test_a_datasets_own_state_keeps_its_types():
    state = {3: (b"\0", {1}), "dict": [2**80, np.float32(1.5), np.arange(2), torch.ones(1).half()]}
    assert repr(reloaded(state, lambda saved: json.loads(json.dumps(saved)))) == repr(state)
    assert reloaded({"at": Fraction(1, 3)}, dict) == {"at": Fraction(1, 3)}


def test_an_object_in_a_state_does_not_get_past_weights_only():
    def carry(saved):
        torch.save(saved, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    with pytest.raises(Exception, match="Fraction"):
        reloaded({"at": Fraction(1, 3)}, carry)


def test_accelerate_keeps_our_options_without_install_and_after_skipping():
    accelerate = pytest.importorskip("accelerate")
    loader = ml.DataLoader(Made(lambda n: n + 0 // (n - 5), 9), 2, on_error="skip")
    prepared = accelerate.Accelerator(cpu=True).prepare(loader)
    assert torch.cat(list(prepared)).tolist() == [0, 1, 2, 3, 4, 6, 7, 8]
    assert [bad.index for bad in loader.bad_samples()] == [5]
    for source in (loader, prepared):
        assert torch.cat(list(accelerate.skip_first_batches(source, 2))).tolist() == [4, 6, 7, 8]


def test_a_pipeline_gives_dicts_if_asked():
    rows = ml.NumpySlicesDataset({"n": range(2), "text": ["a", "b"]}, shuffle=False)
    assert next(iter(ml.DataLoader(rows, 2, as_dict=True)))["n"].tolist() == [0, 1]
    (samples,) = ml.DataLoader(rows, 2, collate_fn=list, as_dict=True)
    assert [type(sample["text"]) for sample in samples] == [str, str]
    with pytest.raises(ValueError, match="as_dict is for a pipeline"):
        ml.DataLoader(range(2), as_dict=True)


def test_torchs_class_takes_a_pipeline_only_while_installed():
    init, rows = data.DataLoader.__init__, ml.NumpySlicesDataset({"n": range(4)})
    ml.install()
    assert [n.tolist() for (n,) in data.DataLoader(rows, 2, False)] == [[0, 1], [2, 3]]
    ml.uninstall()
    assert data.DataLoader.__init__ is init


def test_the_trainer_takes_a_pipeline_and_resumes_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # the checkout has a folder of that name
    pytest.importorskip("transformers")
    run = runpy.run_path(str(MATRIX))["with_trainer"]
    whole = run("unsharded", tmp_path, None)
    assert sorted(np.ravel(whole[12:24])) == list(range(24))
    assert run("unsharded", tmp_path, 15) == whole[15:]


def test_two_ranks_resume_under_accelerate_and_share_a_shard(run_script, tmp_path):
    pytest.importorskip("accelerate")
    source = """
        import os, pathlib, runpy, sys, numpy as np, torch, torch.distributed as dist
        import accelerate, mploader as ml, mploader.loader
        from torch.distributed.device_mesh import init_device_mesh

        rank = int(os.fork() == 0)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        matrix, folder = runpy.run_path(sys.argv[1]), pathlib.Path(sys.argv[2])
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        for name, kind in [("accelerate", "stream"), ("accelerate", "pipeline"), ("dcp", "map")]:
            assert not matrix["faults"](matrix["FRAMEWORKS"][name], kind, folder / kind)

        def drawn(group):
            ml.config.set_seed(rank)
            rows = ml.NumpySlicesDataset({"n": range(6)}, num_parallel_workers=0).shard(group)
            noisy = rows.map(lambda n: n + np.random.rand() / 2).shuffle(4)
            return matrix["of_all_ranks"]([float(n) for (n,) in ml.DataLoader(noisy)])

        for shape in [(1, 2), (2, 1)]:
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
            for first, second in map(drawn, (mesh, mesh["dp"], mesh["dp"].get_group())):
                whole = first + second if shape[0] == 2 else first
                assert sorted(map(int, whole)) == list(range(6))
                assert (first == second) == (shape[0] == 1)
        if rank == 0:
            print(os.wait()[1], flush=True)
        os._exit(0)
    """
    job = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "LOCAL_WORLD_SIZE": "2"}
    assert run_script(source, MATRIX, tmp_path, env=job).split() == ["0"]


def test_a_torch_that_is_too_old_is_refused_by_name():
    refused = pytest.raises(ImportError, match=r"needs torch 2\.6 or later, but torch 2\.5\.1")
    with mock.patch.object(torch, "__version__", "2.5.1+cu124"), refused:
        extras.require("torch", "torch")
