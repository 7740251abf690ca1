"""What holds for every pipeline, tried with real processes."""

import ast
import gc
import graphlib
import os
import random
import re
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from cifar_files import write_cifar
from conftest import ROOT, workers_alive
from fault_cases import ended

import mploader as ml
from mploader import vision

WIDTH = 20_000  # makes a row large enough to travel through a slot


def numbered(count=60, workers=2, width=WIDTH):
    """Each row is filled with its number. No user code runs, so the workers are kept."""
    rows = ml.NumpySlicesDataset(
        {"x": [[n] for n in range(count)], "n": range(count)}, shuffle=False
    )
    return rows.map(ml.transforms.PadEnd([width], 7), "x", num_parallel_workers=workers)


def pids():
    return {process.pid for process in workers_alive()}


@pytest.mark.parametrize(
    ("executor", "workers"), [("inline", 0), ("threads", 2), ("auto", 1), ("auto", 3)]
)
def test_kept_views_are_never_overwritten(executor, workers):
    ml.config.set_executor(executor)
    dataset = numbered(workers=workers).batch(2)
    kept = [x[1, :3] for x, _ in dataset]
    for _ in range(3):
        for x, _ in dataset:
            x[...] = -1
    del dataset
    gc.collect()
    assert [view.tolist() for view in kept] == [[n, 7, 7] for n in range(1, 60, 2)]


def test_a_batch_stays_valid_in_a_child_forked_later():
    dataset = numbered().batch(2)
    kept = [x for x, _ in dataset][:5]
    go_read, go_write = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(go_read, 1)
            assert [int(n[0]) for _, n in dataset] == list(range(0, 60, 2))
            assert [x[0, 0] for x in kept] == [0, 2, 4, 6, 8]
            os._exit(0)
        finally:
            os._exit(1)
    del kept
    for _ in range(5):
        for x, _ in dataset:
            x[...] = -1
    os.write(go_write, b"x")
    assert os.waitpid(child, 0)[1] == 0
    os.close(go_read), os.close(go_write)


def test_kept_batches_cost_no_descriptors_and_labels_keep_no_images(run_script):
    source = """
        import resource, numpy as np, psutil, mploader as ml

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data = {"x": [[n] for n in range(6000)], "n": range(6000)}
        rows = ml.NumpySlicesDataset(data, shuffle=False)

        def batches(width):
            return rows.map(ml.transforms.PadEnd([width]), "x", num_parallel_workers=3).batch(2)

        labels = [n for _, n in batches(100_000)]  # 4.8 GB of x goes by
        assert np.concatenate(labels).tolist() == list(range(6000))
        assert psutil.Process().memory_info().vms < 4e9 and psutil.Process().memory_info().rss < 4e8
        kept = list(batches(3000))
        assert [x[1, 0] for x, _ in kept] == list(range(1, 6000, 2))
        many = [rows.batch(3000, num_parallel_workers=3) for _ in range(30)]
        assert all(len(list(dataset)) == 2 for dataset in many)
        print(psutil.Process().num_fds())
    """
    assert int(run_script(source)) < 128


def noisy(x):
    return x + np.random.normal() + random.gauss(0, 1) + np.random.rand(3).sum() + random.random()


def test_output_follows_seed_and_epoch_alone(tmp_path):
    write_cifar(tmp_path, {"data_batch_1.bin": 90, "data_batch_2.bin": 41})

    def two_epochs(workers, method="fork", seed=5, delay=0.0):
        ml.config.set_seed(seed)
        ml.config.set_multiprocessing_start_method(method)
        dataset = ml.Cifar10Dataset(tmp_path, num_parallel_workers=workers)
        dataset = dataset.map([vision.RandomCrop(32, 4), vision.RandomHorizontalFlip()], "image")
        dataset = dataset.map([noisy, lambda x: time.sleep(delay * (x % 1)) or x], "label").batch(4)
        return [b"".join(x.tobytes() + y.tobytes() for x, y in dataset) for _ in range(2)]

    first, second = expected = two_epochs(0)
    assert first != second
    assert two_epochs(0, seed=6)[0] != first
    assert two_epochs(1) == two_epochs(3, delay=0.004) == expected
    assert two_epochs(2, "forkserver") == two_epochs(1, "spawn") == expected


