"""Names the stages that the probes of both pipelines and torch loaders report."""

from __future__ import annotations

import os

from mploader.declared import name_of


def step_name(step: object) -> str:
    """A function by its own name, even inside a partial or torchvision's ``Lambda``."""
    for wrapped in ("lambd", "func"):
        step = getattr(step, "__dict__", {}).get(wrapped, step)
    step = getattr(step, "func", step) if type(step).__name__ == "partial" else step
    name, code = str(name_of(step)), getattr(step, "__code__", None)
    if name == "<lambda>" and code:
        return f"lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return name
