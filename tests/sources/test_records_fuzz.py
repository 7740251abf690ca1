"""The parsers on damaged input, in a process whose kernels check every access.

For a longer run, with ``PYTHONPATH=tests/support``:
``NUMBA_BOUNDSCHECK=1 python tests/sources/test_records_fuzz.py SEED ROUNDS``.
"""

import collections
import sys
import tempfile
from pathlib import Path

import numpy as np
from record_files import dataset_of, example, masked_crc, write_tfrecord

import mploader as ml
from mploader.columns.casts import BadRow
from mploader.formats import mindrecord, mindrecord_writer, tfrecord
from mploader.formats.channels import Feature

_TELLING_BYTES = [0, 1, 2, 8, 10, 13, 18, 26, 0x7F, 0x80, 0xFF, 0xCA, 0xCB, 0xCF, 0xD3, 0xDB, 0xDF]


def integers(rng):
    count = rng.integers(60)
    return rng.integers(-(2**40), 2**62, count) >> rng.integers(rng.choice([0, 35, 50]), 63, count)


def mutated(rng, payload):
    data = bytearray(payload)
    for _ in range(rng.integers(1, 4)):
        at, action = rng.integers(len(data) + 1), rng.integers(5)
        if action == 0:
            del data[at:]
        elif action == 1:
            data[at:at] = b"\xff" * rng.integers(12)
        else:
            data[at : at + 1] = [rng.integers(256) if action == 2 else rng.choice(_TELLING_BYTES)]
    return bytes(data)


def attempt(decoder, record, features, outcomes):
    data = np.frombuffer(record, np.uint8)
    try:
        decoder(np.array([[data.ctypes.data, len(data)]] * 2), [(f, f.dtype) for f in features])
        outcomes["read"] += 1
    except BadRow:
        outcomes["refused"] += 1


def fuzz_tfrecord(rng, rounds, folder):
    kinds = [("integers", None, "i8"), ("integers", None, "i4"), ("floats", "f4", "f4")]
    kinds += [("bytes", "u1", "u1"), ("strings", "u1", "U")]
    features = [
        Feature(f"feature_{n}", n, storage, item and np.dtype(item), np.dtype(dtype), (-1,))
        for n, (storage, item, dtype) in enumerate(kinds)
    ]
    names, outcomes, rows = [f.name for f in features], collections.Counter(), []
    for _ in range(rounds // 50):
        values = integers(rng), integers(rng) % 2**29, rng.random(rng.choice([3, 700]), "f4")
        rows.append(dict(zip(names, [*values, [rng.bytes(9), b""], [b"text"]], strict=True)))
        payload, decoder = example(rows[-1], rng.random() < 0.8), tfrecord.decoder(names, False)
        for _ in range(50):
            damaged = mutated(rng, payload)
            length = len(damaged).to_bytes(8, "little")
            record = length + masked_crc(length) + damaged + bytes(4)
            attempt(decoder, record, features, outcomes)
            data = np.frombuffer(record, np.uint8)
            tfrecord.survey("data", [np.array([[data.ctypes.data, len(data)]])], False)
    path = write_tfrecord(folder / "data.tfrecord", rows)
    for read, row in zip(ml.TFRecordDataset(path, shuffle=False), rows, strict=True):
        assert all(map(np.array_equal, read[:3], row.values()))
    fuzz_file(rng, rounds, path, ml.TFRecordDataset, outcomes)
    return outcomes


def fuzz_mindrecord(rng, rounds, folder):
    mindrecord_writer.HEADER_BYTES, mindrecord_writer.PAGE_BYTES = 4096, 2048
    rows = [
        {"a": integers(rng), "b": integers(rng).astype("i4"), "c": rng.random(3), "d": n << 5 * n}
        | {"e": rng.random(), "f": "text" * n}
        for n in range(10)
    ]
    dataset_of(rows).save(path := folder / "data.mindrecord")
    for read, row in zip(ml.MindDataset(path, shuffle=False), rows, strict=True):
        assert all(map(np.array_equal, read, row.values()))
    header, data = mindrecord.read_header(str(path)), np.fromfile(path, "u1")
    index, outcomes = mindrecord.scan("", header, data), collections.Counter()
    halves = list(zip(mindrecord.decoders(header), (header.blobs, header.scalars), strict=True))
    for number in range(rounds):
        start, stop = index[number // 2 % len(rows)].reshape(2, 2)[number % 2]
        damaged, (decoder, features) = mutated(rng, data[start + 8 : stop]), halves[number % 2]
        attempt(decoder, len(damaged).to_bytes(8, "little") + damaged, features, outcomes)
    fuzz_file(rng, rounds, path, ml.MindDataset, outcomes)
    return outcomes


def fuzz_file(rng, rounds, path, source, outcomes):
    whole = path.read_bytes()
    used = np.flatnonzero(np.frombuffer(whole, np.uint8))
    for _ in range(rounds // 20):
        at = rng.choice(used)
        path.write_bytes(
            whole[:at] + mutated(rng, whole[at : at + 4])[:4].ljust(4) + whole[at + 4 :]
        )
        try:
            list(source(path))
        except (ValueError, FileNotFoundError) as error:
            assert path.name in str(error), error
            outcomes["files refused"] += 1


def fuzz(seed, rounds, targets=(fuzz_tfrecord, fuzz_mindrecord)):
    ml.config.set_executor("inline")
    for target in targets:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = target(np.random.default_rng(seed), rounds, Path(folder))
        assert len(outcomes) == 3, outcomes
        print(target.__name__, dict(outcomes))


_PRELUDE = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"


def test_no_damage_reaches_outside_a_record(run_script):
    source = """
import numpy as np, pytest, test_records_fuzz
from mploader.kernels.records.checksums import masked_crc
with pytest.raises(IndexError):  # the checks are on, for our wide loads too
    masked_crc(np.zeros(15, np.uint8), 0, 16)
test_records_fuzz.fuzz(0, 3000)
"""
    assert "fuzz_mindrecord" in run_script(_PRELUDE + source, env={"NUMBA_BOUNDSCHECK": "1"})


def test_a_cpu_without_vector_instructions_reads_the_same(run_script):
    source = "import test_records_fuzz as t; t.fuzz(1, 500, [t.fuzz_tfrecord])"
    assert "fuzz_tfrecord" in run_script(_PRELUDE + source, env={"NUMBA_CPU_NAME": "generic"})


if __name__ == "__main__":
    fuzz(*map(int, sys.argv[1:]))