def test_global_generators_give_every_row_its_own_sound_stream():
    def draws(_):
        return np.array(
            [random.random(), random.random(), *np.random.rand(2), np.random.rand(999)[-1]]
        )

    ml.config.set_seed(0)
    before = random.getstate(), np.random.get_state()[1].tobytes()
    (values,) = next(
        iter(ml.NumpySlicesDataset(range(8000), num_parallel_workers=0).map(draws).batch(8000))
    )
    assert (random.getstate(), np.random.get_state()[1].tobytes()) == before
    assert len(np.unique(values)) == values.size
    assert np.abs(np.corrcoef(np.hstack([values[1:], values[:-1]]).T) - np.eye(10)).max() < 0.05
    assert np.abs(np.sort(values, axis=0) - np.linspace(0, 1, 8000)[:, None]).max() < 0.025


def test_a_function_that_seeds_for_itself_gets_the_usual_numbers():
    def seeded(n):
        np.random.seed(int(n)), random.seed(int(n))
        return np.random.normal() + random.random()

    values = [x.item() for (x,) in ml.NumpySlicesDataset(range(5), shuffle=False).map(seeded)]
    assert values == [
        np.random.RandomState(n).normal() + random.Random(n).random() for n in range(5)
    ]


def test_workers_are_kept_between_loops_until_the_dataset_goes():
    dataset = numbered().batch(4)
    for _ in dataset:
        break
    first = pids()
    assert [n[0] for _, n in dataset] == [n[0] for _, n in dataset] == list(range(0, 60, 4))
    assert pids() == first
    assert len(first) == 2
    del dataset
    assert not pids()


def test_changes_between_loops_are_seen():
    scale, data = [1], np.arange(4)
    mapped = ml.NumpySlicesDataset(range(4), shuffle=False).map(lambda x: x * scale[0]).batch(4)
    sliced = ml.NumpySlicesDataset(data, shuffle=False, num_parallel_workers=2).batch(4)
    iterator = mapped.create_tuple_iterator()
    for scale[0] in (1, 2, 3):
        data[:] = np.arange(4) * scale[0]
        assert [[x.tolist() for (x,) in each] for each in (mapped, iterator, sliced)] == [
            [data.tolist()]
        ] * 3


def test_prefetch_is_bounded_and_break_leaves_no_worker(tmp_path):
    def slow(x):
        (tmp_path / str(x)).touch()
        time.sleep(0.02)
        return x

    ml.config.set_prefetch_size(3)
    for _ in ml.NumpySlicesDataset(range(500), num_parallel_workers=2).map(slow):
        time.sleep(0.5)
        break
    assert not pids()
    assert len(os.listdir(tmp_path)) <= 2 * 3 + 1


def test_nested_loops_and_other_threads_get_whole_epochs():
    dataset, seen = numbered(6).batch(2), []
    assert [(int(a[0]), int(b[0])) for _, a in dataset for _, b in dataset] == [
        (a, b) for a in (0, 2, 4) for b in (0, 2, 4)
    ]
    iterator = iter(numbered(60).batch(2))
    thread = threading.Thread(target=lambda: seen.append(next(iterator)[1][0]))
    thread.start(), thread.join()  # the workers must outlive the thread that started them
    time.sleep(0.1)
    assert seen + [n[0] for _, n in iterator] == list(range(0, 60, 2))


@pytest.mark.parametrize("stream", [False, True])
def test_killed_workers_are_replaced_and_no_row_is_lost(stream):
    source = (lambda: iter(range(300))) if stream else range(300)
    dataset = ml.GeneratorDataset(source, ["n"], shuffle=False, num_parallel_workers=2)
    seen = []
    for (x,) in dataset.map(lambda n: time.sleep(0.002) or np.full(WIDTH, n)).batch(3):
        seen += x[:, -1].tolist()
        if len(seen) in (30, 180):
            os.kill(max(pids()), signal.SIGKILL)
    assert seen == list(range(300))


def test_a_row_that_kills_workers_is_named(tmp_path):
    write_cifar(tmp_path, {"data_batch_1.bin": 5, "data_batch_2.bin": 9})
    labelled = ml.zip(
        (
            ml.Cifar10Dataset(tmp_path, shuffle=False),
            ml.NumpySlicesDataset(range(14), "n", shuffle=False),
        )
    )
    dataset = labelled.map(lambda n: os.abort() if n == 7 else n, "n").batch(2)
    with pytest.raises(
        ml.WorkerDied, match=r"worker \d .*SIGABRT.*row 7 \(record 2 of .*data_batch_2.bin\)"
    ):
        list(dataset)


