"""TFRecord and pandas' HDF5 layouts, written the slow way, with none of the loader's code."""

import pickle
import struct

import h5py
import numpy as np


def _crc_entry(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC = [_crc_entry(byte) for byte in range(256)]


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def varint(number):
    number, out = int(number) % 2**64, b""
    while number > 127:
        out, number = out + bytes([number & 127 | 128]), number >> 7
    return out + bytes([number])


def delimited(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def feature(values, packed=True):
    """A list of bytes, or an array of integers or floats."""
    if isinstance(values, list):
        return delimited(1, b"".join(delimited(1, item) for item in values))
    floats = values.dtype.kind == "f"
    items = [struct.pack("<f", v) if floats else varint(v) for v in values.ravel().tolist()]
    tag = b"\x0d" if floats else b"\x08"
    body = delimited(1, b"".join(items)) if packed else b"".join(tag + item for item in items)
    return delimited(2 if floats else 3, body)


def entry(name, body):
    return delimited(1, delimited(1, name.encode()) + delimited(2, body))


def example(features, packed=True):
    return delimited(1, b"".join(entry(k, feature(v, packed)) for k, v in features.items()))


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def write_tfrecord(path, rows, pack=bytes, packed=True):
    path.write_bytes(pack(b"".join(framed(example(row, packed)) for row in rows)))
    return path


def write_frame(path, blocks, order=None, layout="fixed", **options):
    """``blocks`` are pairs of column labels and an array (rows, labels)."""
    order = order or [label for labels, _ in blocks for label in labels]

    def labelled(labels):
        return np.array(labels, "S" if isinstance(labels[0], str) else "i8")

    def pickled(value):
        return np.bytes_(pickle.dumps(value, 0))

    with h5py.File(path, "w") as file:
        group, rows = file.create_group("frame"), len(blocks[0][1])
        if layout == "fixed":
            group.attrs.update(pandas_type=np.bytes_("frame"), nblocks=len(blocks))
            group["axis0"], group["axis1"] = labelled(order), np.arange(rows)
            for n, (labels, values) in enumerate(blocks):
                group[f"block{n}_items"] = labelled(labels)
                block = group.create_dataset(f"block{n}_values", data=values, **options)
                block.attrs["transposed"] = 1
            return path
        names = [f"values_block_{n}" for n in range(len(blocks))]
        members = [(n, v.dtype, v.shape[1:]) for n, (_, v) in zip(names, blocks, strict=True)]
        content = np.zeros(rows, [("index", "i8"), *members])
        for name, (_, values) in zip(names, blocks, strict=True):
            content[name] = values
        table = group.create_dataset("table", data=content, chunks=(7,), maxshape=[None], **options)
        for name, (labels, _) in zip(names, blocks, strict=True):
            table.attrs[f"{name}_kind"] = pickled(list(labels))
        group.attrs["pandas_type"] = np.bytes_("frame_table")
        group.attrs.update(non_index_axes=pickled([(1, list(order))]), values_cols=pickled(names))
    return path


def column(dataset, name):
    return [row[name].tolist() for row in dataset.create_dict_iterator(1)]


def dataset_of(rows):
    """A dataset of these dicts, in order."""
    import mploader as ml

    values = [tuple(row.values()) for row in rows]
    return ml.GeneratorDataset(values, list(rows[0]), shuffle=False, num_parallel_workers=0)
