"""``fuse=True``: reads torchvision's datasets, and runs their transforms, a batch at a time."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from mploader import declared, vision
from mploader.columns import columns
from mploader.columns.columns import Column, LazyGather, Table
from mploader.loader import gather, tensors, torch_private
from mploader.loader.fuse import steps
from mploader.loader.fuse.steps import Form, Lowered
from mploader.randomness.draws import Draws
from mploader.storage.whole_files import read_file
from mploader.workers import spans

_FORMS = (Form(), Form("tensor"), Form("tensor", True))
_TO_PLANAR = vision.HWC2CHW()
_decoders: dict[int, vision.Decode] = {}  # by the identity of their datasets


class _UseTorchvision(Exception):
    """Our part failed, so torchvision gets the batch, to make it or to say what is wrong."""


class _ImagesInMemory:
    """CIFAR or MNIST: ``data`` and ``targets`` in memory."""

    def __init__(self, dataset: Any, images: np.ndarray) -> None:
        self.dataset, self.length, self.table = dataset, len(images), Table([images])

    def images(self, rows: np.ndarray, draws: Draws) -> Column:
        return LazyGather(self.table, rows)

    def targets(self, rows: np.ndarray) -> list[Any]:
        targets = self.dataset.targets
        if isinstance(self.dataset.data, torch.Tensor):  # MNIST makes an int of each
            if type(targets) is torch.Tensor and targets.ndim == 1:
                return targets.numpy()[rows].astype(np.int64).tolist()
            return [int(targets[row]) for row in rows.tolist()]
        return list(map(targets.__getitem__, rows.tolist()))

    def locate(self, row: int) -> str:
        return f"image {row} of {type(self.dataset).__name__}"


class _ImageFiles:
    """An image folder: a path and a class in each of ``samples``."""

    def __init__(self, dataset: Any, decode: vision.Decode | None) -> None:
        self.dataset, self.length = dataset, len(dataset.samples)
        if decode is None and (decode := _decoders.get(id(dataset))) is None:
            decode = _decoders[id(dataset)] = vision.Decode()
            weakref.finalize(dataset, _decoders.pop, id(dataset), None)
        self.decode = decode

    def images(self, rows: np.ndarray, draws: Draws) -> Column:
        with spans.span(spans.reading(type(self.dataset).__name__)):
            files = [read_file(self.locate(row)) for row in rows.tolist()]
        return self.decode.column(draws, files)

    def targets(self, rows: np.ndarray) -> list[Any]:
        return [self.dataset.samples[row][1] for row in rows.tolist()]

    def locate(self, row: int) -> str:
        return str(self.dataset.samples[row][0])


def _recognised(
    dataset: Any, decode: vision.Decode | None = None
) -> _ImagesInMemory | _ImageFiles | None:
    """Subclasses such as ``FashionMNIST`` count, as long as they read as their parent does."""
    while gather.is_subset(dataset):
        dataset = dataset.dataset
    known = sys.modules.get("torchvision.datasets")
    if known is None or hasattr(dataset, "__getitems__"):
        return None
    reads, data = getattr(type(dataset), "__getitem__", None), getattr(dataset, "data", None)
    if reads is known.CIFAR10.__getitem__ and isinstance(data, np.ndarray):
        fits = data.dtype == np.uint8 and data.shape[3:] == (3,)
        return _ImagesInMemory(dataset, np.asarray(data)) if fits else None
    if reads is known.MNIST.__getitem__ and tensors.is_plain(data):
        array = dataset.data.numpy()
        fits = array.dtype == np.uint8 and array.ndim == 3
        return _ImagesInMemory(dataset, array[..., None]) if fits else None
    if reads is known.DatasetFolder.__getitem__:
        by_pillow = dataset.loader in (known.folder.default_loader, known.folder.pil_loader)
        return _ImageFiles(dataset, decode) if by_pillow else None
    return None


class Fused:
    """One process's way from keys to a batch."""

    def __init__(self, dataset: Any, source: _ImagesInMemory | _ImageFiles) -> None:
        self._outer, self._source = dataset, source
        self._transform: Any = self  # none has been looked at
        self._steps: list[Any] = []
        self._lowered: dict[tuple[int, Form], Lowered | None] = {}
        self._look_at_transform()

    @classmethod
    def of(cls, dataset: Any, decode: vision.Decode | None = None) -> Fused | None:
        """``decode`` is what ``decoder_of`` gave in the main process."""
        source = _recognised(dataset, decode)
        return None if source is None else cls(dataset, source)

    def _look_at_transform(self) -> None:
        if (transform := self._source.dataset.transform) is not self._transform:
            self._transform, self._lowered = transform, {}
            self._steps = list(steps.flattened(transform))

    def _lower(self, number: int, form: Form) -> Lowered | None:
        if (number, form) not in self._lowered:
            self._lowered[number, form] = steps.lower(self._steps[number], form)
        return self._lowered[number, form]

    def in_python(self) -> list[Any]:
        """The steps that we have nothing for. After one of them, any form may come."""
        forms: tuple[Form, ...] = _FORMS[:1]
        left = []
        for number, step in enumerate(self._steps):
            results = (self._lower(number, form) for form in forms)
            if not (forms := tuple({result[1]: None for result in results if result})):
                left.append(step)
                forms = _FORMS
        return left

    def warm(self) -> None:
        """Load the kernels before a fork, by running one image through our steps alone."""
        with contextlib.suppress(Exception):  # it is raised again when that image's turn comes
            if isinstance(self._source, _ImageFiles):
                self._source.decode.preload()
            rows = np.zeros(min(self._source.length, 1), np.int64)
            draws, form = Draws(_tags(len(rows)), 0), Form()
            images = self._source.images(rows, draws)
            for number in range(len(self._steps)):
                if lowered := self._lower(number, form):
                    for part in (part for ours in lowered[0] for part in ours.parts()):
                        part.preload()
                    images, form = _run(lowered, images, draws)
                else:
                    images = _finished(images, form, draws)
                    form = form._replace(planar=form.kind != "pillow")
            _finished(images, form, draws)

    def fetch(self, keys: Any, collate: Callable[[list[Any]], Any], finish: Any = None) -> Any:
        """The batch, or None for unusual keys.

        ``finish`` makes a tensor of an array, and is given only for the default collation.
        """
        rows = gather.rows_of(self._outer, keys)
        if rows is None or rows.view(np.uint64).max() >= self._source.length:
            return None
        self._look_at_transform()
        try:
            with spans.span(spans.FUSED):
                images, form = self._transformed(rows)
        except _UseTorchvision:
            return collate([self._sample(row) for row in rows.tolist()])
        targets = self._source.targets(rows)
        if (change := self._source.dataset.target_transform) is not None:
            targets = list(map(change, targets))
        whole = form and form.kind != "pillow" and isinstance(images, np.ndarray)
        if not (whole and finish and torch_private.rules_are_stock()):
            return collate(list(zip(_objects(images, form), targets, strict=True)))
        are_numbers = set(map(type, targets)) == {int}
        numbers = np.fromiter(targets, np.int64, len(targets)) if are_numbers else None
        return [finish(images), default_collate(targets) if numbers is None else finish(numbers)]

    def _sample(self, row: int) -> Any:
        try:
            return self._source.dataset[row]
        except Exception as error:
            error.add_note(f"mploader: in {self._source.locate(row)}")
            raise

    def _transformed(self, rows: np.ndarray) -> tuple[Column, Form | None]:
        """Finished images in a form, or with None a list of whatever a Python step gave."""
        draws = _TorchDraws(_tags(len(rows)), 0)
        form: Form | None = Form()
        with _fall_back_on_error:
            images = self._source.images(rows, draws)
        for number, step in enumerate(self._steps):
            found = form or _form_of(images)
            if found and (lowered := self._lower(number, found)):
                with _fall_back_on_error:
                    images = images if form else _column_of(images, found)
                    images, form = _run(lowered, images, draws)
            else:
                with _fall_back_on_error:
                    objects = _objects(_finished(images, form, draws), form)
                images, form = [step(image) for image in objects], None
        with _fall_back_on_error:
            return _finished(images, form, draws), form


