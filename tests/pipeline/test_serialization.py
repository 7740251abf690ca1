import copy
import json
import pickle

import numpy as np
import pytest
from cifar_files import write_cifar
from contract import assert_same_rows

import mploader as ml
from mploader import transforms as t
from mploader import vision
from mploader.pipeline.operator import OPERATORS


def is_odd(n):
    return n % 2 == 1


def expand(n, v):
    return numbers().take(2)


def numbers(**options):
    return ml.NumpySlicesDataset(
        {"n": np.arange(12), "v": [[1] * (n % 3 + 1) for n in range(12)]}, **options
    )


def resampled():
    dataset = numbers(shuffle=False) + numbers(shuffle=False)
    dataset.use_sampler(ml.DistributedSampler(2, 1, offset=1, seed=4))
    dataset.add_sampler(ml.SubsetRandomSampler(np.array([1, 5, 6])))
    return dataset


PIPELINES = {
    "Batch": lambda: numbers().batch(5, True, pad_info={"v": ([4], -1)}),
    "PaddedBatch": lambda: numbers(sampler=ml.WeightedRandomSampler(np.ones(12), 7)).padded_batch(
        2
    ),
    "BucketBatchByLength": lambda: numbers().bucket_batch_by_length("v", [2], [2, 3]),
    "Map": lambda: numbers().map(
        [
            t.Slice(slice(0, None, 2)),
            t.Concatenate(0, np.int8([1])),
            t.RandomChoice([t.Fill(4), t.Mask(t.Relational.GT, 0, np.int64)]),
            t.RandomApply([t.PadEnd([3])]),
            t.RandomOrder([t.TypeCast(float), t.Slice(...)]),
        ],
        "v",
        "w",
        column_order=["w"],
    ),
    "Filter": lambda: numbers(sampler=ml.PKSampler(2, class_column="n")).filter(is_odd, "n"),
    "Project": lambda: numbers(num_shards=2, shard_id=1).project("v"),
    "Rename": lambda: numbers(sampler=ml.RandomSampler(True, 5)).rename("n", "m"),
    "Shuffle": lambda: numbers().shuffle(3),
    "Repeat": lambda: numbers().repeat(2),
    "Skip": lambda: numbers().skip(2),
    "Take": lambda: numbers().take(2),
    "Zip": lambda: ml.zip((numbers().project("n"), numbers().project("v"))),
    "Concat": resampled,
    "Split": lambda: numbers().split([0.5, 0.5], seed=3)[1],
    "FlatMap": lambda: numbers().take(2).flat_map(expand),
    "SyncWait": lambda: numbers().sync_wait("step", 99),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_an_operator_survives_json_and_pickle(name, tmp_path):
    dataset = PIPELINES[name]()
    assert name in OPERATORS
    saved = dataset.to_json(tmp_path / "pipeline.json")
    assert (saved["op_type"], saved["mploader_format"]) == (name, 1)
    assert json.loads((tmp_path / "pipeline.json").read_text()) == saved
    loaded = ml.deserialize(
        json_filepath=tmp_path / "pipeline.json", functions={"is_odd": is_odd, "expand": expand}
    )
    ml.config.set_seed(2)
    expected = list(dataset)
    assert expected
    for other in (loaded, pickle.loads(pickle.dumps(dataset)), copy.copy(dataset)):
        assert ml.compare(other, dataset)
        assert_same_rows(list(other), expected)


def test_compare_tells_arguments_and_functions_apart():
    def scaled(factor):
        return numbers().map(lambda n: n * factor)

    assert ml.compare(scaled(2), scaled(2))
    assert not ml.compare(scaled(2), scaled(3))
    assert not ml.compare(numbers().map(lambda n: n + 1), numbers().map(lambda n: n - 1))
    assert not ml.compare(numbers().take(2), numbers().take(3))


def test_a_function_is_saved_by_name_and_must_be_supplied(capsys):
    dataset = numbers().map([lambda n: n + 1, lambda n: n * 2])
    ml.show(dataset)
    saved = json.loads(capsys.readouterr().out)
    assert saved["operations"] == [{"python_object": "<lambda>"}, {"python_object": "<lambda>#2"}]
    with pytest.raises(ValueError, match=r"at Map > operations > \[0\]: '<lambda>' .* functions="):
        ml.deserialize(saved)


def cifar_node(folder, **more):
    return {
        "op_type": "Cifar10Dataset",
        "dataset_dir": str(folder),
        "usage": "test",
        "children": [],
        **more,
    }


def test_the_dialects_of_mindspore_load(tmp_path):
    write_cifar(tmp_path, {"test_batch.bin": 9})
    crop = {
        "size": [30, 30],
        "padding": [1, 1, 1, 1],
        "pad_if_needed": False,
        "fill_value": [0, 0, 0],
        "padding_mode": 2,
    }
    old_sampler = {
        "sampler_name": "SequentialSampler",
        "start_index": 2,
        "num_samples": None,
        "child_sampler": None,
    }
    old = {
        "op_type": "MapDataset",
        "op_module": "mindspore.dataset.engine.datasets",
        "input_columns": ["image"],
        "output_columns": None,
        "operations": [
            {"tensor_op_name": "RandomCrop", "tensor_op_module": "mindspore.x", **crop},
            {"tensor_op_name": "HWC2CHW"},
        ],
        "children": [cifar_node(tmp_path, shuffle=None, cache=None, sampler=old_sampler)],
    }
    new = {
        "op_type": "Map",
        "callback": [],
        "connector_queue_size": 16,
        "input_columns": ["image"],
        "operations": [
            {"tensor_op_name": "RandomCrop", "tensor_op_params": crop | {"device_target": "CPU"}},
            {"tensor_op_name": "HwcToChw", "tensor_op_params": None},
        ],
        "children": [
            cifar_node(
                tmp_path,
                sampler={"sampler_name": "SequentialSampler", "start_index": 2, "num_samples": 0},
            )
        ],
    }
    source = ml.Cifar10Dataset(tmp_path, sampler=ml.SequentialSampler(2))
    ml.config.set_seed(0)
    expected = list(
        source.map([vision.RandomCrop(30, 1, padding_mode=vision.Border.REFLECT), vision.HWC2CHW()])
    )
    for saved in (old, new, {"op_type": "Transfer", "children": [new]}):
        assert_same_rows(list(ml.deserialize(saved)), expected)


def nested(node, depth):
    for _ in range(depth):
        node = {"op_type": "Skip", "count": 0, "children": [node]}
    return node


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda s: {"op_type": "Bacth", "children": [s]},
            "at Bacth: 'Bacth' is unknown. Did you mean 'Batch'",
        ),
        (
            lambda s: {"op_type": "Batch", "children": [s]},
            "at Batch: the key 'batch_size' is missing",
        ),
        (
            lambda s: {"op_type": "Take", "cuont": 1, "children": [s]},
            "'cuont' is unknown. Did you mean 'count'",
        ),
        (lambda s: {"op_type": "Take", "count": 1, "children": []}, "takes one, not 0"),
        (lambda s: {"op_type": "Zip", "children": [s, 7]}, r"at Zip.children\[1\]: a node must be"),
        (lambda s: {"op_type": "Batch", "batch_size": "2", "children": [s]}, "must be an integer"),
        (
            lambda s: {
                "op_type": "Map",
                "operations": [{"tensor_op_name": "system", "python_module": "os"}],
                "children": [s],
            },
            "'system' is Python code",
        ),
        (
            lambda s: {
                "op_type": "Map",
                "operations": [{"tensor_op_name": "Cifar10Dataset"}],
                "children": [s],
            },
            r"operations > \[0\]: 'Cifar10Dataset' is unknown",
        ),
        (lambda s: nested(s, 5000), "nested more than 200 deep"),
        (lambda s: s | {"mploader_format": 2}, "has format 2"),
    ],
)
def test_a_bad_pipeline_is_an_error_that_says_where(tmp_path, change, message):
    write_cifar(tmp_path, {"test_batch.bin": 1})
    with pytest.raises(ValueError, match=message):
        ml.deserialize(change(cifar_node(tmp_path)))


@pytest.mark.parametrize(
    ("text", "message"),
    [("[" * 10**6, "nested too deeply"), ('{"a": ', "not valid JSON.*line 1")],
    ids=["deep", "cut"],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json is {message}"):
        ml.deserialize(json_filepath=tmp_path / "bad.json")
