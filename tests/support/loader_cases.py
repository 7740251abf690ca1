"""Datasets and comparisons that the loader's tests share."""

import collections
import random
import types

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

Point = collections.namedtuple("Point", "x y")
LARGE = (3, 72, 72)  # as float32, enough to be placed early


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


SAMPLES = {
    "int": lambda i: i,
    "pair": lambda i: (np.full(5, i + noise(), np.float32), i % 3),
    "large array": lambda i: (np.full(LARGE, i + noise(), np.float32), i),
    "large view": lambda i: {"x": np.random.rand(72, 72, 3).transpose(2, 0, 1), "name": f"n{i}"},
    "large tensor": lambda i: [torch.rand(LARGE), (float(i), True)],
    "bfloat16": lambda i: {"a": torch.rand(200, 200).bfloat16(), "b": torch.rand(2).bfloat16()},
    "borrowed": lambda i: torch.from_numpy(np.random.rand(*LARGE)).permute(1, 2, 0),
    "nested": lambda i: {"p": Point(i, [noise(), b"b"]), "d": {"s": ("a", np.float32(noise()))}},
    "scalars": lambda i: (np.int8(i), np.bool_(i % 2), np.float64(i), np.array(i), torch.tensor(i)),
    "mappings": lambda i: types.MappingProxyType(collections.OrderedDict(z=i, a=range(i, i + 2))),
    "int or float": lambda i: i if i % 2 else i / 4,
    "float or int": lambda i: (i / 4 if i % 3 else i, True if i % 4 else 7),
    "flags": lambda i: {"all": i % 2 == 0, "some": True if i % 3 else i, "words": [str(i), b"x"]},
    "lists": lambda i: [[i, np.float16(i)], [], {"only": [0.5 * i]}, {}],
    "mixed dtypes": lambda i: np.full(LARGE, i + 0.1, np.float32 if i % 2 else np.float64),
    "mixed kinds": lambda i: torch.rand(LARGE) if i % 2 else torch.rand(LARGE).numpy(),
    "ragged": lambda i: torch.arange(1 + i % 4),
    "ragged rows": lambda i: np.ones((1 + i % 2, 20_000), np.float32),
    "ragged tuples": lambda i: (1,) * (1 + i % 5 // 4),
    "empty": lambda i: (np.zeros((0, 3)), torch.zeros(2, 0), ()),
    "text array": lambda i: np.array(["a"]),
    "none": lambda i: (i, None),
}


class Made:
    def __init__(self, make, length=23):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class MadeTogether(Made):
    def __getitems__(self, indices):
        return [self.make(index) for index in reversed(indices)]


class Stream(IterableDataset):
    """Gives its workers shares of unequal length."""

    def __init__(self, make, length=23):
        self.make, self.length = make, length

    def __iter__(self):
        info = get_worker_info()
        number = info.id if info else 0
        return (self.make(30 * number + i) for i in range(self.length // (1 + 3 * (number % 2))))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert ours.is_contiguous() == theirs.is_contiguous()
        assert ours.requires_grad == theirs.requires_grad
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, collections.abc.Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def transcript(kind, make_dataset, make_options=dict, stops=(None, None)):
    """Each batch or error of a few epochs, with draws between them as training would make."""
    seed_all()
    options = make_options()
    loader = kind(make_dataset(), **options)
    events = []
    for stop in stops:
        batches = iter(loader)
        for _ in range(stop or 200):
            events.append((noise(), torch.rand((), generator=options.get("generator"))))
            try:
                events.append(next(batches))
            except StopIteration:
                break
            except (TypeError, RuntimeError, ValueError, IndexError) as error:
                events.append(type(error))
    return events