class _FallBackOnError(contextlib.AbstractContextManager[None]):
    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if isinstance(error, ValueError | OSError):
            raise _UseTorchvision from error


_fall_back_on_error = _FallBackOnError()


class _TorchDraws(Draws):
    """From torch's global generator, so that seeding and resuming work as with torchvision."""

    def seed(self) -> int:
        return int(torch.randint(1 << 62, (), device="cpu"))

    def uniform(self, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        unit = torch.rand(len(self.tags), dtype=torch.float64, device="cpu").numpy()
        return unit if (low, high) == (0, 1) else low + unit * (high - low)


@functools.lru_cache(4)
def _tags(count: int) -> np.ndarray:
    return np.arange(count).repeat(2).reshape(count, 2)


def _run(lowered: Lowered, images: Column, draws: Draws) -> tuple[Column, Form]:
    for ours in lowered[0]:
        (images,) = ours.apply(draws, [images])
    return images, lowered[1]


def _finished(images: Column, form: Form | None, draws: Draws) -> Column:
    """Settled, and with a tensor's channels first."""
    if form and form.kind != "pillow" and not form.planar:
        (images,) = _TO_PLANAR.apply(draws, [images])
    images = columns.materialize(images)
    if form and not isinstance(images, np.ndarray):
        images = columns.rows(images)
        if len({image.shape for image in images}) == 1:
            return np.stack(images)
    return images


def _objects(images: Any, form: Form | None) -> list[Any]:
    """Finished images as torchvision would hold them."""
    if form is None:
        return list(images)
    if form.kind == "pillow":
        convert = sys.modules["PIL.Image"].fromarray
        return [convert(image[..., 0].copy() if image.shape[2] == 1 else image) for image in images]
    values = list(map(torch.from_numpy, images))
    return list(map(_image_class(), values)) if form.kind == "image" else values


def _image_class() -> Any:
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def _form_of(objects: Any) -> Form | None:
    """That of what a Python step gave, if we can take all of it up again."""
    forms = set(map(_form_of_one, objects))
    return forms.pop() if len(forms) == 1 else None


def _form_of_one(value: Any) -> Form | None:
    if isinstance(value, sys.modules["PIL.Image"].Image):
        return Form() if value.mode in ("RGB", "L") else None
    if type(value) not in (torch.Tensor, _image_class()) or value.ndim != 3:
        return None
    plain = tensors.is_plain(value.as_subclass(torch.Tensor))
    if not plain or len(value) not in (1, 3) or value.dtype not in (torch.uint8, torch.float32):
        return None
    kind = "tensor" if type(value) is torch.Tensor else "image"
    return Form(kind, value.dtype is torch.float32, True)


def _column_of(objects: Any, form: Form) -> Column:
    """A copy, since a Python step may still hold what it gave."""
    arrays = [v.numpy() if form.planar else np.atleast_3d(np.asarray(v)) for v in objects]
    alike = len({array.shape for array in arrays}) == 1
    return np.stack(arrays) if alike else [array.copy() for array in arrays]


def decoder_of(dataset: Any) -> vision.Decode | None:
    """It lasts as long as an image folder does, and so does its index of the JPEG files."""
    source = _recognised(dataset)
    return source.decode if isinstance(source, _ImageFiles) else None


def prepare(dataset: Any, forks: bool) -> str | None:
    """Begin an epoch in the main process. Returns what to tell the user, if anything."""
    if (fused := Fused.of(dataset)) is None:
        while gather.is_subset(dataset):
            dataset = dataset.dataset
        return (
            f"fuse=True changes nothing for this {type(dataset).__name__}. It knows torchvision's "
            "CIFAR10, CIFAR100, MNIST and ImageFolder, with their own __getitem__ and loader."
        )
    if forks:
        with spans.listener.warm_up():
            fused.warm()
    if in_python := fused.in_python():
        names = ", ".join(map(declared.name_of, in_python))
        return f"fuse=True has no kernel for {names} as given, so that runs in Python."
    return None
