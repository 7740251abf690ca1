import copy
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mploader.packed import PackedList

TEXT = st.text(st.characters(exclude_categories=()))  # lone surrogates too, as in file names
ITEMS = st.recursive(
    TEXT | st.binary() | st.integers() | st.none(),
    lambda inner: st.tuples(inner, inner) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(ITEMS, max_size=8), st.slices(8))
def test_it_reads_like_the_list_it_was_made_from(items, part):
    packed = PackedList(iter(items))
    assert [packed[i] for i in np.arange(-len(items), len(items))] == items + items
    assert list(packed[part]) == items[part]
    assert list(reversed(packed)) == items[::-1]
    assert packed == items == copy.deepcopy(packed) == pickle.loads(pickle.dumps(packed))
    assert packed != [*items, 0]


def test_it_cannot_be_changed_or_read_past_its_end():
    packed = PackedList([{"a": 1}, "\x80"])
    packed[0]["a"] = 2
    assert list(packed) == [{"a": 1}, "\x80"]
    with pytest.raises(TypeError):
        packed[0] = 1
    with pytest.raises(IndexError, match="index -3 is outside a list of 2"):
        packed[-3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_reads_it_all_copies_none_of_it(run_script, method):
    out = run_script(
        """
        import sys
        from contextlib import closing
        from mploader.packed import PackedList
        from mploader.workers.executors.processes import ProcessExecutor

        def own_kib():
            text = open("/proc/self/smaps_rollup").read()
            return int(text.split("Pss_Anon:")[1].split()[0])

        def growth(items):
            before = own_kib()
            assert sum(map(len, items)) == 400 * len(items)
            return own_kib() - before, before

        if __name__ == "__main__":
            items = PackedList(f"{i:0400}" for i in range(150_000))
            pool = ProcessExecutor(lambda _: lambda _: growth(items), 1, sys.argv[1])
            with closing(pool):
                print(*pool.result(pool.submit(0)), items.nbytes // 1024)
        """,
        method,
    )
    growth, at_start, size = map(int, out.split())
    assert growth < size / 20
    assert at_start < size
