"""The operator that gives each rank its share of the rows."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, cast

from mploader import checks, config, ranks
from mploader.pipeline.base import Operators, Result
from mploader.pipeline.operator import operator
from mploader.pipeline.steps import Trait
from mploader.plan import dealing, sharding
from mploader.plan.base import Context, Node, Rows

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Sharding(Operators[Result]):
    """The ``shard`` operator."""

    def shard(
        self,
        num_shards: int | ProcessGroup | DeviceMesh | None = None,
        shard_id: int | None = None,
        remainder: str = "pad",
        seed: int = 0,
        padded_column: str | None = None,
    ) -> Result:
        """Keep this rank's share of the rows, which is all of them when there is one process.

        Args:
            num_shards: The number of ranks, or the process group or device mesh of those that
                divide the data. By default it and ``shard_id`` come from ``torch.distributed`` or
                the launcher.
            shard_id: The share to keep, from 0. Give it with ``num_shards``.
            remainder: Rows that do not divide evenly are made up with the first rows ("pad"), left
                out ("drop"), or given to the first ranks ("exact").
            seed: Every order before this step follows it, and not ``config.set_seed``. It must be
                the same on all ranks. If a group or mesh leaves several ranks with one share, every
                draw follows it too, so that they get the same batches.
            padded_column: The name of a column to add, which is true for the made-up rows.

        Raises:
            ValueError: If the dataset is sharded already and ``num_shards`` is not given, or
                ``padded_column`` is given and nothing is padded.

        Example:
            >>> rows = ml.NumpySlicesDataset({"n": range(5)}, shuffle=False)
            >>> [[int(n) for (n,) in rows.shard(2, rank)] for rank in range(2)]
            [[0, 2, 4], [1, 3, 0]]
        """
        if not ranks.is_group(num_shards):
            count = cast(int | None, num_shards)
            return self._shard_by_number(count, shard_id, remainder, seed, padded_column)
        if shard_id is not None or self.is_sharded():
            raise ValueError("a group or a mesh needs an unsharded dataset, and gives the shard_id")
        rank, world = ranks.place_in(num_shards)
        dataset = self._shard_by_number(world, rank, remainder, seed, padded_column)
        if world < ranks.place().world:
            dataset._seed_if_common = lambda: seed
        return dataset

    @operator("Shard", Trait.MOVES_ROWS_ONLY)
    def _shard_by_number(
        self,
        num_shards: int | None = None,
        shard_id: int | None = None,
        remainder: str = "pad",
        seed: int = 0,
        padded_column: str | None = None,
    ) -> Result:
        checks.shards(num_shards, shard_id)
        checks.choice("remainder", remainder, ("pad", "drop", "exact"))
        seed = checks.integer("seed", seed)
        if num_shards is None and self.is_sharded():
            raise ValueError(
                "this dataset is sharded already, so each rank would get a share of a share"
            )
        if padded_column is not None and remainder != "pad":
            raise ValueError(f"padded_column marks padding, and remainder={remainder!r} has none")
        marker = [] if padded_column is None else [padded_column]
        names = checks.names("the result", [*self._columns, *marker])

        def place() -> ranks.Place:
            return ranks.Place(shard_id or 0, num_shards) if num_shards else ranks.place()

        def plan(context: Context) -> Rows:
            here = place()
            shared = context.same_order_everywhere(seed).but(
                batch_rows=context.batch_rows * here.world, before_shard=here.world > 1
            )
            child = self._plan(shared)
            if not isinstance(child, Node):  # a draw may decide which rows a stream has
                shared = shared.but(shared_seed=seed)
                child = self._plan(shared.deciding_rows() if context.first_rules else shared)
            if here.world > 1 and dealing.has_blocks(child) and not dealing.reaches_blocks(child):
                warnings.warn(
                    "every rank will fetch all of a streamed source, because of a step before "
                    "shard(). Call shard() before filter, batch, take, mix and pack.",
                    stacklevel=1,
                )
            return sharding.shard(child, here, remainder, padded_column)

        def seed_if_common() -> int | None:
            """Return the seed if the ranks share it.

            With no seed set, each process would have a random one.
            """
            is_shared = 1 < (num_shards or 0) < ranks.place().world
            return seed if is_shared and config.current().seed is None else None

        dataset = self._derive(names, plan)
        dataset._shard, dataset._seed_if_common = (place, remainder), seed_if_common
        return dataset
