"""Follows what each column is through a pipeline, so that its transforms act on it rightly."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from mploader import checks, declared
from mploader.pipeline.graph import Graph
from mploader.transforms.base import Transform
from mploader.transforms.combinators import in_turn
from mploader.transforms.forms import COORDINATES, Form, Role, after_function, form_at, one_of

_ANNOTATED = {"CocoDataset", "VOCDataset"}
_ENTRIES = "area", "category_id", "difficult", "iscrowd", "label", "num_keypoints", "truncate"
_ANNOTATIONS = {
    "image": Form(role=Role.IMAGE),
    "target": Form(role=Role.MASK),
    "masks": Form(role=Role.MASK, outlined=True),
    "bbox": Form(role=Role.BOXES, box_format="xywh"),
    "keypoints": Form(role=Role.POINTS),
    "segmentation": Form(role=Role.POINTS, outlined=True),
    **dict.fromkeys(_ENTRIES, Form(role=Role.ENTRIES)),
}


class Mapped(NamedTuple):
    """A map's steps as they must act on its inputs, and the forms of the columns after it."""

    steps: list[Transform]
    forms: dict[str, Form]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    offload: bool | None
    token: object  # no other map has it


def map_of(dataset: Graph) -> Mapped | None:
    """Return the dataset's steps and forms, if it is the result of a ``map``."""
    return getattr(dataset, "_mapped", None)


def with_named_columns(
    dataset: Graph, steps: list[Transform], given: checks.Names | None
) -> tuple[list[Transform], checks.Names | None]:
    """Return a map's steps and input columns, where a step such as ``Joint`` may name those."""
    naming = (p for step in steps for p in step.parts() if type(p).among is not Transform.among)
    part = next(naming, None)
    if not (found := part and part.among(steps, forms_of(dataset))):
        return steps, given
    if given and not {*_listed(given)} <= {*found[1]}:
        raise ValueError(f"these steps name their own columns, {found[1]}, so give map() none")
    return found


def mapped(
    dataset: Graph,
    steps: Sequence[Transform],
    inputs: Sequence[str],
    outputs: Sequence[str],
    offload: bool | None,
) -> Mapped:
    forms = forms_of(dataset)
    fitted, after = in_turn(steps, tuple(forms.get(name, Form()) for name in inputs))
    forms = forms | {name: form_at(after, n) for n, name in enumerate(outputs)}
    return Mapped(fitted, forms, tuple(inputs), tuple(outputs), offload, object())


def forms_of(dataset: Graph) -> dict[str, Form]:
    """Returns each column's form. An operator that is not named here only moves whole rows."""
    names = dataset._columns
    if own := map_of(dataset):
        return {name: own.forms[name] for name in names}
    if any(kind.__name__ in _ANNOTATED for kind in type(dataset).__mro__):
        return {name: _ANNOTATIONS.get(name, Form()) for name in names}
    step = getattr(dataset, "_step", None)
    if not dataset._children or (step and step.name in ("FlatMap", "Flatten")):
        return dict.fromkeys(names, Form())
    children = [forms_of(child) for child in dataset._children]
    if step and step.name == "Rename":
        return dict(zip(names, children[0].values(), strict=True))
    forms = {}
    for name in names:
        choices = [(child[name],) for child in children if name in child] or [(Form(),)]
        forms[name] = (one_of(choices, None) if len(choices) > 1 else choices[0])[0]
    if step and step.name == "Unbatch":
        axes = {name: max(form.batch_axes - 1, 0) for name, form in forms.items()}
        return {k: dataclasses.replace(v, batch_axes=axes[k]) for k, v in forms.items()}
    if not (step and dataset._batch_size):
        return forms
    forms = {k: dataclasses.replace(v, batch_axes=v.batch_axes + 1) for k, v in forms.items()}
    given = declared.bind(step.function, *step.given)
    if given.get("per_batch_map"):
        inputs = _listed(given["input_columns"] or dataset._children[0]._columns)
        batched = (children[0][name] for name in inputs)
        after = after_function(
            tuple(dataclasses.replace(form, batch_axes=form.batch_axes + 1) for form in batched)
        )
        outputs = _listed(given["output_columns"] or inputs)
        forms |= {name: form_at(after, n) for n, name in enumerate(outputs) if name in forms}
    return forms


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def check_annotations(dataset: Graph) -> None:
    """Refuse to deliver an image with boxes or masks that have not been moved as it has.

    That is known only at the end, since a later step may move them or leave them out.
    """
    forms = forms_of(dataset)
    images = {name: form.moves for name, form in forms.items() if form.role is Role.IMAGE}
    boxes = {name: form.drops for name, form in forms.items() if form.role is Role.BOXES}
    for name, form in forms.items():
        follows = form.role in (*COORDINATES, Role.MASK)
        if follows and any(images.values()) and form.moves not in images.values():
            image = next(image for image, moves in images.items() if moves)
            raise ValueError(
                f"column {image!r} is cropped, resized, flipped or warped, but its "
                f"{form.role.value} in {name!r} are not moved with it. Map both columns together "
                f"with vision.Joint, or leave {name!r} out with "
                f"project(). If it is meant to stay as it is, map(lambda x: x, {name!r})."
            )
        has_entries = form.role in (Role.ENTRIES, Role.POINTS) or form.outlined
        if has_entries and any(boxes.values()) and form.drops not in boxes.values():
            raise ValueError(
                f"a step drops some of the boxes in {next(iter(boxes))!r}, but not their entries "
                f"in {name!r}. Name it in that Joint, or after the boxes in that map's "
                "input_columns, or leave it out with project()."
            )
