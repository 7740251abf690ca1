"""Files that are read in blocks: what is fetched, what is kept, and that the rows are right."""

import contextlib
import gc
import gzip
import hashlib
import io
import itertools
import json
import runpy
import tarfile
import threading
import uuid
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT, eventually, workers_alive

import mploader as ml
from mploader.plan import block_orders
from mploader.sources.images import streamed as tar_blocks
from mploader.sources.records import streamed as record_blocks
from mploader.sources.streaming import blocks
from mploader.sources.tables import jsonlines
from mploader.sources.tables import streamed as table_blocks
from mploader.storage import object_store

BLOCKS = ml.Shuffle.BLOCKS
ObjectServer = runpy.run_path(ROOT / "scripts/benchmarks/object_server.py")["ObjectServer"]


@pytest.fixture(autouse=True)
def new_cache(default_settings, monkeypatch, tmp_path):
    """Sizes are scaled down with the data. Calling the result moves to a new machine."""
    monkeypatch.setattr(object_store, "FIRST_WAIT_S", 0.001)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16 << 10)
    monkeypatch.setattr(blocks, "HEAD_PIECE_BYTES", 1 << 10)
    monkeypatch.setattr(table_blocks, "_OVERRUN_BYTES", 512)
    monkeypatch.setattr(block_orders, "FIRST_BLOCKS", 4)
    monkeypatch.setattr(block_orders, "MOST_BLOCKS", 8)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    for module in (tar_blocks, record_blocks, jsonlines):
        monkeypatch.setattr(module, "_HEAD_BYTES", 4 << 10)
    ml.config.set_executor("inline")

    def move():
        assert eventually(is_idle)
        monkeypatch.setenv("MPLOADER_CACHE", str(folder := tmp_path / uuid.uuid4().hex))
        return folder

    move()
    return move


def is_idle():
    return all(thread.name != "mploader-ahead" for thread in threading.enumerate())


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Connections stay open for the next request."""
    yield
    gc.collect()
    assert eventually(lambda: is_idle() and not workers_alive())


@pytest.fixture
def web(tmp_path):
    (tmp_path / "data").mkdir()
    with ObjectServer(tmp_path / "data") as server:
        yield server


def filler(n):
    return hashlib.shake_128(b"%d" % n).hexdigest(200 + n % 50)


def table_of(numbers):
    return pa.table({"n": list(numbers), "x": [*map(filler, numbers)]})


def tar_of(members):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, data in members:
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


def write(path, numbers):
    kind = path.name.split(".")[1]
    if kind == "parquet":
        pq.write_table(table_of(numbers), path, row_group_size=40, write_statistics=False)
    elif kind in ("arrow", "arrows"):
        table = table_of(numbers)
        with (pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream)(path, table.schema) as out:
            out.write_table(table, 40)
    elif kind == "tar":
        pairs = ([(f"{n}.cls", b"%d" % n), (f"{n}.txt", filler(n).encode())] for n in numbers)
        path.write_bytes(tar_of(itertools.chain(*pairs)))
    elif kind == "tfrecord":
        rows = ml.NumpySlicesDataset(table_of(numbers).to_pydict(), shuffle=False)
        rows.save(plain := path.with_name("plain.tfrecord"))
        plain.rename(path)
    elif kind == "jsonl":
        path.write_text("".join(json.dumps({"n": n, "x": filler(n)}) + "\n" for n in numbers))
    else:
        path.write_text("".join(f"{n} {filler(n)}\r\n\n" for n in numbers))
    if compress := {".gz": gzip.compress, ".z": zlib.compress}.get(path.suffix):
        path.write_bytes(compress(path.read_bytes(), 1))


SOURCES = {
    "parquet": ml.ParquetDataset,
    "arrow": ml.ArrowDataset,
    "arrows": ml.ArrowDataset,
    "tar": ml.WebDataset,
    "tfrecord": ml.TFRecordDataset,
    "jsonl": ml.JsonlDataset,
    "txt": ml.TextFileDataset,
}
KINDS = [*SOURCES, "tar.gz", "tfrecord.gz", "tfrecord.z", "jsonl.gz"]


class Data:
    """Files of about ``rows`` rows each, which are numbered through them all."""

    def __init__(self, web, kind, files=6, rows=90):
        self.web, self.source = web, SOURCES[kind.split(".")[0]]
        self.names = [f"{number:02}.{kind}" for number in range(files)]
        self.bounds = np.cumsum([0, *(rows + number % 3 for number in range(files))]).tolist()
        self.all = list(range(self.bounds[-1]))
        for name, pair in zip(self.names, itertools.pairwise(self.bounds), strict=True):
            write(web.folder / name, range(*pair))
        self.paths = [web.folder / name for name in self.names]
        self.size = sum(path.stat().st_size for path in self.paths)

    def __call__(self, **options):
        return self.source([f"{self.web.url}/{name}" for name in self.names], **options)

    def index(self):
        from click.testing import CliRunner

        from mploader.cli import main

        result = CliRunner().invoke(main, ["index", str(self.web.folder)])
        assert result.exit_code == 0, result.output

    def fetched(self):
        assert eventually(is_idle)
        return {name: size for name, size in self.web.taken().items() if name in self.names}


def number_of(row):
    """The row's number, after a check that its other value belongs to it."""
    n, x = str(row[0]).split() if len(row) == 1 else row
    n, x = int(np.ravel(n)[0]), x.tobytes().decode() if np.ndim(x) else str(x)
    assert x == filler(n)
    return n


