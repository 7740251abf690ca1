"""The shared index of JPEG scans, through each way that users reach it."""

import copy
import io
import os
import pickle
import signal
import tarfile

import numpy as np
import pytest
import torch
import xxhash
from jpeg_files import by_pillow, decoded, photo
from record_files import write_tfrecord
from torchvision import datasets
from torchvision import transforms as tv

import mploader as ml
from mploader import transforms, vision
from mploader.imaging import jpeg_index
from mploader.imaging.jpeg_index import ScanIndex
from mploader.loader.fuse import status
from mploader.workers import system
from mploader.workers.platform import memory
from mploader.workers.transport.arena import Arena

FILES = [by_pillow(photo(120, 150, seed), quality=92) for seed in range(12)]
CROPS = np.stack([decoded(data)[70:100, 90:130] for data in FILES])


def crop():
    return vision.Crop((70, 90), (30, 40))


def keys_in(decode):
    """Every entry's hash, by walking the chains."""
    index, keys = decode._index, []
    for at in index._arena.words[index._start : index._start + index._heads]:
        while at:
            key, at, _ = jpeg_index._ENTRY.unpack_from(index._arena.bytes, at)
            keys.append(key)
    return keys


def assert_each_is_indexed_once(decode, files=FILES):
    """A file that was not found when it came again would have a second entry."""
    assert sorted(keys_in(decode)) == sorted(map(xxhash.xxh3_128_digest, files))


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(jpeg_index, "MOST_BYTES", 64 << 20)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos" / "cats").mkdir(parents=True)
    for number, data in enumerate(FILES):
        (tmp_path / "photos" / "cats" / f"{number:02}.jpg").write_bytes(data)
    return tmp_path / "photos"


def images(dataset):
    return np.stack([row[0] for row in dataset])


@pytest.mark.parametrize("way", ["inline", "threads", "fork", "spawn", "forkserver"])
def test_workers_that_start_again_each_epoch_find_what_the_last_ones_noted(folder, way):
    if way in ("inline", "threads"):
        ml.config.set_executor(way)
    else:
        ml.config.set_multiprocessing_start_method(way)
    source = ml.ImageFolderDataset(folder, shuffle=False, decode=True, num_parallel_workers=2)
    dataset = source.map([crop(), lambda image: image], "image")
    for _ in range(2):
        np.testing.assert_array_equal(images(dataset), CROPS)
    assert_each_is_indexed_once(source._decode)


def test_workers_share_it_when_all_the_work_is_built_in(folder):
    source = ml.ImageFolderDataset(folder, shuffle=False, decode=True, num_parallel_workers=2)
    np.testing.assert_array_equal(images(source.map(crop(), "image")), CROPS)
    assert set(keys_in(source._decode)) == set(map(xxhash.xxh3_128_digest, FILES))


def test_a_preloaded_transform_shares_it_from_the_user_s_own_dataset():
    (step := vision.RandomCropDecodeResize(8, (0.1, 0.5))).preload()
    loader = ml.DataLoader(FILES, None, num_workers=2, collate_fn=step)
    for _ in range(2):
        assert [image.shape for image in loader] == [(8, 8, 3)] * len(FILES)
    assert_each_is_indexed_once(step.decode)