def test_a_reader_that_kills_workers_has_its_rows_named():
    class Fatal(ml.Source):
        columns = ("n",)

        def __len__(self):
            return 4

        def open(self):
            return lambda rows: os._exit(3)

    with pytest.raises(ml.WorkerDied, match=r"status 3.*row 0 of Fatal, row 1 of Fatal"):
        list(ml.SourceDataset(Fatal(), shuffle=False).batch(2))


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_an_exception_comes_in_its_turn_with_its_type_operator_and_row(workers, stream):
    class Unreadable(LookupError):
        pass

    def parse(n):
        if n == 205:
            raise Unreadable("no good")
        return n

    source = (lambda: iter(range(900))) if stream else range(900)
    dataset = ml.GeneratorDataset(source, ["n"], shuffle=False, num_parallel_workers=workers)
    seen = []
    with pytest.raises(Unreadable, match=r"no good\n.*parse, map\(n\), row 205 of") as caught:
        for (x,) in dataset.map(parse).batch(10):
            seen += x.tolist()
    assert seen == list(range(200))
    assert not workers or 'raise Unreadable("no good")' in str(caught.value.__cause__)
    assert not pids()


def test_a_built_in_transform_names_the_row_too():
    dataset = (
        ml.NumpySlicesDataset([0, 1, 2, 9, 1], ["label"]).map(ml.transforms.OneHot(3)).batch(5)
    )
    with pytest.raises(ValueError, match=r"one is 9\n.*OneHot, map\(label\), row 3 of"):
        list(dataset)


LOOPING = """
    import os, re, sys, time, numpy as np, mploader as ml

    def work(x):
        if sys.argv[2] == "stuck" and x == 50:
            os.write(1, b"running\\n")
            re.match("(a+)+$", "a" * 99 + "b")  # holds the GIL for ever
        return np.full(20_000, x)

    if __name__ == "__main__":
        ml.config.set_multiprocessing_start_method(sys.argv[1])
        dataset = ml.NumpySlicesDataset(range(99), shuffle=False, num_parallel_workers=2).map(work)
        for step, _ in enumerate(dataset.repeat()):
            if step == 20 and sys.argv[2] != "stuck":
                print("running", flush=True)
                time.sleep(60 if sys.argv[2] == "idle" else 0)
"""


@pytest.mark.parametrize(
    ("method", "state"),
    [
        ("fork", "busy"),
        ("fork", "idle"),
        ("fork", "stuck"),
        ("forkserver", "stuck"),
        ("spawn", "busy"),
    ],
)
def test_nothing_outlives_a_killed_parent(script, method, state):
    shared_before = set(os.listdir("/dev/shm"))
    process = script(LOOPING, method, state)
    assert process.stdout.readline() == "running\n"
    time.sleep(0.2)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 2
    assert not any(
        "/dev/shm" in m.path
        for p in family
        for m in p.memory_maps()
        if m.path.removeprefix("/dev/shm/") not in shared_before
    )
    process.kill()
    assert ended(family)


@pytest.mark.parametrize("state", ["busy", "stuck"])
def test_ctrl_c_ends_the_program_with_one_traceback(script, state):
    process = script(LOOPING, "fork", state)
    assert process.stdout.readline() == "running\n"
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=20)[1].count("KeyboardInterrupt") == 1
    assert ended(family)


def test_iteration_works_again_after_ctrl_c_at_any_moment(run_script):
    source = """
        import os, random, signal, numpy as np, psutil, mploader as ml

        rows = ml.NumpySlicesDataset([[n] for n in range(40)], shuffle=False)
        kept = rows.map(ml.transforms.PadEnd([20_000])).batch(2, num_parallel_workers=2)
        presses = []

        def press(*_):
            presses.append(1)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGALRM, press)
        random.seed(0)
        for dataset in [kept, kept.map(lambda x: x)] * 20:
            try:  # a finalizer can swallow one, in any program, and then the user presses again
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.03), 3)
                while True:
                    for _ in dataset:
                        pass
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert [x[0, 0] for (x,) in dataset] == list(range(0, 40, 2))
        assert len(presses) < 45
        print(len(psutil.Process().children()))
    """
    assert int(run_script(source)) <= 2


