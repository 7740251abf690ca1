"""The operator that holds batches back until the training loop lets them through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mploader import checks
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.steps import Trait
from mploader.plan.base import Context, Rows
from mploader.plan.gate import Gate, Gated


class Syncing(Operators[Result]):
    @operator("SyncWait", Trait.EACH_ROW)
    def sync_wait(
        self,
        condition_name: str,
        num_batch: int = 1,
        callback: Callable[[Any], object] | None = None,
    ) -> Result:
        """Let some batches through, and more only after each call of ``sync_update``.

        The operators after it run in this process, so they see what ``callback`` changes. Asking
        for a batch that has not been let through is a ``RuntimeError``.

        Args:
            condition_name: The name by which ``sync_update`` finds it.
            num_batch: The batches that pass at the start of an epoch, and after each update.
            callback: A function that ``sync_update`` calls with its ``data``.

        Raises:
            ValueError: If the pipeline has a ``sync_wait`` of that name already.

        Example:
            >>> scale = {"by": 1}
            >>> rows = ml.NumpySlicesDataset({"n": [1, 1, 1]}).sync_wait("scale", 1, scale.update)
            >>> scaled = rows.map(lambda n: n * scale["by"])
            >>> for (n,) in scaled:
            ...     print(n)
            ...     scaled.sync_update("scale", data={"by": 10 * int(n)})
            1
            10
            100
        """
        if condition_name in self._gates():
            raise ValueError(f"this pipeline has a sync_wait named {condition_name!r} already")
        if callback is not None:
            checks.function("callback", callback)
        gate = Gate(condition_name, checks.integer("num_batch", num_batch, 1), callback)

        def plan(context: Context) -> Rows:
            child = self._plan(context)
            return child if context.probing else Gated(child, gate, context.batch_rows)

        dataset = self._derive(self._columns, plan)
        vars(dataset)["_gate"] = gate
        return dataset

    def sync_update(
        self, condition_name: str, num_batch: int | None = None, data: object = None
    ) -> None:
        """Call the callback of one of this pipeline's ``sync_wait``, and let more batches through.

        Args:
            condition_name: The name that ``sync_wait`` was given.
            num_batch: The batches to let through. By default it is that ``sync_wait``'s number.
            data: What the callback gets.

        Raises:
            ValueError: If the pipeline has no ``sync_wait`` of that name.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": [1, 2]}, shuffle=False)
            >>> rows = rows.sync_wait("step", callback=print)
            >>> for (n,) in rows:
            ...     rows.sync_update("step", data=f"after row {n}")
            after row 1
            after row 2
        """
        gates = self._gates()
        gate = gates[checks.choice("condition_name", condition_name, gates)]
        gate.release(checks.optional_integer("num_batch", num_batch, 1), data)

    def disable_sync(self) -> None:
        """Let all batches through this pipeline's ``sync_wait`` from now on.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(3)}).sync_wait("step")
            >>> rows.disable_sync()
            >>> len(list(rows))
            3
        """
        for gate in self._gates().values():
            gate.disable()

    def _gates(self) -> dict[str, Gate]:
        gates = (getattr(dataset, "_gate", None) for dataset in self._lineage())
        return {gate.name: gate for gate in gates if gate}
