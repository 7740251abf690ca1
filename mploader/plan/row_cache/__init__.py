"""``cache()``: the rewrite of a plan, and the rows that it keeps in shared memory."""