def test_any_source_of_bytes_shares_the_entries(folder, tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for number, data in enumerate(FILES):
            (member := tarfile.TarInfo(f"{number:02}.jpg")).size = len(data)
            shard.addfile(member, io.BytesIO(data))
    write_tfrecord(tmp_path / "a.tfrecord", [{"image": [data]} for data in FILES])
    rows = [(np.frombuffer(data, np.uint8),) for data in FILES]
    decode = vision.Decode()
    for source in (
        ml.WebDataset(str(tmp_path / "shard.tar"), shuffle=False),
        ml.TFRecordDataset(str(tmp_path / "a.tfrecord"), shuffle=False),
        ml.GeneratorDataset(rows, ["image"], shuffle=False),
        ml.ImageFolderDataset(folder, shuffle=False),
    ):
        dataset = source.map([decode, crop(), np.copy], "image", num_parallel_workers=2)
        np.testing.assert_array_equal(images(dataset), CROPS)
    assert_each_is_indexed_once(decode)


@pytest.mark.parametrize("workers", [0, 2])
def test_crop_decode_resize_is_the_same_with_the_index_and_without(folder, workers):
    def epochs(*steps):
        ml.config.set_seed(5)
        dataset = ml.ImageFolderDataset(folder).map([*steps, np.copy], "image")
        return [images(dataset) for _ in range(3)]

    ml.config.set_num_parallel_workers(workers)
    indexed, plain = (vision.RandomCropDecodeResize(24, (0.1, 0.6)) for _ in range(2))
    plain.decode._index = ScanIndex(0)
    np.testing.assert_array_equal(epochs(indexed), epochs(plain))
    assert_each_is_indexed_once(indexed.decode)
    assert not keys_in(plain.decode)


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_fused_loader_keeps_it_between_epochs(folder, workers, method):
    dataset = datasets.ImageFolder(folder, tv.Compose([tv.CenterCrop(20), tv.PILToTensor()]))
    loader = ml.DataLoader(
        dataset, 4, num_workers=workers, multiprocessing_context=method, fuse=True
    )
    expected = torch.stack([image for image, _ in dataset])
    for _ in range(1 if method == "spawn" else 2):
        assert torch.equal(torch.cat([batch for batch, _ in loader]), expected)
    keys = keys_in(status._kept[id(loader)])
    assert all(keys.count(xxhash.xxh3_128_digest(file, 1)) == 1 for file in FILES)


def test_a_changed_file_is_never_read_by_its_old_marks(folder):
    decode = vision.Decode()
    dataset = ml.ImageFolderDataset(folder, shuffle=False).map([decode, crop(), np.copy], "image")
    images(dataset)
    path = folder / "cats" / "03.jpg"
    before, other = path.stat(), by_pillow(photo(120, 150, 99), quality=85)
    path.write_bytes(other := other.ljust(before.st_size, b"\0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # nothing tells but its bytes
    np.testing.assert_array_equal(images(dataset)[3], decoded(other)[70:100, 90:130])
    assert_each_is_indexed_once(decode, [*FILES, other])


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_worker_killed_while_it_writes_leaves_no_entry(folder, tmp_path, monkeypatch, share):
    write, parent = Arena.write, os.getpid()

    def dying(arena, offset, data):
        if os.getpid() != parent and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            write(arena, offset, data[: int(len(data) * share)])
            os.kill(os.getpid(), signal.SIGKILL)
        return write(arena, offset, data)

    monkeypatch.setattr(Arena, "write", dying)
    decode, source = vision.Decode(), ml.ImageFolderDataset(folder, shuffle=False)
    dataset = source.map([decode, crop(), np.copy], "image", num_parallel_workers=2)
    for _ in range(2):
        np.testing.assert_array_equal(images(dataset), CROPS)
    assert (tmp_path / "died").exists()
    assert_each_is_indexed_once(decode)


def test_files_past_the_budget_are_decoded_without_it():
    decode, more = vision.Decode(), [data + bytes(n) for n in range(1, 4) for data in FILES]
    decode._index = ScanIndex(5000)  # one chain
    steps = transforms.Compose([decode, crop()])
    for _ in range(2):
        np.testing.assert_array_equal(list(map(steps, more)), np.tile(CROPS, (3, 1, 1, 1)))
    assert 5 < len(set(keys_in(decode))) == len(keys_in(decode)) < len(more)
    assert os.fstat(decode._index._arena._descriptor).st_size <= 5000


def test_it_takes_under_two_percent_of_the_files_and_an_eighth_of_memory(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 80 << 20)
    data, decode = by_pillow(photo(375, 500)), vision.Decode()
    decode.preload()
    arena, empty = decode._index._arena, decode._index._arena.used
    transforms.Compose([decode, crop()])(data)
    assert 0 < arena.used - empty < 0.02 * len(data)
    assert arena.size == 10 << 20


def test_decoding_goes_on_if_the_memory_is_refused(monkeypatch):
    def refuse(size):
        raise OSError("no memory")

    monkeypatch.setattr(system, "memory_file", refuse)
    steps = transforms.Compose([vision.Decode(), crop()])
    np.testing.assert_array_equal(list(map(steps, FILES)), CROPS)


def test_a_transform_made_for_one_image_takes_nothing_and_copies_start_empty():
    step = vision.RandomCropDecodeResize(8, (0.1, 0.5))
    step(FILES[0])
    assert not step.decode._index
    step(FILES[1])
    assert_each_is_indexed_once(step.decode, FILES[1:2])
    for twin in (pickle.loads(pickle.dumps(step)), copy.deepcopy(step)):
        assert not twin.decode._index
        assert twin(FILES[1]).shape == (8, 8, 3)


def test_the_ranks_on_a_machine_share_it(script, folder, monkeypatch, tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": str(tmp_path)}
    for name, value in (job | {"RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    decode = vision.Decode()
    decode.preload()
    source = """
        import sys
        import mploader as ml
        from mploader import vision
        files = ml.ImageFolderDataset(sys.argv[1], decode=True)
        print(len(list(files.map([vision.Crop((0, 0), 9), abs], "image"))))
    """
    out, errors = script(source, folder, env=job | {"RANK": "1"}).communicate(timeout=100)
    assert out.split() == ["12"], errors
    assert_each_is_indexed_once(decode)
