"""Translates the pipeline files of MindSpore 1.0, and of 1.2 to 2.10, into our names.

What concerns one class alone is in that class's ``from_mindspore``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from mploader import declared

PASS_THROUGH = ("Transfer", "DataQueue", "EpochCtrl")  # steps of MindSpore's own execution
_NODES = {"ClueDataset": "CLUEDataset", "MindDataDataset": "MindDataset"}
_OPERATORS = (
    "Batch",
    "Concat",
    "Filter",
    "Map",
    "Project",
    "Rename",
    "Repeat",
    "Shuffle",
    "Skip",
    "Take",
    "Transfer",
    "Zip",
)
_TRANSFORMS = {"OneHotOp": "OneHot"}
_PYTHON_FUNCTIONS = ("FuncWrapper", "PyFuncOp")
# About the machine or the program that wrote the file, and not about the data.
_NOT_ABOUT_DATA = {
    "connector_queue_size",
    "device_target",
    "max_rowsize",
    "num_parallel_workers",
    "op_module",
    "prefetch_size",
    "python_module",
    "python_multiprocessing",
    "random",
    "sampler_module",
    "tensor_op_module",
}
_FOLDED_INTO_SAMPLER = ("num_samples", "shuffle", "num_shards", "shard_id")


def detect(root: Mapping[str, object]) -> str:
    return "1.0" if "op_module" in root else "1.2"


def node_name(name: str) -> str:
    short = name.removesuffix("Dataset")
    return short if short in _OPERATORS else _NODES.get(name, name)


def transform_name(name: object) -> object:
    return _TRANSFORMS.get(name, name) if isinstance(name, str) else name


def function_name(saved: dict[str, Any]) -> str | None:
    """The name of the Python function that this entry of ``operations`` stands for, if it does."""
    name = saved.get("tensor_op_name")
    module = saved.get("python_module") or saved.get("tensor_op_module") or "mindspore"
    if name in _PYTHON_FUNCTIONS:
        return str(
            saved.get("python_func") or (saved.get("tensor_op_params") or {}).get("func") or name
        )
    return None if name is None or str(module).startswith("mindspore") else str(name)


def arguments(maker: Callable[..., object], saved: dict[str, Any], dialect: str) -> dict[str, Any]:
    """Translates saved arguments for ``maker``, which is a class or an operator's method."""
    saved = {
        key: value
        for key, value in saved.items()
        if key not in _NOT_ABOUT_DATA and value not in (None, [], {}, "")
    }
    if saved.get("num_samples") == 0:
        del saved["num_samples"]
    if "project_columns" in saved:
        saved["column_order"] = saved.pop("project_columns")
    if "shuffle_global" in saved:
        files, rows = saved.pop("shuffle_files", False), saved.pop("shuffle_global")
        saved["shuffle"] = 2 if rows else 1 if files else 0
    parameters = declared.parameters(maker)
    if "sampler" in saved and "sampler" in parameters:
        saved = {key: value for key, value in saved.items() if key not in _FOLDED_INTO_SAMPLER}
    else:
        saved.pop("sampler", None)  # 1.0 writes one for file sources, which do not use it
    if isinstance(maker, type):
        saved = maker.from_mindspore(saved, dialect)  # type: ignore[attr-defined]
    # An option that we do not have is no obstacle while it is off.
    return {key: value for key, value in saved.items() if key in parameters or value is not False}
