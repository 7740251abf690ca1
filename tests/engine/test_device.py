"""The device path, on "cpu" and, where there is one, on a GPU."""

import numpy as np
import pytest
from conftest import workers_alive

import mploader as ml
from mploader import transforms, vision
from mploader.device import Uploader

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def numbers(count=10):
    data = {"x": [[n, n] for n in range(count)], "n": np.arange(count, dtype=np.uint32)}
    return ml.NumpySlicesDataset(data, shuffle=False).batch(2)


def firsts(steps):
    return [int(n[0]) for _, n in steps]


@pytest.mark.parametrize("device", DEVICES)
def test_batches_arrive_as_tensors_and_the_state_counts_only_those_delivered(device):
    def build():
        ml.config.set_seed(1)
        return ml.NumpySlicesDataset({"n": range(12), "s": list("abcdefghijkl")}).batch(3)

    host = build()
    expected = [[n.tolist() for n, _ in host] for _ in range(3)]
    iterator, states = build().to_device(device).create_tuple_iterator(), []
    for n, s in iterator:
        assert (n.device.type, s.dtype.kind) == (device, "U")
        states.append(iterator.state_dict())
    assert [n.tolist() for n, _ in iterator] == expected[1]
    for done, state in enumerate(states, 1):
        resumed = build().device_que(device).create_dict_iterator()
        resumed.load_state_dict(state)
        assert [row["n"].tolist() for row in resumed] == (expected[0][done:] or expected[1])


def test_an_error_comes_after_the_batch_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError):
        for _, n in numbers().map(lambda n: n * (1 // int(n[0] != 4)), "n").to_device("cpu"):
            seen.append(int(n[0]))
    assert seen == [0, 2]


@pytest.mark.parametrize("device", DEVICES)
def test_offloaded_steps_give_the_same_batches_from_bytes(device):
    images = np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8)
    steps = [
        vision.RandomCrop(32, 4),
        vision.Rescale(0.5, 1),
        vision.Normalize([1, 2, 3], [4, 5, 6]),
        vision.HWC2CHW(),
    ]

    def build(offload):
        ml.config.set_seed(0)
        rows = ml.NumpySlicesDataset({"image": images, "n": range(9)}).map(steps, offload=offload)
        rows = rows.map(transforms.TypeCast("float16"), offload=offload)
        return rows.map(lambda n: n + np.random.rand(), "n").batch(4).to_device(device)

    for plain, offloaded in zip(list(build(False)), list(build(True)), strict=True):
        torch.testing.assert_close(offloaded, plain, rtol=0, atol=0)
        assert offloaded[0].is_contiguous()


def test_offloading_is_refused_where_it_would_change_the_result():
    rows = ml.NumpySlicesDataset(np.zeros((2, 4, 4, 3), np.uint8))
    with pytest.raises(ValueError, match="operations that end in"):
        rows.map(vision.HorizontalFlip(), offload=True)
    scaled = rows.map(vision.Rescale(2, 1), offload=True)
    for later in (scaled.map(abs), scaled.padded_batch(2), scaled.filter(np.any)):
        with pytest.raises(ValueError, match=r"needs (its|the) result"):
            later.to_device("cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_is_an_error_at_once():
    with pytest.raises(RuntimeError, match="no CUDA device"):
        numbers().to_device("cuda")


def test_a_helper_carries_on_across_loops_and_epochs():
    helper = ml.DatasetHelper(numbers(), sink_size=3, epoch_num=3)
    assert helper.sink_size() == 3
    assert helper.types_shapes() == ([np.int64, np.uint32], [[2, 2], [2]])
    assert [firsts(helper) for _ in range(3)] == [[0, 2, 4], [6, 8, 0], [2, 4, 6]]
    assert helper.get_data_info() == ([torch.int64] * 2, [[2, 2], [2]])
    with pytest.raises(RuntimeError, match="epoch_num=3"):
        iter(helper)


def test_a_helper_is_reset_stopped_and_released():
    dataset = ml.NumpySlicesDataset({"x": range(10), "n": range(10)}, num_parallel_workers=2).batch(
        2
    )
    helper = ml.DatasetHelper(dataset, epoch_num=-1)
    run = firsts(helper) + firsts(helper) + firsts(helper)
    helper.reset(7)
    helper.stop_send()
    with pytest.raises(RuntimeError, match="continue_send"):
        firsts(helper)
    helper.continue_send()
    assert firsts(helper) == run[7:12]
    helper.release()
    assert not workers_alive()


def test_without_sink_mode_a_helper_gives_host_batches():
    helper = ml.DatasetHelper(numbers(), dataset_sink_mode=False)
    assert [(type(x), int(n[0])) for x, n in helper] == [(np.ndarray, n) for n in range(0, 10, 2)]
    with pytest.raises(RuntimeError, match="dataset_sink_mode=True"):
        ml.connect_network_with_dataset(torch.nn.Identity(), helper)


@pytest.mark.parametrize("size", [0, -2])
def test_a_bad_sink_size_is_refused(size):
    with pytest.raises(ValueError, match=f"sink_size must be -1 or at least 1, but it is {size}"):
        ml.DatasetHelper(numbers(), sink_size=size)


def test_dynamic_and_full_batch_shapes():
    rows = ml.GeneratorDataset(
        [(np.ones(n % 5 + 2), n) for n in range(12)], ["v", "n"], shuffle=False
    )
    dataset = rows.shard(3, 0).padded_batch(2)
    dataset.set_dynamic_columns({"v": [2, None]})
    helper = ml.DatasetHelper(dataset, full_batch_shapes=True)
    assert helper.types_shapes()[1] == [[6, None], [6]]
    assert helper.dynamic_min_max_shapes() == ([[2, 5], [2]], [[2, 6], [2]])


def test_a_connected_network_takes_no_arguments():
    class Sum(torch.nn.Module):
        input_shapes = ([None, 2], [None])

        def forward(self, x, n):
            return int(x.sum() + n.sum())

    helper, network = ml.DatasetHelper(numbers(4)), Sum()
    fed = ml.connect_network_with_dataset(network, helper)
    assert [(step, fed(*step)) for step in helper] == [((), 3), ((), 15)]
    with pytest.raises(ValueError, match="another network"):
        ml.connect_network_with_dataset(Sum(), helper)
    network.input_shapes = [[None, 3], [None]]
    with pytest.raises(ValueError, match=r"\[None, 3\].*\[2, 2\]"):
        ml.connect_network_with_dataset(network, ml.DatasetHelper(numbers()))


@pytest.mark.parametrize("role", ["MS_PSERVER", "MS_SCHED"])
def test_a_server_gets_one_batch_of_zeros_and_no_workers(monkeypatch, role):
    monkeypatch.setenv("MS_ROLE", role)
    monkeypatch.setattr("os.fork", None)
    ((x, n),) = ml.DatasetHelper(numbers().map(lambda x: x + 1, num_parallel_workers=2))
    assert (x.tolist(), n.tolist()) == ([[0, 0], [0, 0]], [0, 0])


def test_ctrl_c_during_the_copy_ahead_loses_no_batch(monkeypatch):
    start, calls = Uploader.start, iter(range(99))

    def interrupted_once(uploader, batch):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return start(uploader, batch)

    monkeypatch.setattr(Uploader, "start", interrupted_once)
    rows, seen = iter(ml.NumpySlicesDataset(range(8), shuffle=False).to_device("cpu")), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(rows)
    with pytest.raises(RuntimeError, match="stopped by KeyboardInterrupt"):
        next(rows)
    assert [int(n) for (n,) in [*seen, *rows]] == list(range(8))
