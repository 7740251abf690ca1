import json
import pickle
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers

import mploader as ml
from mploader import text
from mploader.text import words

PIECES = ["[UNK]", "[CLS]", "my", "favor", "##ite", "a", "b", "##a", "##b", "##ab", ",", "北", "e"]
VOCAB = text.Vocab.from_list(PIECES)


def random_lines(count, alphabet, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(alphabet, k=rng.randrange(14))) for _ in range(count)]


def source(rows):
    return ml.NumpySlicesDataset({"x": list(rows)}, shuffle=False)


def through(operations, rows):
    return [row.tolist() for (row,) in source(rows).map(operations)]


def test_whitespace_and_characters_agree_with_python():
    lines = random_lines(300, "ab字😀é\u200b \t\n\x85\xa0\u2003\u2028\u3000")
    assert through(text.WhitespaceTokenizer(), lines) == [line.split() or [""] for line in lines]
    assert through(text.UnicodeCharTokenizer(), lines) == [list(line) or [""] for line in lines]


@pytest.mark.parametrize("delimiter", [r"\s+", r"[ ,]", r"\b", r"x*", "字|$", "nowhere"])
@pytest.mark.parametrize("kept", ["", "[,字]"])
def test_a_regex_tokenizer_agrees_with_pythons_split(delimiter, kept):
    def tokens(line):
        pieces = enumerate(re.split(f"({delimiter})", line))
        return [p for n, p in pieces if p and (n % 2 == 0 or re.fullmatch(kept, p))] or [""]

    tokenizer = text.RegexTokenizer(delimiter, kept)
    lines = ["", " ", ",", *random_lines(200, "abx字é,  "), "", " "]
    assert through(tokenizer, lines) == [*map(tokens, lines)]
    assert [tokenizer(line).tolist() for line in lines[:9]] == [*map(tokens, lines[:9])]


@pytest.mark.parametrize(
    "tokenizer",
    [
        text.WhitespaceTokenizer(True),
        text.UnicodeCharTokenizer(True),
        text.RegexTokenizer(r"\s+|\p{Han}", r"\x{5B57}", True),
        text.BasicTokenizer(keep_whitespace=True, with_offsets=True),
    ],
)
def test_offsets_are_bytes_of_the_line(tokenizer):
    lines = random_lines(100, "ab字😀é, ")
    rows = source(lines).map(tokenizer, "x", ["token", "start", "stop"])
    for line, (tokens, starts, stops) in zip(lines, rows, strict=True):
        assert starts.dtype == stops.dtype == np.uint32
        spans = zip(starts, stops, strict=True)
        assert [line.encode()[a:b].decode() for a, b in spans] == tokens.tolist()
        assert "".join(tokens).replace(" ", "") == line.replace(" ", "")


@pytest.mark.parametrize("remembered", [20, 1 << 19])
def test_bert_agrees_with_the_librarys_own(monkeypatch, remembered):
    monkeypatch.setattr(words, "_MOST_REMEMBERED_WORDS", remembered)
    lines = random_lines(2000, [*"aabbAB  ,北京É\t", "My", "favorite"])
    model = tokenizers.Tokenizer(tokenizers.models.WordPiece(VOCAB.vocab(), unk_token="[UNK]"))
    model.normalizer = tokenizers.normalizers.BertNormalizer()
    model.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    expected = [model.encode(line).tokens or [""] for line in lines]
    assert through(text.BertTokenizer(VOCAB, lower_case=True), lines) == expected
    assert through([text.BasicTokenizer(True), text.WordpieceTokenizer(VOCAB)], lines) == expected


@pytest.mark.parametrize("options", [{"lower_case": True}, {"normalization_form": "nfkc"}])
def test_remembering_words_changes_no_token(options):
    lines = random_lines(500, [*"aΣß \t\x01\xad\u0301\u0345北ﬁ¨[]", "[CLS]", "[unused1]"])
    whole_lines = text.BasicTokenizer(with_offsets=True, **options)
    expected = [whole_lines(line)[0].tolist() for line in lines]
    assert through(text.BasicTokenizer(**options), lines) == expected