def test_an_iterator_alive_at_exit_does_not_delay_it(script):
    process = script("""
        import time, mploader as ml
        numbers = ml.NumpySlicesDataset(range(99), shuffle=False)
        rows = iter(numbers.map(lambda x: time.sleep(60 * (x > 0)) or x))
        next(rows)
    """)
    assert process.communicate(timeout=30) == ("", "")


def test_importing_loads_no_heavy_library(run_script):
    loaded = run_script("import sys, mploader; print(*sys.modules)").split()
    assert not {"torch", "numba", "h5py", "cv2", "PIL", "pyarrow", "rich"} & set(loaded)


def test_a_missing_library_names_its_extra(run_script):
    source = """
        import sys, mploader
        sys.modules["torch"] = None
        try:
            mploader.DataLoader
        except ImportError as error:
            print(error)
    """
    assert 'pip install ".[torch]"' in run_script(source)


LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"profiling"},
    {"loader", "criteo"},
    {"sources"},
    {"pipeline"},
    {"engine"},
    {"samplers"},
    {"plan"},
    {"vision", "text", "video", "audio"},
    {"transforms"},
    {"formats", "imaging"},
    {"storage"},
    {"randomness"},
    {"columns", "packed", "config", "device"},
    {"kernels"},
    {"progress"},
    {"workers", "checks", "declared", "extras", "jsonfile", "version"},
    {"ranks", "tracing"},
    {"storage.disk_cache"},  # which kernels are kept in
    {"storage.cache_folders"},
]


def test_kernels_import_numba_before_its_parts_so_that_threads_may_load_them_at_once():
    sources = [path.read_text() for path in (ROOT / "kernels").rglob("*.py")]
    firsts = [re.search(r"^(?:from|import) (numba\S*)", source, re.M) for source in sources]
    assert {found[1] for found in firsts if found} == {"numba"}


READS_FRAMES_OR_CODE = {
    "loader/frameworks": "torch, Lightning, Accelerate and Trainer offer no hook",
    "randomness": "it finds the generators and the data that a function names",
    "workers/platform/fork_safety.py": "a fork would hang on another thread's import lock",
    "workers/executors/base.py": "it prints the stack of a thread that has stalled",
    "plan/bad_samples/skip_errors.py": "an error that has left a generator has ended it",
    "pipeline/serialization.py": "it compares two functions",
    "kernels/compiler/numba_cache.py": "a kernel is cached under its code",
    "profiling/stage_names.py": "a lambda is named by its file and line",
    "cli/run.py": "it leaves its own frames out of a traceback",
}


def test_frames_and_bytecode_are_read_only_where_nothing_else_would_do():
    reading = re.compile(
        r"\.(f_(back|code|locals|globals)|co_[a-z]+|__code__|_getframe|_current_frames|tb_frame)\b"
        r"|\b(currentframe|inspect\.stack|(walk|extract)_stack|(import|from) dis)\b"
    )
    found = set()
    for folder, _, files in os.walk(ROOT / "mploader", followlinks=True):
        for path in (ROOT / folder / name for name in files if name.endswith(".py")):
            if reading.search(path.read_text()):
                name = path.relative_to(ROOT / "mploader").as_posix()
                found.add(next(filter(name.startswith, READS_FRAMES_OR_CODE), name))
    assert found == set(READS_FRAMES_OR_CODE)


def test_imports_point_downward():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    upward = []

    def layer(names):
        return ".".join(names[:2]) if ".".join(names[:2]) in level else names[0]

    for folder, _, files in os.walk(ROOT / "mploader", followlinks=True):
        for path in (ROOT / folder / name for name in files if name.endswith(".py")):
            part = layer(path.relative_to(ROOT / "mploader").with_suffix("").parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    for package, *inside in ((prefix + a.name).split(".") for a in node.names):
                        assert package not in ("kernels", "workers"), path
                        if package == "mploader" and (used := layer(inside)) != part:
                            upward += [(path.name, used)] * (level[used] <= level[part])
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    modules = {}
    for folder, _, files in os.walk(ROOT / "mploader", followlinks=True):
        for path in (ROOT / folder / name for name in files if name.endswith(".py")):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            modules[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    order = graphlib.TopologicalSorter()
    for name, tree in modules.items():
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            order.add(name, *{each if each in modules else node.module for each in inner} - {name})
    assert "mploader.pipeline.dataset" in order.static_order()  # which raises for a circle
