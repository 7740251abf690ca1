"""Runs a little of a plan before the workers are forked, so that they inherit compiled kernels.

Only built-in work is run here. The user's code could open files or start threads that do not
survive a fork, or crash the training process.
"""

from __future__ import annotations

import contextlib
import math
import time

import numpy as np

from mploader.plan.base import Node, Plan
from mploader.plan.grouping import Batched
from mploader.plan.streams import Parallel

_TRIAL_S = 0.002


def warm(root: Plan) -> float:
    """Returns the seconds that the workers' part of an epoch would take in one process."""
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
    # A whole batch may be slow, so start from one of its rows.
    for batched in (plan for plan in node.walk() if isinstance(plan, Batched)):
        row_s = _seconds_per_position(batched.child)
        if row_s * batched.size > _TRIAL_S:
            return row_s * batched.child.length
    return _seconds_per_position(node) * node.length


def _seconds_per_position(node: Node) -> float:
    def seconds(count: int) -> float:
        began = time.perf_counter()
        node.get(np.arange(count), 0).packed()
        return time.perf_counter() - began

    with contextlib.suppress(Exception):  # it is raised again when that row's turn comes
        if node.length:
            seconds(1)
            one = seconds(1)
            count = min(node.length, int(_TRIAL_S / one))
            return seconds(count) / count if count > 1 else one
    return 0.0
