import errno
import itertools
import json
import logging
import random

import numpy as np
import pytest
from bad_cases import Numbers, chunks, fail_on, image_folder

import mploader as ml
from mploader import config, vision
from mploader.config import ErrorSamplesMode
from mploader.engine import tasks


def allow(mode, workers=0, share=0.5):
    config.set_error_samples_mode(mode)
    config.set_error_samples_limit(share)
    config.set_num_parallel_workers(workers)
    config.set_seed(0)


def indexed(length, bad=(), name="n", **options):
    return ml.GeneratorDataset(Numbers(length, bad), [name], **{"shuffle": False} | options)


def streamed(length, bad=(), name="n"):
    return ml.GeneratorDataset(lambda: iter(range(length)), [name]).map(fail_on(bad))


def values(dataset):
    return [row[0].tolist() for row in dataset]


def replaced(numbers, bad):
    """Each bad number gives way to the good one before it, or else to the first good one."""
    last = next(number for number in numbers if number not in bad)
    return [last := last if number in bad else number for number in numbers]


@pytest.mark.parametrize("workers", [0, 2])
def test_damaged_jpegs_are_an_error_or_replaced_or_skipped_and_listed(tmp_path, workers, caplog):
    files = image_folder(tmp_path)
    config.set_num_parallel_workers(workers)
    images = ml.ImageFolderDataset(tmp_path, shuffle=False, decode=True)
    batches = images.map(vision.CenterCrop(32)).batch(16)
    assert config.get_error_samples_mode() is ErrorSamplesMode.RETURN
    with pytest.raises(ValueError) as raised:
        list(batches)
    assert files[0] in raised.value.__notes__[0]

    good = [number for number in range(100) if number not in (13, 57)]
    sound = ml.ImageFolderDataset(tmp_path, sampler=good, decode=True).map(vision.CenterCrop(32))
    pixels = {int(label): image for image, label in sound}
    everywhere = ml.bad_samples().total
    for mode, labels in [
        (ErrorSamplesMode.SKIP, good),
        (ErrorSamplesMode.REPLACE, replaced(range(100), (13, 57))),
    ]:
        config.set_error_samples_mode(mode)
        with caplog.at_level(logging.WARNING, "mploader"):
            got = list(batches)
        assert [label.tolist() for _, label in got] == chunks(labels, 16)
        assert np.array_equal(np.concatenate([i for i, _ in got]), [pixels[n] for n in labels])

    listed = batches.bad_samples()
    assert [(s.index, s.times, s.action) for s in listed] == [(n, 2, "replaced") for n in (13, 57)]
    assert listed[0].step == "Decode" and "is empty" in listed[1].cause
    assert listed.total == ml.bad_samples().total - everywhere == 4
    for file, sample, record in zip(files, listed, caplog.records, strict=True):
        assert file == sample.file and file in record.getMessage()


