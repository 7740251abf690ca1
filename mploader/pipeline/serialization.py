"""Pipelines as JSON. Each part is written from its own declaration, so none needs a case here.

Loading builds only registered classes and operators. It imports nothing that a file names.
"""

from __future__ import annotations

import base64
import enum
import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from mploader import checks, declared
from mploader.declared import REGISTRY, Declared
from mploader.jsonfile import read_json, write_json
from mploader.pipeline import mindspore_files
from mploader.pipeline.base import Pipeline
from mploader.pipeline.operator import OPERATORS
from mploader.samplers import Sampler
from mploader.transforms.base import Transform

FORMAT_VERSION = 1
MAX_DEPTH = 200
_FREE_CHARACTERS, _MOST_PADDING = 1 << 26, 1000
_VERSION_KEY = "mploader_format"
_TAGS = ("tensor_op_name", "sampler_name", "object_name", "python_object", "$type")
_SCALARS = (np.generic, bool, int, float, str, bytes)
_LIST_ARGUMENTS = ("operations", "input_columns", "output_columns", "columns", "column_order")


def declaration(dataset: Pipeline) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that make ``dataset`` from its children, and what was set on it afterwards."""
    later: dict[str, Any] = {}
    if dataset._stated_size is not None:
        later["dataset_size"] = dataset._stated_size
    if dataset._sampler is not getattr(dataset, "_first_sampler", None):
        later["use_sampler"] = dataset._sampler
    if isinstance(dataset, Declared):
        return dataset.arguments(), later
    arguments = declared.bind(dataset._step.function, *dataset._step.given)
    arguments.pop("datasets", None)
    for name in arguments.keys() & _LIST_ARGUMENTS:
        if arguments[name] is not None and not isinstance(arguments[name], list | tuple):
            arguments[name] = [arguments[name]]
    return arguments, later


def rebuild(
    maker: Any, children: list[Pipeline], arguments: dict[str, Any], later: dict[str, Any]
) -> Any:
    """Makes a dataset from its declaration. ``maker`` is its class, or an operator's name."""
    if isinstance(maker, str):
        several = "datasets" in inspect.signature(OPERATORS[maker]).parameters
        if not children or (len(children) > 1 and not several):
            raise ValueError(
                f"it takes {'several' if several else 'one'}, not {len(children)} children"
            )
        others = {"datasets": children[1:]} if several else {}
        dataset = _call(OPERATORS[maker].__get__(children[0]), arguments | others)
    elif children:
        raise ValueError(f"a source takes no children, but it has {len(children)}")
    else:
        dataset = _call(maker, arguments)
    if "use_sampler" in later:
        dataset.use_sampler(later["use_sampler"])
    if "dataset_size" in later:
        dataset._stated_size = checks.integer("dataset_size", later["dataset_size"])
    return dataset


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    parameters = declared.parameters(function)
    for name in arguments.keys() - parameters.keys():
        raise ValueError(f"the key {name!r} is unknown." + checks.suggestion(name, parameters))
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return function(*arguments.pop(name, ()), **arguments)
        if parameter.default is parameter.empty and name not in arguments:
            raise ValueError(f"the key {name!r} is missing")
    return function(**arguments)


def reduce(dataset: Pipeline) -> tuple[object, ...]:
    """Returns the dataset's declaration in the form that pickle takes."""
    maker = type(dataset) if isinstance(dataset, Declared) else dataset._step.name
    return rebuild, (maker, list(dataset._children), *declaration(dataset))


