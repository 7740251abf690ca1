"""Describes a pipeline by what decides its rows, to check a saved state against."""

from __future__ import annotations

import re

from mploader.declared import Declared
from mploader.pipeline.bad_samples import policy_of
from mploader.pipeline.base import Pipeline
from mploader.pipeline.mix_state import last_mix
from mploader.pipeline.serialization import declaration, encoded
from mploader.pipeline.state import Identity, step_text
from mploader.pipeline.steps import Trait
from mploader.pipeline.zipping import needs_realigning
from mploader.plan.source import Read, Source, Streamed
from mploader.samplers import BuiltinSampler

# A run may go on with other values of these.
_FREE = {
    "batch_size",
    "device",
    "max_bytes",
    "max_rowsize",
    "num_parallel_workers",
    "num_shards",
    "offload",
    "python_multiprocessing",
    "rank_id",
    "shard_id",
}
_NAMES_A_PLACE = re.compile("dir|file|path|schema|url")


def identity(pipeline: Pipeline) -> Identity:
    datasets = list(pipeline._lineage())
    mix = last_mix(pipeline)
    steps = [step_text(d._step.name, _arguments(d, d is mix)) for d in datasets]
    plans = pipeline._plan(pipeline._context(probing=True)).walk()
    reads = [plan for plan in plans if isinstance(plan, Read)]
    streamed = any(isinstance(read.source, Streamed) for read in reads)
    steps += map(_extent, reads)
    rank, world = max(pipeline._places(), key=lambda place: place.world, default=(0, 1))
    sizes, policy = [d._batch_size for d in datasets if d._batch_size], policy_of(pipeline)
    skips = policy is not None and not policy.replaces
    files = [*filter(None, map(_files_of, pipeline._sources()))]
    corrected = next(filter(None, map(_correction, datasets)), None)
    alike = not any(Trait.COUNT_VARIES in d._step.traits and d.is_sharded() for d in datasets)
    common = pipeline._common_seed() is not None
    return Identity(steps, sizes, rank, world, skips, files, corrected, alike, common, streamed)


def _extent(read: Read) -> str:
    source = read.source
    return source.extent if isinstance(source, Streamed) else f"a source of {read.length:,} rows"


def _files_of(source: Source) -> str | None:
    """Names the files from the folder that holds them all, so that the data may be moved."""
    listed = list(getattr(source, "file_sizes", tuple)())
    if not listed:
        return None
    paths = [path for path, _ in listed]
    folder, last = min(paths), max(paths)
    while not last.startswith(folder := folder[: folder.rfind("/", 0, -1) + 1]):
        pass
    start = len(folder)
    sizes = [size for _, size in listed if size is not None]
    label = f"{len(listed):,} file(s)" + f" of {sum(sizes):,} bytes" * (len(sizes) == len(listed))
    return step_text(label, {"names and sizes": [[path[start:], size] for path, size in listed]})


def _correction(dataset: Pipeline) -> str | None:
    """What version 0.1 did wrong at this step, if anything."""
    if dataset._loader_reorders:
        return "DataLoader ignored its shuffle argument"
    if dataset._step.name == "Split" and _cuts_other_rows(dataset):
        return "split cut a shuffled order, and now cuts the source's rows"
    if dataset._step.name == "Zip":
        if dataset._step.arguments()["shuffles"]:
            return "datasets that were shuffled one by one were zipped in the same order"
        if needs_realigning(dataset._children):
            return "zip paired rows that did not belong together"
    return None


def _cuts_other_rows(part: Pipeline) -> bool:
    """Whether cutting the source's rows differs from cutting one shuffled order."""
    of_source = bool(part._step.arguments()["of_source"])
    return of_source and (part.is_shuffled() or part._has_step("FlatMap"))


def _arguments(dataset: Pipeline, is_last_mix: bool) -> dict[str, object]:
    given = declaration(dataset)[0]
    if isinstance(dataset, Declared):  # data may be large, and may have been moved
        given = {k: v for k, v in given.items() if _is_option(k, v)} | {"columns": dataset._columns}
    if dataset._step.name == "Split":
        given["of_source"] = _cuts_other_rows(dataset) or None
    if is_last_mix:  # see ``mix_state``
        given |= {"weights": None, "schedule": None}
    if dataset._in_order:
        given["in_order"] = True
    if dataset._sampler is not None:
        given["sampler"] = [
            [
                type(link).__name__,
                _fixed(link.arguments()) if isinstance(link, BuiltinSampler) else None,
            ]
            for link in dataset._sampler.chain()
        ]
    return encoded(_fixed(given))


def _fixed(arguments: dict[str, object]) -> dict[str, object]:
    return {k: v for k, v in arguments.items() if k not in _FREE and v is not None}


def _is_option(name: str, value: object) -> bool:
    return isinstance(value, bool | int | float | str) and not _NAMES_A_PLACE.search(name)