def numbers(rows, count=None):
    return [number_of(row) for row in itertools.islice(rows, count)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_every_row_once_and_alike_from_anywhere(web, kind, new_cache):
    data = Data(web, kind, 4)
    ml.config.set_seed(1)
    in_order, rows = data(shuffle=False), data()
    assert sum(data.fetched().values()) < data.size / 4  # with nothing counted yet
    assert numbers(in_order) == data.all
    first, second = numbers(rows), numbers(rows)
    assert sorted(first) == sorted(second) == data.all != first != second
    assert numbers(data.source(data.paths, shuffle=BLOCKS)) == first
    data.index()
    new_cache()
    web.failing = 0.05
    assert numbers(data()) == first


@pytest.mark.parametrize("kind", ["parquet", "arrow", "tar", "tfrecord", "jsonl", "txt.gz"])
def test_a_rank_of_eight_fetches_its_share(web, kind, new_cache):
    data = Data(web, kind, 64 if kind == "txt.gz" else 8, 20 if kind == "txt.gz" else 600)
    data.index()
    new_cache()
    share = numbers(data().shard(8, 5, "exact"))
    assert sum(data.fetched().values()) <= 1.25 * data.size / 8
    assert len(set(share)) == (len(data.all) + 2) // 8


def test_a_narrow_parquet_column_costs_the_footers_and_itself(web):
    data = Data(web, "parquet")
    assert sorted(int(n) for (n,) in data().project("n")) == data.all
    footers = [pq.read_metadata(path) for path in data.paths]
    groups = [footer.row_group(n) for footer in footers for n in range(footer.num_row_groups)]
    column = sum(group.column(0).total_compressed_size for group in groups)
    assert sum(data.fetched().values()) == column + 4096 * len(footers)


@pytest.mark.parametrize("shuffle", [True, False, "files", "infile", "partial"])
def test_ranks_divide_the_rows_anew_in_each_epoch(web, shuffle):
    data = Data(web, "parquet")
    rows = data(shuffle=shuffle)
    ranks = [rows.shard(5, rank, "exact") for rank in range(5)]
    epochs = [[numbers(rank) for rank in ranks] for _ in range(2)]
    assert all(sorted(itertools.chain(*shares)) == data.all for shares in epochs)
    assert (epochs[0] != epochs[1]) == bool(shuffle)
    if shuffle is True:
        assert set(epochs[0][0]) != set(epochs[1][0])
    given = [numbers(data(shuffle=shuffle, num_shards=4, shard_id=rank)) for rank in range(4)]
    assert sorted(set(itertools.chain(*given))) == data.all
    assert set(map(len, given)) == {-(-len(data.all) // 4)}


@pytest.mark.parametrize("is_remote", [True, False])
def test_shuffling_files_keeps_the_rows_of_each_together(web, is_remote):
    data, files = Data(web, "tar", 5, 20), ml.Shuffle.FILES
    found = numbers(data(shuffle=files) if is_remote else ml.WebDataset(data.paths, shuffle=files))
    assert sorted(found) == data.all
    assert np.count_nonzero(np.diff(np.searchsorted(data.bounds, found, "right"))) == 4


def test_a_batch_of_sorted_data_has_the_classes_of_a_full_shuffle(web, monkeypatch):
    monkeypatch.setattr(block_orders, "FIRST_BLOCKS", 64)
    data = Data(web, "parquet", 64, 30)
    for rows in (data(), data(shuffle=False).shuffle(100)):
        batches = np.searchsorted(data.bounds, numbers(rows)[:1920], "right").reshape(-1, 64)
        assert np.mean([len(set(batch)) for batch in batches]) > 39  # 40.6 is expected


@pytest.mark.parametrize("workers", [0, 2])
def test_the_cache_never_passes_its_limit(web, new_cache, monkeypatch, workers):
    data = Data(web, "tar", 12, 40)
    ml.config.set_seed(3)
    expected = numbers(data())
    folder, seen = new_cache(), [0]
    monkeypatch.setenv("MPLOADER_REMOTE_CACHE_GB", str(data.size / 20 / 1e9))

    def watch():
        with contextlib.suppress(FileNotFoundError):
            seen.append(sum(path.stat().st_size for path in [*folder.glob("*/remote/??/*")]))

    web.watch = watch
    ml.config.set_executor("processes" if workers else "inline")
    rows = data(num_parallel_workers=workers)
    assert len(rows) == len(expected)
    data.fetched()
    assert numbers(rows) == expected
    assert 0 < max(seen) <= data.size / 20
    assert sum(data.fetched().values()) <= 1.1 * data.size * max(workers, 1)


def test_workers_fetch_each_block_once_under_any_start_method(web, new_cache, monkeypatch):
    monkeypatch.setattr(block_orders, "FIRST_BLOCKS", 64)  # as spawned workers have it
    data = Data(web, "tar", 6, 40)
    data.index()
    ml.config.set_seed(3)
    expected = numbers(data())
    ml.config.set_executor("processes")
    for method in ("fork", "spawn"):
        new_cache()
        ml.config.set_multiprocessing_start_method(method)
        ml.config.set_seed(3)
        rows = data(num_parallel_workers=2)
        data.fetched()
        assert numbers(rows) == expected
        assert sum(data.fetched().values()) == data.size


@pytest.mark.parametrize("kind", ["tar", "jsonl.gz", "txt"])
def test_an_endless_pipeline_starts_with_no_counts_and_is_the_same_with_them(web, kind):
    data = Data(web, kind, 32, 30)

    def share(rank, count):
        return numbers(data().repeat().shard(4, rank), count)

    early = share(1, 5)
    assert len(data.fetched()) <= 9
    shares = [share(rank, 200) for rank in range(4)]
    assert len(set(itertools.chain(*shares))) == 800
    assert len(data()) == len(data.all)
    assert share(1, 200) == shares[1] and shares[1][:5] == early
    passes = np.reshape(numbers(data().repeat(), 2 * len(data.all)), (2, -1))
    assert (np.sort(passes) == data.all).all() and (passes[0] != passes[1]).any()


CHAINS = {
    "an epoch": lambda rows, *place: rows.shard(*place, "exact"),
    "two passes": lambda rows, *place: rows.repeat(2).shard(*place, "exact"),
    "two sources": lambda rows, *place: (rows + rows).shard(*place, "exact"),
    "no end": lambda rows, *place: rows.repeat().shard(*place),
    "a filter": lambda rows, *place: rows.repeat().shard(*place).filter(lambda n, x: n % 7 > 0),
}


@pytest.mark.parametrize(
    ("kind", "chain"),
    [*(("parquet", chain) for chain in CHAINS), ("tar", "no end"), ("tar", "a filter")],
)
def test_resuming_on_other_numbers_of_ranks_loses_and_repeats_nothing(web, kind, chain):
    data = Data(web, kind, 12, 50)
    rows, seen, states = data(), [], None
    is_endless = chain in ("no end", "a filter")
    for world, count in [
        (3, 40),
        (2, 55),
        (2, 10),
        (3, 9),
        (4, 20),
        (1, 2000 if is_endless else None),
    ]:
        loops = [CHAINS[chain](rows, world, rank).create_tuple_iterator() for rank in range(world)]
        for rank, loop in enumerate(loops):
            if states:
                loop.load_state_dict(states[rank] if len(states) == world else states)
            seen += numbers(loop, count)
        states = json.loads(json.dumps([loop.state_dict() for loop in loops]))
    if is_endless:
        wanted = [n for n in data.all if n % 7 or chain == "no end"]
        assert sorted(seen[: len(wanted)]) == wanted
        assert sorted(seen[len(wanted) : 2 * len(wanted)]) == wanted
    else:
        assert sorted(seen) == sorted(data.all * (1 if chain == "an epoch" else 2))


@pytest.mark.parametrize("world", [2, 3])
def test_resuming_fetches_no_block_that_was_delivered(web, new_cache, world):
    data = Data(web, "tar.gz", 48, 10)
    data.index()
    loops = [data().shard(2, rank).create_tuple_iterator() for rank in range(2)]
    seen = set(itertools.chain(*(numbers(loop, 200) for loop in loops)))
    pairs = zip(data.names, itertools.pairwise(data.bounds), strict=True)
    delivered = {name for name, pair in pairs if seen >= set(range(*pair))}
    new_cache()
    resumed = [data().shard(world, rank, "pad").create_tuple_iterator() for rank in range(world)]
    data.fetched()
    for loop in resumed:
        loop.load_state_dict(loops[0].state_dict())
        seen |= set(numbers(loop))
    assert sorted(seen) == data.all
    assert len(delivered) > 20
    assert len(delivered & data.fetched().keys()) <= 1  # padding repeats the first rows


def test_an_endless_pipeline_with_no_index_resumes_on_a_new_machine_at_once(web, new_cache):
    data = Data(web, "tar", 64, 5)
    loop = data().repeat().shard(2, 1).create_tuple_iterator()
    numbers(loop, 130)  # the windows have 4, 8, 8, 6 and 6 files
    state, expected = json.loads(json.dumps(loop.state_dict())), numbers(loop, 10)
    new_cache()
    resumed = data().repeat().shard(2, 1).create_tuple_iterator()
    data.fetched()
    resumed.load_state_dict(state)
    assert numbers(resumed, 10) == expected
    assert len(data.fetched()) <= 6 + 6 + 4


def test_a_state_of_the_released_version_is_refused_with_its_reason(web):
    loop = Data(web, "parquet", 1)().create_tuple_iterator()
    next(loop)
    del (state := loop.state_dict())["files"]
    with pytest.raises(ValueError, match=r"0\.1, which downloaded .* set_epoch\(0\)"):
        loop.load_state_dict(state)


SIDECARS = {
    "sizes.json": lambda counts: counts,
    "_info.json": lambda counts: {
        "splits": {"train": {"filenames": [*counts], "shard_lengths": [*counts.values()]}}
    },
    "wids.json": lambda counts: {"shardlist": [{"url": k, "nsamples": counts[k]} for k in counts]},
}


@pytest.mark.parametrize("name", [*SIDECARS, "stats"])
def test_counts_that_other_tools_wrote_are_used_and_checked(web, name):
    data = Data(web, "tar", 3, 20)
    options = {"columns_list": ["cls", "txt"]}
    options |= {"index_file": f"{web.url}/{name}"} if name == "wids.json" else {}

    def describe(counts):
        each = {key.replace(".tar", "_stats.json"): {"successes": n} for key, n in counts.items()}
        for path, content in (each if name == "stats" else {name: SIDECARS[name](counts)}).items():
            (web.folder / path).write_text(json.dumps(content))

    describe(counts := dict(zip(data.names, np.diff(data.bounds).tolist(), strict=True)))
    assert len(data(**options)) == len(data.all)
    assert not data.fetched()
    assert sorted(numbers(data(**options))) == data.all
    describe(counts | {"01.tar": 20})
    with pytest.raises(OSError, match=r"01\.tar has 21 rows .* says 20"):
        list(data(**options))


def test_an_index_has_a_version_and_does_not_outlive_its_files(web, tmp_path):
    data = Data(web, "txt", 2)
    data.index()
    (web.folder / ".mploader-index.json").rename(moved := tmp_path / "index.json")
    rows = data(index_file=moved)
    data.fetched()
    assert len(rows) == len(data.all) and not data.fetched()
    write(data.paths[1], range(90, 100))
    with pytest.raises(ValueError, match=r"does not describe .*01\.txt"):
        data(index_file=moved)
    (web.folder / ".mploader-index.json").write_text(moved.read_text())
    assert numbers(data(shuffle=False)) == list(range(100))
    moved.write_text(json.dumps(json.loads(moved.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="an index of version 2"):
        data(index_file=moved)


def test_ranks_share_one_counting_pass_and_keep_it(web, tmp_path, run_script):
    data = Data(web, "txt.gz", 48, 5)
    source = f"""
        import multiprocessing, os
        import torch.distributed as dist
        import mploader as ml

        def count(rank):
            os.environ["MPLOADER_CACHE"] = f"{tmp_path}/machine{{rank}}"
            meeting = "file://{tmp_path}/meeting"
            dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
            urls = [f"{web.url}/{{name}}" for name in {data.names}]
            lengths = [len(ml.TextFileDataset(urls))]
            dist.barrier()
            dist.destroy_process_group()
            return [*lengths, len(ml.TextFileDataset(urls))]

        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(count, range(2), 1) == [[{len(data.all)}] * 2] * 2
    """
    run_script(source, env={"MPLOADER_REMOTE_CACHE_GB": "1e-6", "GLOO_SOCKET_IFNAME": "lo"})
    assert sum(data.fetched().values()) == data.size


def test_lines_are_whole_wherever_a_block_ends(web, monkeypatch):
    lines = ["a", "é" * 9, "bb", "c" * 70, "d", "e" * 7, "f" * 8, "last"]
    (web.folder / "a.txt").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    (web.folder / "b.txt").write_text("\r".join(lines), newline="")
    monkeypatch.setattr(table_blocks, "_OVERRUN_BYTES", 2)
    for size, name in itertools.product((3, 4, 7, 16), "ab"):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
        (path := web.folder / f"{name}.txt").touch()
        rows = ml.TextFileDataset(f"{web.url}/{path.name}", shuffle=False)
        assert [str(line) for (line,) in rows] == lines


def test_what_the_first_records_lack_is_an_error_and_never_dropped(web):
    rows = [{"n": n, "m": {"a": 1}} for n in range(900)]
    url, path = f"{web.url}/a.jsonl", web.folder / "a.jsonl"
    for late, cause in [
        ({"o": 1}, "new key 'o'"),
        ({"m": {"b": 1}}, "'m' holds"),
        ({"n": 0.5}, ""),
    ]:
        path.write_text("\n".join(map(json.dumps, [*rows, late])))
        with pytest.raises(
            ValueError, match=rf"record 900 of .*a\.jsonl\): .*{cause}.*column_types"
        ):
            list(ml.JsonlDataset(url).batch(1000))
    widened = ml.JsonlDataset(url, ["n", "o"], shuffle=False, column_types={"n": "f8", "o": str})
    assert [float(n) for n, _ in widened][-2:] == [899, 0.5]
    members = [(f"{n}.jpg", b"x") for n in range(30)] + [("y.png", b"y"), ("z.txt", b"z")]
    (web.folder / "a.tar").write_bytes(tar_of(members))
    samples = iter(ml.WebDataset(f"{web.url}/a.tar", shuffle=False))
    assert b"".join(x.tobytes() for (x,) in itertools.islice(samples, 31)) == b"x" * 30 + b"y"
    with pytest.raises(ValueError, match="sample 'z': it has a member that ends in 'txt'"):
        next(samples)


def test_bad_rows_are_skipped_one_by_one(web):
    pq.write_table(pa.table({"n": [1.0, 2.5, 3.0]}), web.folder / "a.parquet")
    (web.folder / "a.txt").write_bytes(b"1\n\xff\n3\n")
    (web.folder / "a.tar").write_bytes(tar_of([("a.cls", b"1"), ("b.cls", b"x"), ("c.cls", b"3")]))
    for rows in (
        ml.ParquetDataset(f"{web.url}/a.parquet", column_types={"n": "int32"}),
        ml.TextFileDataset(f"{web.url}/a.txt"),
        ml.WebDataset(f"{web.url}/a.tar"),
    ):
        ml.config.set_error_samples_mode("return")
        with pytest.raises(ValueError, match=f"record 1 of {web.url}/a"):
            list(rows)
        ml.config.set_error_samples_mode("skip")
        ml.config.set_error_samples_limit(1.0)
        assert sorted(int(n) for (n,) in rows) == [1, 3]


@pytest.mark.parametrize("randomize", [True, False])
def test_a_split_has_the_rows_that_it_has_on_a_disk_and_is_still_streamed(web, randomize):
    data = Data(web, "parquet", 16, 80)
    parts = data().split([0.7, 0.3], randomize)
    local = ml.ParquetDataset(data.paths, shuffle=False).split([0.7, 0.3], randomize)
    data.fetched()
    assert set(numbers(parts[0].shard(4, 1))) < set(numbers(local[0]))
    assert sum(data.fetched().values()) < 0.35 * data.size
    assert [sorted(numbers(p)) for p in parts] == [sorted(numbers(p)) for p in local]


def test_a_zip_keeps_rows_together_or_is_refused(web):
    data = Data(web, "parquet", 3)
    others = ml.NumpySlicesDataset({"m": data.all}, shuffle=False)
    pairs = [(int(n), int(m)) for n, _, m in data().zip(others)]
    assert pairs != sorted(pairs) == [(n, n) for n in data.all]
    parts = [rows.split([0.5, 0.5])[0] for rows in (data(), others)]
    assert all(n == m for n, _, m in parts[0].zip(parts[1]))
    with pytest.raises(ValueError, match="do not belong together"):
        data(shuffle=False).shard(2, 0).zip(others.shard(2, 0))
    assert all(n == m for n, _, m in data().zip(others).shard(2, 1))


def test_a_shard_that_cannot_reach_the_source_is_right_and_says_so(web):
    data = Data(web, "parquet", 2)
    with pytest.warns(UserWarning, match="every rank will fetch all"):
        assert numbers(data(shuffle=False).take(9).shard(2, 1, "exact")) == [1, 3, 5, 7]


def test_blocks_are_refused_where_there_are_none(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    for build in (
        lambda: ml.CSVDataset(tmp_path / "a.csv", shuffle=BLOCKS),
        lambda: ml.TextFileDataset(tmp_path / "a.csv", shuffle=BLOCKS, encoding="cp1252"),
        lambda: ml.NumpySlicesDataset([1], shuffle=BLOCKS),
    ):
        with pytest.raises(ValueError, match="BLOCKS"):
            build()