class _Writer:
    """Turns a dataset into JSON values."""

    def __init__(self) -> None:
        self.objects: dict[str, object] = {}  # the user's own, by the name that they are written as

    def dataset(self, dataset: Pipeline) -> dict[str, object]:
        if isinstance(dataset, Declared) and not declared.is_builtin(type(dataset)):
            return self.own(dataset)
        arguments, later = declaration(dataset)
        children = [self.dataset(child) for child in dataset._children]
        return {
            "op_type": dataset._step.name,
            **self.fields(arguments | later),
            "children": children,
        }

    def fields(self, values: Mapping[str, object]) -> dict[str, object]:
        return {name: self.value(value) for name, value in values.items()}

    def value(self, value: object) -> object:
        if isinstance(value, enum.Enum | np.generic):
            return self.value(value.value if isinstance(value, enum.Enum) else value.item())
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple | range):
            return [self.value(item) for item in value]
        if isinstance(value, os.PathLike):
            return getattr(value, "url", None) or os.fspath(value)
        if isinstance(value, Declared) and declared.is_builtin(type(value)):
            return self.declared(value)
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and key not in _TAGS for key in value):
                return self.fields(value)
            return {"$type": "dict", "value": self.value(list(value.items()))}
        if checks.is_mindspore_dtype(value):
            return self.value(checks.dtype("a dtype", value))
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, _SCALARS)):
            dtype = np.dtype(value)
            return dtype.str if dtype.kind in "SU" or not dtype.isnative else dtype.name
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufSU":
            parts = [value.dtype.str, value.shape, value.ravel().tolist()]
            return {"$type": "array", "value": self.value(parts)}
        if isinstance(value, bytes):
            return {"$type": "bytes", "value": base64.b64encode(value).decode()}
        if isinstance(value, slice):
            return {"$type": "slice", "value": self.value([value.start, value.stop, value.step])}
        return None if value is Ellipsis else self.own(value)

    def declared(self, value: Declared) -> dict[str, object]:
        fields = self.fields(value.arguments())
        if isinstance(value, Transform):
            return {"tensor_op_name": value.saved_as, "tensor_op_params": fields}
        if isinstance(value, Sampler):
            child = value.child_sampler
            children = {} if child is None else {"child_sampler": [self.value(child)]}
            return {"sampler_name": value.saved_as, **fields, **children}
        return {"object_name": value.saved_as, **fields}

    def own(self, value: object) -> dict[str, object]:
        name = base = declared.name_of(value)
        while self.objects.setdefault(name, value) is not value:
            name = f"{base}#{len(self.objects) + 1}"
        return {"python_object": name}


def encoded(value: object) -> Any:
    """An argument as JSON would hold it."""
    return _Writer().value(value)


class _Reader:
    """Turns JSON values into a dataset. ``dialect`` is None for our own files."""

    def __init__(self, dialect: str | None, objects: Mapping[str, object]) -> None:
        self.dialect, self.objects = dialect, objects
        self.path: list[str] = []

    @contextmanager
    def inside(self, step: str) -> Iterator[None]:
        """The path stays as it is on an error, to say where that was."""
        self.path.append(step)
        if len(self.path) > MAX_DEPTH:
            del self.path[3:]
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        yield
        self.path.pop()

    def dataset(self, node: object) -> Any:
        if isinstance(node, dict) and "python_object" in node:
            return self.value(node)
        if not isinstance(node, dict) or not isinstance(node.get("op_type"), str):
            raise ValueError(f"a node must be an object with the key 'op_type', not {node!r:.60}")
        fields = dict(node)
        name, saved_children = fields.pop("op_type"), fields.pop("children", None) or []
        if not isinstance(saved_children, list):
            raise ValueError(f"'children' must be a list, not {saved_children!r:.60}")
        children = []
        for number, child in enumerate(saved_children):
            with self.inside(f"{name}.children[{number}]"):
                children.append(self.dataset(child))
        if self.dialect:
            name = mindspore_files.node_name(name)
            if name in mindspore_files.PASS_THROUGH and len(children) == 1:
                return children[0]
        with self.inside(name):
            maker = name if name in OPERATORS else _registered(name, Pipeline, OPERATORS)
            later = self.fields(
                {k: fields.pop(k) for k in ("use_sampler", "dataset_size") if k in fields}
            )
            return rebuild(maker, children, self.arguments(maker, fields), later)

    def arguments(self, maker: Any, saved: object) -> dict[str, object]:
        if not isinstance(saved, dict):
            raise ValueError(f"the parameters must be an object, not {saved!r:.60}")
        if self.dialect:
            saved = mindspore_files.arguments(OPERATORS.get(maker, maker), saved, self.dialect)
        return self.fields(saved)

    def fields(self, saved: Mapping[str, object]) -> dict[str, object]:
        values = {}
        for name, value in saved.items():
            with self.inside(name):
                values[name] = self.value(value)
        return values

    def value(self, saved: object) -> Any:
        if isinstance(saved, list):
            if not any(isinstance(item, list | dict) for item in saved):
                return saved
            return list(self.fields({f"[{n}]": item for n, item in enumerate(saved)}).values())
        if not isinstance(saved, dict):
            return saved
        fields = dict(saved)
        if own := fields.get("python_object") or (
            self.dialect and mindspore_files.function_name(fields)
        ):
            if own not in self.objects:
                raise ValueError(
                    f"{own!r} is Python code or data of whoever saved this, and the file holds "
                    f"only its name. Supply it: deserialize(..., functions={{{own!r}: ...}})"
                )
            return self.objects[own]
        if "tensor_op_name" in fields:
            name = fields.pop("tensor_op_name")
            kind = _registered(
                mindspore_files.transform_name(name) if self.dialect else name, Transform
            )
            return self.declared(kind, fields.get("tensor_op_params", fields) or {})
        if "sampler_name" in fields:
            child = self.value(fields.pop("child_sampler", None))
            sampler = self.declared(_registered(fields.pop("sampler_name"), Sampler), fields)
            if child:
                sampler.add_child(child[0] if isinstance(child, list) else child)
            return sampler
        if "object_name" in fields:
            return self.declared(_registered(fields.pop("object_name"), Declared), fields)
        if "$type" in fields:
            revive = _REVIVERS[checks.choice("'$type'", fields["$type"], _REVIVERS)]
            return revive(self.value(fields.get("value")))
        return self.fields(fields)

    def declared(self, kind: type[Declared], saved: object) -> Any:
        with self.inside(kind.__name__):
            return _call(kind, self.arguments(kind, saved))


