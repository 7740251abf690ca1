"""Tells a table's source which columns the rest of the pipeline uses, so that it reads no others.

A step may also name a struct, such as ``messages`` for the columns ``messages.role`` and
``messages.content``. The source then gives it whole.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, cast

import numpy as np

from mploader import checks
from mploader.pipeline.graph import Graph
from mploader.plan import build
from mploader.plan.base import Context, Rows
from mploader.plan.collation import DeclaredTypes
from mploader.plan.stages import Select
from mploader.samplers import PKSampler

_KEEP_COLUMNS = {"Concat", "PaddedBatch", "Repeat", "Shard", "Shuffle", "Skip", "Split", "Take"}


class Use(NamedTuple):
    """What a step does with columns. It passes on, under their names, those that it does not make.

    ``renamed`` has the old name of each new one.
    """

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    renamed: dict[str, str] | None = None
    selects: bool = True  # it gives only the ``wanted`` columns


def _use_of(dataset: Graph) -> Use | None:
    """Return the step's use of its columns, or None if it may need them all."""
    if (use := getattr(dataset, "_use", None)) is not None:
        return cast(Use, use)
    name = dataset._step.name
    if name == "Batch":
        given = dataset._step.arguments()
        return None if given["per_batch_map"] or given["column_order"] else Use(selects=False)
    if name == "Mix":
        return None if dataset._step.arguments()["source_column"] else Use(selects=False)
    return Use(selects=False) if name in _KEEP_COLUMNS else None


def _has_table(dataset: Graph) -> bool:
    if dataset._children:
        return any(map(_has_table, dataset._children))
    return hasattr(getattr(dataset, "source", None), "narrowed")


def _passes_on(dataset: Graph) -> Use | None:
    return _use_of(dataset) if all(map(_has_table, dataset._children)) else None


def _offered(dataset: Graph, trait: str) -> set[str]:
    """The names in an attribute of its source that no step since has changed or dropped."""
    if not dataset._children:
        return set(getattr(getattr(dataset, "source", None), trait, ()))
    if (use := _passes_on(dataset)) is None:
        return set()
    names = set.intersection(*(_offered(child, trait) for child in dataset._children))
    changed = {*use.outputs, *(new for new, old in (use.renamed or {}).items() if new != old)}
    changed |= set(dataset._children[0]._columns) - set(dataset._columns)
    return {name for name in names if not any(_is_in(other, name) for other in changed)}


def _is_in(column: str, struct: str) -> bool:
    return f"{column}.".startswith(f"{struct}.")


def declared_types(dataset: Graph, changed: Collection[str] = ()) -> DeclaredTypes:
    """What the sources say of the dataset's columns, but for those about to be ``changed``."""
    uneven, integers, lists = (
        {name: said for name, said in _declared(dataset, trait).items() if name not in changed}
        for trait in DeclaredTypes._fields
    )
    return DeclaredTypes(set(uneven), set(integers), {k: np.dtype(v) for k, v in lists.items()})


def _declared(dataset: Graph, trait: str) -> dict[str, np.dtype | None]:
    """An attribute of its sources, by the present name of each column that is unchanged since."""
    if not dataset._children:
        said = getattr(getattr(dataset, "source", None), trait, ())
        return dict(said) if isinstance(said, dict) else dict.fromkeys(said)
    first, *others = (_declared(child, trait) for child in dataset._children)
    if dataset._step.name == "Zip":
        return dict(ChainMap(first, *others))
    use = Use() if dataset._step.name in ("Cache", "Mix") else _use_of(dataset)
    if use is None or dataset._batch_size:
        return {}
    agreed = dict(item for item in first.items() if all(item in other.items() for other in others))
    kept = ((name, (use.renamed or {}).get(name, name)) for name in dataset._columns)
    return {new: agreed[old] for new, old in kept if old in agreed and new not in use.outputs}


def columns_with(dataset: Graph, argument: str, asked: checks.Names) -> tuple[str, ...]:
    """The dataset's columns, with each struct that is ``asked`` for in the place of its members."""
    names, columns = checks.names(argument, asked), dataset._columns
    for name in (name for name in names if name not in dataset._columns):
        if not (members := [column for column in dataset._columns if _is_in(column, name)]):
            continue
        if name not in _offered(dataset, "wholes"):
            raise ValueError(
                f"{argument} names {name!r}, which is here the columns {members}. To have it "
                "whole, name it in the source's columns_list."
            )
        kept = (c if c not in members or c in names else name for c in columns)
        columns = tuple(dict.fromkeys([*kept, name]))
    return columns


def wanted(dataset: Graph, context: Context) -> Sequence[str]:
    """The columns that a dataset's plan is to give."""
    return context.wanted.get(dataset._token, dataset._columns)


def planned(dataset: Graph, context: Context, plan: Callable[[Context], Rows]) -> Rows:
    """Builds ``plan``, whose inputs are asked for no more columns than it needs."""
    if not _has_table(dataset):
        return plan(context)
    given = names = tuple(wanted(dataset, context))
    for link in dataset._sampler.chain() if dataset._sampler is not None else ():
        if isinstance(link, PKSampler) and link.class_column in set(dataset._columns) - set(names):
            names = (*names, link.class_column)
    asks = {dataset._token: names}
    if dataset._children and (use := _passes_on(dataset)):
        passed = ((use.renamed or {}).get(name, name) for name in names if name not in use.outputs)
        needed = tuple(dict.fromkeys([*passed, *use.inputs]))
        asks |= {child._token: needed for child in dataset._children}
        names = names if use.selects else needed
    elif dataset._children:
        names = dataset._columns
    rows = plan(context.but(wanted=asks))
    if set(names) == set(given):
        return rows
    return build.stage(context, rows, Select({name: name for name in given}))