@pytest.mark.parametrize(
    ("transform", "given", "expected"),
    [
        (text.BasicTokenizer(True), "Héllo[CLS] [cls]！", ["hello", "[CLS]", "[", "cls", "]", "!"]),  # noqa: RUF001
        (text.BasicTokenizer(preserve_unused_token=False), "[SEP]", ["[", "SEP", "]"]),
        (text.WordpieceTokenizer(VOCAB, unknown_token=""), ["myx", "aab"], ["myx", "a", "##ab"]),
        (
            text.WordpieceTokenizer(VOCAB, max_bytes_per_token=2),
            ["北", "ab"],
            ["[UNK]", "a", "##b"],
        ),
        (text.WordpieceTokenizer(text.Vocab.from_list(["a", "@b"]), "@"), "ab", ["a", "@b"]),
        (text.CaseFold(), "Straße ﬁ É\xad", "strasse fi é"),
        (text.NormalizeUTF8(), [["ﬁ"], ["e\u0301"]], [["fi"], ["é"]]),
        (text.NormalizeUTF8(text.NormalizeForm.NFD), "é", "e\u0301"),
        (text.RegexReplace(r"(\p{L})(\d)", r"$2\$$10", False), "a1 b2", "1$a0 b2"),
        (text.RegexReplace(r"(?<w>b)", r"\\${w}"), ["abb"], [r"a\b\b"]),
        (text.Ngram([3, 1, 2], ("<", 2), (">", 1)), ["a"], ["< < a", "< a >", "a", "< a", "a >"]),
        (text.Ngram([3, 2], separator=""), ["a", "字"], ["", "a字"]),
        (text.SlidingWindow(2, -1), [1, 2, 3], [[1, 2], [2, 3]]),
        (text.SlidingWindow(3), ["a"], []),
        (text.ToNumber(np.float32), [" 1.5", "-2e1"], [1.5, -20.0]),
        (text.Truncate(2), [1, 2, 3], [1, 2]),
        (text.AddToken("end", False), ["a"], ["a", "end"]),
        (text.Lookup(VOCAB, "[UNK]", np.uint8), [["my", "?"]], [[2, 0]]),
        (text.Lookup(VOCAB), "my", 2),
    ],
)
def test_one_row_alone_in_a_pipeline_saved_and_pickled(transform, given, expected):
    assert transform(given).tolist() == expected
    assert pickle.loads(pickle.dumps(transform))(given).tolist() == expected
    dataset = source([given] * 3).map(transform)
    loaded = ml.deserialize(json.loads(json.dumps(ml.serialize(dataset))))
    assert [row.tolist() for (row,) in loaded] == [expected] * 3


def test_offsets_of_word_pieces():
    tokens, starts, stops = text.BertTokenizer(VOCAB, with_offsets=True)("北  favorite what")
    assert tokens.tolist() == ["北", "favor", "##ite", "[UNK]"]
    assert (starts.tolist(), stops.tolist()) == ([0, 5, 10, 14], [3, 10, 13, 18])


def test_ngrams_and_windows_of_ragged_rows():
    rows = [line.split() or [""] for line in random_lines(200, "ab字  ")]
    arrays = list(map(np.array, rows))

    def runs(items, n):
        return [items[start : start + n] for start in range(len(items) - n + 1)]

    def grams(row, n):
        return ["-".join(run) for run in runs(["<"] * min(1, n - 1) + row, n)] or [""]

    ngram = text.Ngram([1, 4, 2], ("<", 1), separator="-")
    assert through(ngram, arrays) == [grams(r, 1) + grams(r, 4) + grams(r, 2) for r in rows]
    assert through(text.SlidingWindow(2), arrays) == [runs(row, 2) for row in rows]