def _array(dtype: str, shape: list[int], values: list[object]) -> np.ndarray:
    """Text takes its width from the values, so that a file cannot claim gigabytes for each."""
    kind = checks.choice("an array's kind of dtype", np.dtype(dtype).kind, "biufSU")
    if kind in "SU":
        lengths = [len(value) for value in values if isinstance(value, str | bytes)]
        if len(lengths) != len(values):
            raise ValueError("an array of text holds other values")
        if len(values) * max(lengths, default=0) > _FREE_CHARACTERS + _MOST_PADDING * sum(lengths):
            raise ValueError(
                f"text padded to its longest would grow over {_MOST_PADDING} times, the limit"
            )
    return np.array(values, kind if kind in "SU" else dtype).reshape(shape)


_REVIVERS: dict[str, Callable[[Any], object]] = {
    "dict": dict,
    "array": lambda parts: _array(*parts),
    "bytes": base64.b64decode,
    "slice": lambda parts: slice(*parts),
}


def _registered(name: object, base: type, also: Mapping[str, object] = {}) -> type[Declared]:
    known = {key: kind for key, kind in REGISTRY.items() if issubclass(kind, base)}
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"{name!r:.60} is unknown." + checks.suggestion(str(name), [*known, *also])
        )
    return known[name]


def serialize(dataset: Pipeline, json_filepath: str | os.PathLike[str] = "") -> dict[str, Any]:
    """Return a pipeline as a JSON-ready dict, which ``deserialize`` builds it again from.

    It holds each operator's arguments, in-memory data included. Your own functions and objects are
    written by name only.

    Args:
        dataset: The pipeline.
        json_filepath: A file to write it to as well.

    Example:
        >>> batches = ml.NumpySlicesDataset({"n": range(3)}, shuffle=False).batch(2)
        >>> saved = ml.serialize(batches, "pipeline.json")
        >>> [n.tolist() for (n,) in ml.deserialize(json_filepath="pipeline.json")]
        [[0, 1], [2]]
    """
    saved = {_VERSION_KEY: FORMAT_VERSION, **_Writer().dataset(_checked(dataset))}
    if json_filepath:
        write_json(json_filepath, saved)
    return saved


