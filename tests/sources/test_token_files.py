"""Token files: Megatron's, NumPy's and flat ones, and saving a tokenised corpus."""

import struct

import numpy as np
import pytest
from contract import check_source

import mploader as ml
from mploader import text

DOCS = [[5, 6, 7, 0], [8, 0], [60_000, 9, 9, 9, 0], [3]]
TOKENS = [token for doc in DOCS for token in doc]


def megatron_index(lengths, firsts, code, itemsize):
    offsets = np.cumsum([0, *lengths[:-1]]) * itemsize
    count = len(lengths)
    layout = f"<9sQBQQ{count}i{count}q{len(firsts)}q"
    return struct.pack(layout, b"MMIDIDX", 1, code, count, len(firsts), *lengths, *offsets, *firsts)


def rows(lists):
    return [[np.array(tokens, np.int32)] for tokens in lists]


def lists(*arguments, **options):
    return [t.tolist() for (t,) in ml.TokenDataset(*arguments, shuffle=False, **options)]


@pytest.fixture
def prefix(tmp_path):
    """Its third document has two sentences."""
    np.array(TOKENS, "<u2").tofile(tmp_path / "web_text_document.bin")
    index = megatron_index([4, 2, 2, 3, 1], [0, 1, 2, 4, 5], 8, 2)
    (tmp_path / "web_text_document.idx").write_bytes(index)
    return tmp_path / "web_text_document"


def test_a_row_of_megatrons_files_is_a_document(prefix):
    check_source(ml.TokenDataset(prefix, shuffle=False), rows(DOCS))
    for name in (f"{prefix}.bin", f"{prefix}.idx", f"{prefix}*"):
        assert lists(name) == DOCS
    assert len(ml.TokenDataset.from_path(prefix.parent)) == 4


def test_flat_files_with_and_without_a_header(tmp_path):
    np.array(TOKENS, "<u4").tofile(tmp_path / "a.bin")
    np.save(tmp_path / "a.npy", np.array(TOKENS, ">i8"))
    header = np.array([20240520, 1, len(TOKENS), *[0] * 253], "<i4").tobytes()
    (tmp_path / "llm.bin").write_bytes(header + np.array(TOKENS, "<u2").tobytes())
    for name, dtype in [("a.bin", "uint32"), ("a.npy", None), ("llm.bin", None)]:
        assert lists(tmp_path / name, dtype) == [TOKENS]
        assert lists(tmp_path / name, dtype, eos_id=0) == DOCS
        assert lists(tmp_path / name, dtype, length=5, stride=4) == [TOKENS[:5], TOKENS[4:9]]
    np.save(tmp_path / "rows.npy", np.reshape(TOKENS, (2, 6)))
    assert lists(tmp_path / "*.npy") == [TOKENS, TOKENS[:6], TOKENS[6:]]
    np.arange(70_000, dtype="<i4").tofile(tmp_path / "long.bin")
    assert lists(tmp_path / "long.bin", "int32") == [[*range(65_536)], [*range(65_536, 70_000)]]


def test_damage_and_doubt_are_errors_that_name_the_file(prefix, tmp_path):
    index, tokens = prefix.with_suffix(".idx"), prefix.with_suffix(".bin")
    with pytest.raises(ValueError, match="holds 60000, which does not fit int16"):
        lists(prefix, output_dtype="int16")
    with pytest.raises(ValueError, match="holds uint16, and not int32"):
        lists(prefix, "int32")
    whole, dataset = index.read_bytes(), ml.TokenDataset(prefix)
    for content, message in [
        (whole[:-1], "idx is cut short"),
        (b"TNTIDX" + whole, "not a Megatron index"),
        (megatron_index([4, 2, 7], [0, 3], 8, 2), "has 24 bytes, but its 13 tokens"),
        (megatron_index([4, 2, 6], [0, 2, 1, 3], 8, 2), "document 1 is outside it"),
    ]:
        index.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            lists(prefix)
    with pytest.raises(OSError, match="idx has changed"):
        list(dataset.pack(4))
    index.unlink()
    with pytest.raises(ValueError, match="give its dtype"):
        lists(tokens)


@pytest.mark.parametrize("largest, code, dtype", [(65_535, 8, "<u2"), (65_536, 4, "<i4")])
def test_saving_writes_megatrons_format(tmp_path, monkeypatch, largest, code, dtype):
    monkeypatch.setattr("mploader.pipeline.saving._WRITE_BYTES", 1)
    docs = [*DOCS, [], [largest]]
    made = ml.GeneratorDataset(lambda: (np.array(doc, int) for doc in docs), "tokens")
    assert made.save(tmp_path / "out.bin") == [str(tmp_path / "out.bin")]
    assert (tmp_path / "out.bin").read_bytes() == np.array([*TOKENS, largest], dtype).tobytes()
    index = megatron_index([*map(len, docs)], range(7), code, np.dtype(dtype).itemsize)
    assert (tmp_path / "out.idx").read_bytes() == index
    assert sorted(lists(made.save(tmp_path / "part.bin", num_files=8))) == sorted(docs)
    with pytest.raises(ValueError, match="vectors of integers"):
        made.map(np.float32).save(tmp_path / "floats.bin")


def test_a_tokenizer_gives_the_librarys_ids_and_cuts_nothing(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    lines = [f"naïve line {n} " * (n % 9) for n in range(200)]
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(lines, 300, show_progress=False, special_tokens=["<eos>"])
    expected = [[7, *trained.encode(line).ids, 0] for line in lines]
    trained.enable_truncation(3)
    trained.enable_padding(length=50)
    trained.save(str(tmp_path / "tokenizer.json"))
    tokenizer = text.Tokenizer(tmp_path, eos_token="<eos>", bos_token=7)
    source = ml.NumpySlicesDataset({"text": lines}, shuffle=False, num_parallel_workers=2)
    corpus = ml.deserialize(ml.serialize(source.map(tokenizer, "text", "tokens")))
    assert lists(corpus.save(tmp_path / "corpus.bin")) == expected
    mixed = ml.mix([corpus, ml.TokenDataset(tmp_path / "corpus")]).pack(64, drop_remainder=False)
    assert sum((ids > 0).sum() for _, _, ids in mixed) == 2 * sum(map(len, expected))
    with pytest.raises(ValueError, match=r"'</s>' is no token.*<eos>"):
        text.Tokenizer(tmp_path, "</s>")
    with pytest.raises(ValueError, match=r"corpus\.idx is not a tokenizer\.json"):
        text.Tokenizer(tmp_path / "corpus.idx")
