"""Learns what a plan's work is like before an executor is chosen for it.

That runs a little of it, so forked workers also inherit its compiled kernels. Only built-in work
is run here. The user's code could open files or start threads that do not survive a fork, or
crash the training process.
"""

from __future__ import annotations

import contextlib
import math
import time

import numpy as np

from mploader.plan.base import Node, Plan
from mploader.plan.block_orders import reads_ahead
from mploader.plan.grouping import Batched
from mploader.plan.source import Read
from mploader.plan.streams import Parallel

_TRIAL_S = 0.001
_GROWTH = 16


def shows_only_arrays(root: Plan) -> bool:
    """Whether arrays that are read in place are all that the user could change under the plan."""
    return not any(
        plan.runs_user_code or (plan.reads_user_state and not isinstance(plan, Read))
        for plan in root.walk()
    )


def bytes_to_gather(root: Plan) -> int | None:
    """Returns the mean size of a column, if the plan does nothing but copy rows out of arrays."""
    sizes = []
    for plan in root.walk():
        if isinstance(plan, Read):
            tables = getattr(plan.source, "tables", {})
            if not tables.keys() >= set(plan.names):
                return None
            arrays = [part for name in plan.names for part in tables[name].parts]
            if any(array.dtype.kind in "UT" for array in arrays):
                return None
            sizes += [array.nbytes for array in arrays]
        elif not _only_moves_rows(plan):
            return None
    return sum(sizes) // len(sizes)


def _only_moves_rows(plan: Plan) -> bool:
    if isinstance(plan, Parallel):
        return isinstance(plan.feed, Node) and not plan.stages
    return isinstance(plan, Node) and plan.moves_rows_only


def warm(root: Plan) -> float:
    """Returns the seconds that the workers' part of an epoch would take in one process."""
    token = reads_ahead.set(False)  # no thread may be left running, since a fork comes next
    try:
        return _warm(root)
    finally:
        reads_ahead.reset(token)


def _warm(root: Plan) -> float:
    seconds = 0.0
    for plan in root.walk():
        if isinstance(plan, Parallel):
            seconds += _warm_node(plan.feed) if isinstance(plan.feed, Node) else math.inf
            if plan.stages:
                plan.preload()
                for stage in plan.stages:
                    for node in stage.reads:
                        _warm_node(node)
                seconds = math.inf
    return seconds


def _warm_node(node: Node) -> float:
    children = [child for child in node.children if isinstance(child, Node)]
    if node.has_user_code():
        node.preload()
        for child in children:
            _warm_node(child)
        return math.inf
    # A whole batch may be slow, so start from its rows.
    for batched in (plan for plan in node.walk() if isinstance(plan, Batched)):
        row_s = _seconds_per_position(batched.child, batched.size)
        if row_s * batched.size > _TRIAL_S:
            return row_s * batched.child.length
    return _seconds_per_position(node, node.length) * node.length


def _seconds_per_position(node: Node, most: int) -> float:
    """Times ever more positions, up to ``most``, until the cost of a call is a small part."""

    def seconds(count: int) -> float:
        began = time.perf_counter()
        node.get(np.arange(count), 0).packed()
        return time.perf_counter() - began

    most = min(most, node.length)
    with contextlib.suppress(Exception):  # it is raised again when that row's turn comes
        if most:
            seconds(1)
            count, took = 1, seconds(1)
            while count < most and took < _TRIAL_S:
                count = min(count * min(math.ceil(2 * _TRIAL_S / took), _GROWTH), most)
                took = seconds(count)
            return took / count
    return 0.0