def deserialize(
    input_dict: dict[str, Any] | None = None,
    json_filepath: str | os.PathLike[str] | None = None,
    functions: Mapping[str, object] | None = None,
) -> Any:
    """Build the dataset that ``serialize``, or MindSpore 1.0 to 2.10, saved as a dict or a file.

    It builds only mploader's own classes, and imports nothing that the file names.

    Args:
        input_dict: The saved pipeline. Give either this or ``json_filepath``.
        json_filepath: The file that holds it.
        functions: The Python functions and objects that it refers to, by name.

    Raises:
        ValueError: If it is not a pipeline that this version reads, or a function is not supplied.

    Example:
        >>> def halve(n):
        ...     return n / 2
        >>> saved = ml.serialize(ml.NumpySlicesDataset({"n": [1, 2]}, shuffle=False).map(halve))
        >>> [float(n) for (n,) in ml.deserialize(saved, functions={"halve": halve})]
        [0.5, 1.0]
    """
    if (input_dict is None) == (json_filepath is None):
        raise ValueError("give either input_dict or json_filepath")
    source = "the pipeline" if json_filepath is None else os.fspath(json_filepath)
    saved = input_dict if json_filepath is None else read_json(json_filepath)
    if not isinstance(saved, dict):
        raise ValueError(f"{source} must be a JSON object, but it is {saved!r:.60}")
    saved = dict(saved)
    version = saved.pop(_VERSION_KEY, None)
    if version not in (None, FORMAT_VERSION):
        raise ValueError(
            f"{source} has format {version!r}, and this mploader reads {FORMAT_VERSION}"
        )
    reader = _Reader(None if version else mindspore_files.detect(saved), functions or {})
    try:
        return reader.dataset(saved)
    except (ValueError, TypeError, LookupError, OSError, AttributeError) as error:
        where = " > ".join(reader.path) or "the top"
        kind = type(error) if isinstance(error, OSError) else ValueError
        raise kind(f"cannot load {source}: at {where}: {error}") from error


def show(dataset: Pipeline, indentation: int | None = 2) -> None:
    """Print a pipeline's JSON. ``print(dataset)`` gives a shorter tree.

    Args:
        dataset: The pipeline.
        indentation: The spaces for each level, or None to print one line.

    Example:
        >>> ml.show(ml.FakeImageDataset().take(5), indentation=None)  # doctest: +ELLIPSIS
        {"mploader_format": 1, "op_type": "Take", "count": 5, "children": [{...}]}
    """
    print(json.dumps(serialize(dataset), indent=indentation))


def compare(pipeline1: Pipeline, pipeline2: Pipeline) -> bool:
    """Return whether two pipelines were built alike, from the very same functions and objects.

    Args:
        pipeline1: One pipeline.
        pipeline2: The other.

    Example:
        >>> rows = ml.NumpySlicesDataset({"n": range(4)})
        >>> ml.compare(rows.batch(2), rows.batch(2)), ml.compare(rows.batch(2), rows.batch(3))
        (True, False)
    """
    first, second = _Writer(), _Writer()
    one, other = first.dataset(_checked(pipeline1)), second.dataset(_checked(pipeline2))
    same_text = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    return same_text and all(
        _same(value, second.objects[name]) for name, value in first.objects.items()
    )


def _same(one: object, other: object) -> bool:
    """Whether these are one object, or functions made from the same code and variables."""
    if inspect.isfunction(one) and inspect.isfunction(other):
        parts = ("co_code", "co_consts", "co_names", "co_argcount")
        cells = [
            [id(cell.cell_contents) for cell in f.__closure__ or ()]
            + [*map(id, f.__defaults__ or ())]
            for f in (one, other)
        ]
        same_code = all(getattr(one.__code__, n) == getattr(other.__code__, n) for n in parts)
        return same_code and cells[0] == cells[1] and one.__globals__ is other.__globals__
    return one is other or (inspect.ismethod(one) and one == other)


def _checked(dataset: object) -> Pipeline:
    if not isinstance(dataset, Pipeline):
        raise TypeError(f"expected a Dataset, but got {dataset!r:.100}")
    return dataset