def test_a_record_that_fails_its_checksum_is_named_and_skipped(tmp_path):
    path = tmp_path / "rows.tfrecord"
    ml.NumpySlicesDataset({"n": np.arange(40)}, shuffle=False).save(str(path), file_type="tfrecord")
    data = bytearray(path.read_bytes())
    data[len(data) // 40 * 8 - 5] ^= 1
    path.write_bytes(data)
    allow("skip")
    rows = ml.TFRecordDataset([str(path)], shuffle=False).batch(13)
    assert values(rows) == chunks([[n] for n in range(40) if n != 7], 13)
    (sample,) = rows.bad_samples()
    assert (sample.file, sample.index) == (str(path), 7) and f"{path}, record 7" in sample.record


def noisy(number):
    return number + np.random.random(np.shape(number)) / 2


def numbered(rows, info):
    return ([row + 1000 * info.get_batch_num() for row in rows],)


SHAPES = {
    "rows": lambda rows, size: rows,
    "batches": lambda rows, size: rows.batch(size),
    "whole batches": lambda rows, size: rows.batch(size, True),
    "mapped batches": lambda rows, size: rows.batch(size).map(noisy),
    "numbered batches": lambda rows, size: rows.batch(size, per_batch_map=numbered),
    "repeated batches": lambda rows, size: rows.batch(size).repeat(2).map(noisy),
    "repeated rows": lambda rows, size: rows.repeat(2).batch(size),
    "steps": lambda rows, size: rows.batch(size).repeat().take(17),
    "shuffled batches": lambda rows, size: rows.batch(size).shuffle(4),
    "filtered": lambda rows, size: rows.filter(lambda n: int(n) % 5).batch(size),
    "sized": lambda rows, size: rows.batch(lambda info: size + info.get_batch_num() % 2),
    "buffered": lambda rows, size: rows.filter(lambda n: True).shuffle(5).batch(size),
    "local": lambda rows, size: rows.map(noisy, python_multiprocessing=False).batch(size),
}


@pytest.mark.parametrize("mode", ["replace", "skip"])
@pytest.mark.parametrize("shape", SHAPES)
def test_output_ignores_tasks_and_workers_and_resumes_exactly(shape, mode, monkeypatch):
    rng = random.Random(shape + mode)
    for case in range(2):
        length, size = rng.randrange(14, 30), rng.choice([1, 2, 3, 5])
        bad = {*rng.sample(range(length), 3), *[(), (0, 1, length - 2, length - 1)][case]}

        def build(bad=bad, length=length, size=size, case=case):
            return SHAPES[shape](indexed(length, bad, shuffle=not case).map(noisy), size)

        allow(mode, share=0.9)
        monkeypatch.setattr(tasks, "_MOST_POSITIONS", 1000)
        rows, states, whole = build().create_tuple_iterator(), [], []
        for (value,) in rows:
            whole.append(value.tolist())
            states.append(json.dumps(rows.state_dict()))
        following = values(rows)
        seen = {int(n) % 1000 for n in np.hstack(whole)} if "mapped" not in shape else set()
        assert not seen & bad

        allow(mode, 0 if case else 2, 0.9)
        monkeypatch.setattr(tasks, "_MOST_POSITIONS", rng.choice([1, 3]))
        assert values(build()) == whole

        allow(mode, share=0.9)
        for done in {*rng.sample(range(len(whole)), min(2, len(whole))), len(whole) - 1}:
            resumed = build().create_tuple_iterator()
            resumed.load_state_dict(json.loads(states[done]))
            assert json.dumps(resumed.state_dict()) == states[done]
            rest = whole[done + 1 :] or following
            assert next(resumed)[0].tolist() == rest[0]
            again = build().create_tuple_iterator()
            again.load_state_dict(resumed.state_dict())
            assert not rest[1:] or values(again) == rest[1:]


@pytest.mark.parametrize("source", [indexed, streamed])
@pytest.mark.parametrize("size", [1, 4, 7])
def test_batches_stay_full_and_in_order(source, size):
    bad = {0, 5, 6, 19, 28}
    allow("skip")
    good = chunks([n for n in range(29) if n not in bad], size)
    assert values(source(29, bad).batch(size)) == good
    assert values(source(29, bad).batch(size).repeat().take(30)) == (good * 30)[:30]
    assert {len(n) for n in values(source(29, bad).repeat().batch(size).take(9))} == {size}
    allow("replace")
    batches = values(source(29, bad).batch(size))
    assert list(map(len, batches)) == list(map(len, chunks(range(29), size)))
    for place, number in enumerate(itertools.chain(*batches)):
        assert number not in bad and (number == place or place in bad)


@pytest.mark.parametrize("mode", ["replace", "skip"])
def test_without_bad_samples_a_mode_changes_nothing_and_reads_each_row_once(mode):
    def run():
        source = Numbers(50)
        rows = ml.GeneratorDataset(source, ["n"]).map(noisy).batch(8).map(noisy)
        return len(rows), values(rows), source.reads

    allow("return")
    plain = run()
    allow(mode)
    assert run() == plain


def test_resuming_after_skipped_rows_reads_none_of_the_earlier():
    allow("skip")
    rows = indexed(2000, range(3, 2000, 50)).batch(10).create_tuple_iterator()
    list(itertools.islice(rows, 190))
    state, rest = rows.state_dict(), values(rows)
    source = Numbers(2000, range(3, 2000, 50))
    resumed = ml.GeneratorDataset(source, ["n"], shuffle=False).batch(10).create_tuple_iterator()
    resumed.load_state_dict(state)
    assert values(resumed) == rest
    assert source.reads < 300
    allow("replace")
    with pytest.raises(ValueError, match="bad samples were skipped"):
        resumed.load_state_dict(state)


def test_a_run_that_ended_on_a_bad_sample_goes_on_by_skipping():
    allow("return")
    rows = indexed(20, [9]).batch(4).create_tuple_iterator()
    next(rows), next(rows)
    state = rows.state_dict()
    allow("skip")
    rows.load_state_dict(state)
    assert values(rows) == [[8, 10, 11, 12], [13, 14, 15, 16], [17, 18, 19]]


@pytest.mark.parametrize("mode", ["replace", "skip"])
@pytest.mark.parametrize("remainder", ["pad", "drop"])
@pytest.mark.parametrize("source", [indexed, streamed])
def test_ranks_stay_in_step_and_keep_to_their_own_rows(source, remainder, mode):
    allow(mode)
    bad = {0, 3, 6, 10}
    for rank in range(3):
        own = values(source(31).shard(3, rank, remainder).batch(2))
        got = values(source(31, bad).shard(3, rank, remainder).batch(2))
        assert list(map(len, got)) == list(map(len, own))
        assert set(itertools.chain(*got)) == set(itertools.chain(*own)) - bad


def test_a_run_with_stand_ins_goes_on_with_other_ranks():
    allow("skip")
    bad, seen, state = {2, 13, 20}, [], None
    for world, steps in [(2, 2), (3, None)]:
        for rank in range(world):
            rows = iter(indexed(26, bad).shard(world, rank, padded_column="p").batch(2).repeat(2))
            if state:
                rows.load_state_dict(state)
            seen += [int(n) for ns, made in itertools.islice(rows, steps) for n in ns[~made]]
        state = rows.state_dict()
    assert sorted(seen) == sorted([n for n in range(26) if n not in bad] * 2)


def test_a_distributed_sampler_and_a_launcher_keep_the_steps_too(monkeypatch):
    allow("skip")
    assert len(values(indexed(20, [0, 2], num_shards=2, shard_id=0).batch(3))) == 4
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(values(indexed(10, [0, 2]).batch(3))) == 4


@pytest.mark.parametrize("source", [indexed, streamed])
def test_evaluation_counts_each_good_row_once(source):
    allow("skip")
    rows, good = source(10, [4, 5]), [0, 1, 2, 3, 6, 7, 8, 9]
    assert sorted(n for rank in range(4) for n in values(rows.shard(4, rank, "exact"))) == good
    marked = (rows.shard(4, rank, padded_column="p").rename("p", "q").batch(2) for rank in range(4))
    assert sorted(int(n) for each in marked for ns, made in each for n in ns[~made]) == good


@pytest.mark.parametrize("mode", ["replace", "skip"])
@pytest.mark.parametrize("source", [indexed, streamed])
def test_a_stand_in_never_comes_from_another_split(source, mode):
    allow(mode)
    bad = {0, 9, 10, 11, 12, 25}
    divisions = [lambda d: d.split([0.5, 0.5]), lambda d: (d.take(12), d.skip(12))]
    if source is indexed:
        divisions += [lambda d: d.batch(3).split([5, 5]), lambda d: d.batch(3).split([4, 6], False)]
        divisions += [lambda d: (d.batch(3).take(4), d.batch(3).skip(4))]
    for divide in divisions:
        for sound, damaged in zip(divide(source(30)), divide(source(30, bad)), strict=True):
            assert set(np.hstack(values(damaged))) == set(np.hstack(values(sound))) - bad


@pytest.mark.parametrize("mode", ["replace", "skip"])
def test_zipped_rows_stay_with_each_other(mode):
    allow(mode)
    for left, right, size in [(indexed, indexed, 0), (indexed, streamed, 0), (indexed, indexed, 2)]:
        sides = left(40, [3], "a"), right(40, [0, 8], "b")
        pairs = ml.zip([side.batch(size) if size else side for side in sides])
        a, b = map(np.hstack, zip(*pairs, strict=True))
        assert a.tolist() == b.tolist() and not {0, 3, 8} & set(a)
        assert len(a) == (40 if mode == "replace" else 40 - 3 * (size or 1))
        assert sorted(sample.index for sample in pairs.bad_samples()) == [0, 3, 8]
    with pytest.raises(OSError, match="rotten"):  # batches of a stream could not be kept together
        list(ml.zip([streamed(9, [4], "a").batch(2), streamed(9, (), "b").batch(2)]))


class Reader:
    def __iter__(self):
        self.numbers = iter(range(10))
        return self

    def __next__(self):
        return fail_on({0, 4, 9})(next(self.numbers))


@pytest.mark.parametrize("source", [Reader(), lambda: map(fail_on({0, 4, 9}), range(10))])
def test_an_iterator_goes_on_after_it_raises(source):
    rows = ml.GeneratorDataset(source, ["n"])
    allow("skip")
    assert values(rows) == [1, 2, 3, 5, 6, 7, 8]
    allow("replace")
    assert values(rows) == replaced(range(10), {0, 4, 9})
    assert [sample.index for sample in rows.bad_samples()] == [0, 4, 9]


def test_a_generator_that_raises_is_an_error_and_not_a_short_epoch():
    allow("skip")
    rows = ml.GeneratorDataset(lambda: (fail_on({4})(n) for n in range(10)), ["n"])
    with pytest.raises(OSError, match="a generator ends when it raises"):
        list(rows)


def test_steps_after_batching_lose_the_batch_and_unequal_shapes_stay_errors():
    def fussy(batch):
        return batch + fail_on({4})(batch[0]) * 0

    for source in (indexed, streamed):
        allow("skip")
        rows = source(12).batch(2).map(fussy)
        assert values(rows) == [[0, 1], [2, 3], [6, 7], [8, 9], [10, 11]]
        assert "the batch that begins with row 4" in rows.bad_samples()[0].record
        allow("replace")
        assert values(rows)[1:4] == [[2, 3], [2, 3], [6, 7]]
        for mode in ("skip", "replace"):
            allow(mode)
            with pytest.raises(ValueError, match="cannot stack"):
                list(source(12).map(lambda n: np.zeros(1 + (n == 5))).batch(2).map(noisy))


def test_caches_samplers_gates_and_flat_map():
    allow("skip")
    good = [0, 1, 2, 4, 5]
    for source in (indexed, streamed):
        cached = source(6, [3]).cache()
        assert values(cached) == values(cached) == good
    allow("return")
    with pytest.raises(ValueError, match="this cache was filled"):
        list(cached)
    allow("skip")
    assert values(indexed(6, [3], shuffle=None, sampler=iter(range(6))).batch(5)) == [good]
    flat = indexed(6).flat_map(lambda n: indexed(1).map(lambda _: fail_on({3})(n)))
    assert values(flat) == good and flat.bad_samples().total == 1
    gated, seen = indexed(6).sync_wait("step").map(fail_on({3})).batch(2), []
    for (batch,) in gated:
        seen += batch.tolist()
        gated.sync_update("step")
    assert seen == [0, 1, 2, 2, 4, 5]


def test_getters_pass_over_bad_samples_and_list_none():
    allow("skip")
    rows = indexed(10, [0]).batch(3)
    assert (len(rows), rows.output_shapes(), rows.bad_samples()) == (4, [[3]], ())


@pytest.mark.parametrize("mode", ["replace", "skip"])
@pytest.mark.parametrize("source", [indexed, streamed])
def test_past_the_share_it_is_the_samples_own_error_again(source, mode):
    assert config.get_error_samples_limit() == (0.1, 100)
    allow(mode, share=0.02)
    assert len(values(source(100, [7, 50]).batch(10))) == 10
    rows = source(100, [7, 50, 80]).batch(10)
    with pytest.raises(OSError, match="row 80 is rotten") as raised:
        list(rows)
    assert "3 bad samples are more than 2% of 100" in raised.value.__notes__[0]
    assert "row 80 of" in raised.value.__notes__[1]


@pytest.mark.parametrize("mode", ["replace", "skip"])
def test_faults_that_are_not_the_samples_are_prompt_errors(mode):
    allow(mode)
    too_many_files = OSError(errno.EMFILE, "too many open files")
    for error in (MemoryError(), KeyboardInterrupt(), ImportError(), NameError(), too_many_files):
        source = Numbers(100, [50], lambda _, error=error: error)
        with pytest.raises(type(error)):
            list(ml.GeneratorDataset(source, ["n"]).batch(8))
    with pytest.raises(ValueError, match="concat cannot join"):
        list(indexed(100) + indexed(1).map(lambda n: n.astype("f4")))

    calls = []

    def wrong(row):
        calls.append(row)
        return {"n": row}["m"]

    for shape in (
        lambda d: d.map(wrong),
        lambda d: d.map(wrong).batch(256),
        lambda d: d.batch(256).map(wrong),
        lambda d: d.filter(wrong),
    ):
        calls.clear()
        with pytest.raises(KeyError, match="not passed over"):
            list(shape(indexed(10**7)))
        assert len(calls) < 2000
    config.set_error_samples_limit(1)
    with pytest.raises(KeyError, match=r"every sample|no good sample"):
        list(streamed(5).map(wrong))