@pytest.mark.parametrize("most", [0, 5, 6])
def test_a_pair_loses_one_item_at_a_time_from_its_longer_side(most):
    pairs = [(list(range(a)), ["w"] * b) for a in range(1, 8) for b in range(1, 8)]
    dataset = ml.GeneratorDataset(
        [tuple(map(np.array, p)) for p in pairs], ["a", "b"], shuffle=False
    )
    found = dataset.map(text.TruncateSequencePair(most), ["a", "b"])
    for (first, second), row in zip(pairs, found, strict=True):
        while len(first) + len(second) > most:
            (first if len(first) > len(second) else second).pop()
        assert [value.tolist() for value in row] == [first, second]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: text.ToNumber("int32")(["1", "1.9"]), "'1.9' is no int32"),
        (lambda: text.ToNumber("int8")("128"), "'128' is no int8"),
        (lambda: text.ToNumber("float16")("1e9"), "is no float16"),
        (lambda: text.ToNumber("int32")("1_0"), "is no int32"),
        (lambda: text.Lookup(VOCAB)(["my", "who"]), "'who' is not in the vocabulary"),
        (lambda: text.Lookup(VOCAB, "<unk>"), "unknown_token '<unk>' is not"),
        (lambda: text.Lookup(text.Vocab({"a": 300}), None, np.uint8), "cannot hold ids"),
        (lambda: text.WhitespaceTokenizer()(["a b"]), "takes one string"),
        (lambda: text.CaseFold()(3), "expected text"),
        (lambda: text.RegexReplace("(", ""), "not a regular expression"),
        (lambda: text.RegexReplace("a", "$1"), "no such group"),
        (lambda: text.Vocab.from_list(["a"], ["a"]), "'a' is twice"),
        (lambda: text.SentencePieceVocab(b"junk"), "not a SentencePiece model"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_vocabulary_from_data_is_ranked_by_count_and_then_by_spelling():
    lines = random_lines(5000, "abcde字  ")
    counts = Counter(word for line in lines for word in line.split() or [""])
    ranked = sorted((w for w in counts if 2 <= counts[w] <= 300), key=lambda w: (-counts[w], w))
    tokens = source(lines).map(text.WhitespaceTokenizer(), num_parallel_workers=2).repeat()
    vocab = tokens.build_vocab("x", (2, 300), 400, ["<pad>"], False)
    assert list(vocab.vocab().items()) == [(w, n) for n, w in enumerate([*ranked[:400], "<pad>"])]
    assert vocab.tokens_to_ids([ranked[7], "?"]) == [7, -1]
    assert vocab.ids_to_tokens(400) == "<pad>"
    assert len(tokens.build_vocab()) == len(counts) > 1000


@pytest.mark.parametrize(
    ("content", "options", "refusal"),
    [
        ("\ufeffa\r\n,\r\n\u2028\r\n\r\n", {}, None),
        ('a,3\n",",2\n\u2028,1\n,\n', {"delimiter": ","}, None),
        ("a\t3\n,\t2\n\u2028\t1\n", {"delimiter": "\t"}, r"line 1.*delimiter='\\t'"),
        (
            "word;count\na;3\n,;2\n\u2028;1\n",
            {"delimiter": ";", "skip_rows": 1},
            "line 1.*skip_rows=1",
        ),
        ("a\n,\n\u2028", {"encoding": "utf-16"}, "line 1.*encoding="),
    ],
)
def test_vocabulary_files_as_people_save_them(tmp_path, content, options, refusal):
    (path := tmp_path / "vocab.txt").write_bytes(content.encode(options.get("encoding", "utf-8")))
    assert text.Vocab.from_file(path, **options).vocab() == {"a": 0, ",": 1, "\u2028": 2}
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            text.Vocab.from_file(path, **dict(list(options.items())[:-1]))


@pytest.mark.parametrize("blanks", [[""], ["", "", ""], ["\t", " ", "  "]])
def test_blank_lines_of_a_vocabulary_take_ids_as_in_bert(tmp_path, blanks):
    bert = pytest.importorskip("transformers.models.bert.tokenization_bert")
    lines = [*blanks[1:], "[UNK]", "my", blanks[0], "favor", "##ite"]
    (path := tmp_path / "vocab.txt").write_text("\n".join(lines) + "\n")
    vocab, theirs = text.Vocab.from_file(path), bert.load_vocab(path)
    assert vocab.vocab() == theirs
    ids = text.Lookup(vocab)(text.BertTokenizer(vocab)("my favorite"))
    assert ids.tolist() == [theirs["my"], theirs["favor"], theirs["##ite"]]


def test_blank_rows_of_a_table_take_ids_and_count_towards_its_size(tmp_path):
    (path := tmp_path / "counts.csv").write_text("word,count\na,3\n,\n\nb,2\nc,1\n")
    vocab = text.Vocab.from_file(path, ",", 4, ["<pad>"], False, skip_rows=1)
    assert vocab.tokens_to_ids(["a", "b", "c", "<pad>"]) == [0, 3, -1, 4]


def test_sentencepiece_is_trained_saved_and_run_in_new_processes(tmp_path):
    lines = [line + " end" for line in random_lines(300, "abcdé字  ")]
    (path := tmp_path / "a.txt").write_text("\n".join(lines), "utf-8")
    dataset = ml.TextFileDataset(path, shuffle=False)
    training = 40, 1.0, text.SentencePieceModel.BPE, {"--user_defined_symbols": "<mine>"}
    vocab = dataset.build_sentencepiece_vocab(["text"], *training)
    text.SentencePieceVocab.save_model(
        text.SentencePieceVocab.from_file([path], *training), tmp_path, "m"
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "m"))
    assert len(vocab) == 40
    assert model.piece_to_id("<mine>") == 3
    pieces = text.SentencePieceTokenizer(tmp_path / "m", text.SPieceTokenizerOutType.STRING)
    assert through(pieces, lines) == [model.encode(line, out_type=str) for line in lines]
    ids = dataset.map(text.SentencePieceTokenizer(vocab, "int"), num_parallel_workers=1)
    ml.config.set_multiprocessing_start_method("spawn")
    loaded = ml.deserialize(json.loads(json.dumps(ml.serialize(ids))))
    assert [row.tolist() for (row,) in loaded] == [model.encode(line) for line in lines]
    with pytest.raises(ValueError, match="could not train"):
        dataset.build_sentencepiece_vocab("text", 1_000_000)
    with pytest.raises(FileNotFoundError):
        text.SentencePieceVocab.from_file(tmp_path / "absent", 40)


def test_the_example_learns():
    pytest.importorskip("torch")
    root = Path(__file__).resolve().parents[2]
    program = "import runpy; runpy.run_path('examples/text_classification.py', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 0.9


def test_berts_tokenizers_work_whatever_the_tokenizers_library_is(run_script):
    source = """
        import sys

        sys.modules["tokenizers"] = None  # its 1.0 has none of the parts that 0.x had for this
        from mploader import text

        vocab = text.Vocab.from_list(["[UNK]", "caf", "##e", "c", "##af", ","])
        print(*text.BertTokenizer(vocab, lower_case=True)("Caf\\u00e9, tea"))
    """
    assert run_script(source).split() == ["caf", "##e", ",", "[UNK]"]
